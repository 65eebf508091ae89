find_package(dlpack CONFIG REQUIRED)

# Static, so that a program that also links fp8d::proto or the server registers each message once.
add_library(fp8d_client STATIC
  calls/backward.cc calls/block.cc calls/call.cc calls/casts.cc calls/chain.cc calls/client.cc
  calls/forward.cc calls/handle.cc calls/layers.cc calls/linear.cc calls/server_tensor.cc
  calls/session.cc
  recovery/failover.cc recovery/recovery_state.cc recovery/servers.cc recovery/session_failover.cc
  recovery/session_locator.cc
  transport/addresses.cc transport/arena.cc transport/batch.cc transport/credentials.cc
  transport/grpc_channel.cc transport/handover.cc transport/retry_budget.cc
  transport/retrying_channel.cc transport/round_trip.cc transport/segment.cc
  transport/server_binding.cc transport/stripes.cc transport/tensor_codec.cc
  transport/transfer_buffers.cc
  tensors/dlpack.cc tensors/host_memory.cc tensors/names.cc tensors/quantized_tensor.cc
  tensors/strided.cc tensors/tensor.cc tensors/wire.cc
  threads/async.cc threads/threads.cc threads/ticker.cc)
add_library(fp8d::client ALIAS fp8d_client)
target_include_directories(fp8d_client PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_compile_features(fp8d_client PUBLIC cxx_std_20)
target_link_libraries(fp8d_client
  PUBLIC absl::any_invocable absl::span absl::status absl::statusor absl::time
  PRIVATE fp8d_proto absl::cleanup absl::cord absl::flat_hash_map absl::flat_hash_set
          absl::status_macros absl::strings absl::synchronization Threads::Threads ${CMAKE_DL_LIBS}
          $<BUILD_INTERFACE:dlpack::dlpack>)
if(FP8D_CUDA)
  # Only for cuda.h: the driver is loaded at run time.
  target_include_directories(fp8d_client SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
  target_sources(fp8d_client PRIVATE tensors/cuda_driver.cc)
else()
  target_sources(fp8d_client PRIVATE tensors/no_cuda_driver.cc)
endif()
# One translation unit parses the gRPC headers once, so file-local names must differ.
set_target_properties(fp8d_client PROPERTIES
  EXPORT_NAME client UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

# Users link these with their own linker. GNU ld 2.40 turns a relaxable `push` of a function's
# address, which later assemblers emit, into a call.
foreach(installed fp8d_client fp8d_proto)
  target_compile_options(${installed} PRIVATE -Wa,-mrelax-relocations=no)
endforeach()

install(TARGETS fp8d_client EXPORT fp8d)
install(DIRECTORY include/fp8d DESTINATION include)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(fp8dConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT fp8d NAMESPACE fp8d:: FILE fp8dTargets.cmake DESTINATION lib/cmake/fp8d)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/fp8dConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/fp8dConfigVersion.cmake
        DESTINATION lib/cmake/fp8d)
