find_package(nlohmann_json CONFIG REQUIRED)
find_package(OpenSSL REQUIRED)
find_package(prometheus-cpp CONFIG REQUIRED)
find_package(SQLite3 3.37 REQUIRED)
add_compile_definitions(FP8D_VERSION="${PROJECT_VERSION}")

add_library(fp8d_metrics STATIC metrics/metrics.cc)
target_link_libraries(fp8d_metrics PUBLIC absl::statusor PRIVATE prometheus-cpp::pull)

add_library(fp8d_session STATIC
  session/eviction.cc session/scaling_transaction.cc session/store.cc session/store_format.cc
  session/store_schema.cc session/write_count.cc)
target_link_libraries(fp8d_session PUBLIC
  fp8d_scaling absl::btree absl::check absl::flat_hash_map absl::synchronization absl::time
  PRIVATE absl::log ${SQLite3_LIBRARIES})
target_include_directories(fp8d_session SYSTEM PRIVATE ${SQLite3_INCLUDE_DIRS})

add_library(fp8d_engine STATIC
  engine/buffer.cc engine/chunks.cc engine/device.cc engine/drain.cc engine/engine.cc
  engine/execute.cc engine/memory_pool.cc engine/op_buffer.cc engine/op_quantize.cc
  engine/op_scaling.cc engine/planner.cc engine/read_source.cc engine/replies.cc engine/retry.cc
  engine/scheduler.cc engine/sessions.cc engine/shared_pool.cc engine/tensor.cc engine/warm_up.cc
  engine/workspace.cc engine/layers/block_passes.cc engine/layers/layer_planner.cc
  engine/layers/expert_passes.cc engine/layers/layer_records.cc engine/session_store.cc
  engine/layers/op_backward.cc engine/layers/op_forward.cc engine/layers/op_weights.cc)
target_link_libraries(fp8d_engine PUBLIC fp8d_core fp8d_metrics fp8d_session absl::log)

add_library(fp8d_rpc STATIC
  rpc/access.cc rpc/decode.cc rpc/encode.cc rpc/handover.cc rpc/intake.cc rpc/open_services.cc
  rpc/screen.cc rpc/service.cc rpc/text_file.cc rpc/tls_files.cc)
target_link_libraries(fp8d_rpc
  PUBLIC fp8d_engine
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
