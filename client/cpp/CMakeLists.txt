# Static, so that a program that also links fp8d::proto or the server registers each message once.
add_library(fp8d_client STATIC
  addresses.cc arena.cc async.cc backward.cc batch.cc block.cc call.cc casts.cc chain.cc channel.cc
  client.cc connection.cc credentials.cc cuda_driver.cc dlpack.cc experts.cc forward.cc handle.cc
  handover.cc home.cc host_memory.cc layers.cc ledger.cc linear.cc names.cc origin.cc
  patience.cc quantize.cc round_trip.cc seeker.cc segment.cc server_tensor.cc servers.cc
  session.cc session_state.cc strided.cc stripes.cc tensor.cc threads.cc ticker.cc
  transfer.cc wire.cc workspace.cc)
add_library(fp8d::client ALIAS fp8d_client)
target_include_directories(fp8d_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(fp8d_client PUBLIC cxx_std_20)
target_link_libraries(fp8d_client
  PUBLIC absl::any_invocable absl::span absl::status absl::statusor absl::time
  PRIVATE fp8d_proto absl::cleanup absl::cord absl::flat_hash_map absl::flat_hash_set
          absl::status_macros absl::strings absl::synchronization Threads::Threads ${CMAKE_DL_LIBS})
# One translation unit parses the gRPC headers once, so file-local names must differ.
set_target_properties(fp8d_client PROPERTIES
  EXPORT_NAME client UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

install(TARGETS fp8d_client EXPORT fp8d)
install(DIRECTORY include/fp8d DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(fp8dConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT fp8d NAMESPACE fp8d:: FILE fp8dTargets.cmake DESTINATION lib/cmake/fp8d)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/fp8dConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/fp8dConfigVersion.cmake
        DESTINATION lib/cmake/fp8d)
