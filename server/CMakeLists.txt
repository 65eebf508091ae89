find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(SQLite3 3.37 REQUIRED)
add_compile_definitions(FP8D_VERSION="${PROJECT_VERSION}")

add_library(fp8d_metrics STATIC metrics/metrics.cc)
target_link_libraries(fp8d_metrics PUBLIC absl::statusor PRIVATE prometheus-cpp::pull)

add_library(fp8d_store STATIC
  store/store.cc store/store_format.cc store/store_schema.cc store/write_count.cc)
target_link_libraries(fp8d_store PUBLIC
  fp8d_scaling absl::btree absl::check absl::flat_hash_map absl::synchronization absl::time
  PRIVATE absl::log ${SQLite3_LIBRARIES})
target_include_directories(fp8d_store SYSTEM PRIVATE ${SQLite3_INCLUDE_DIRS})

add_library(fp8d_dispatcher STATIC
  scheduling/device.cc scheduling/dispatcher.cc scheduling/scheduler.cc scheduling/warm_up.cc
  operations/block_passes.cc operations/chunks.cc operations/execute.cc operations/expert_passes.cc
  operations/layer_planner.cc operations/op_backward.cc operations/op_buffer.cc
  operations/op_forward.cc operations/op_quantize.cc operations/op_scaling.cc
  operations/op_weights.cc operations/planner.cc operations/read_source.cc
  operations/streamed_input.cc
  sessions/drain.cc sessions/eviction.cc sessions/replies.cc sessions/scaling_transaction.cc
  sessions/session_store.cc sessions/sessions.cc
  memory/buffer.cc memory/memory_pool.cc memory/shared_pool.cc memory/workspace.cc
  messages/tensor.cc)
target_link_libraries(fp8d_dispatcher PUBLIC fp8d_core fp8d_metrics fp8d_store absl::log)

add_library(fp8d_rpc STATIC
  rpc/access.cc rpc/decode.cc rpc/encode.cc rpc/handover.cc rpc/intake.cc rpc/open_services.cc
  rpc/screen.cc rpc/service.cc rpc/text_file.cc rpc/tls_files.cc)
target_link_libraries(fp8d_rpc
  PUBLIC fp8d_dispatcher
  PRIVATE fp8d_proto gRPC::grpc++_reflection OpenSSL::SSL utf8_range::utf8_validity)

add_library(fp8d_server STATIC listen_address.cc server.cc)
target_link_libraries(fp8d_server
  PUBLIC absl::statusor absl::time PRIVATE fp8d_rpc gRPC::grpc++)

add_executable(fp8d flags.cc json_log.cc main.cc)
target_link_libraries(fp8d PRIVATE
  fp8d_kernels_cpu fp8d_server absl::flags absl::flags_parse absl::log absl::log_flags absl::log_initialize
  nlohmann_json::nlohmann_json)
# Nothing names the symbols of the logging flags, which register themselves.
target_link_options(fp8d PRIVATE LINKER:--no-as-needed)
install(TARGETS fp8d)
