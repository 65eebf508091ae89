find_package(nlohmann_json CONFIG REQUIRED)

add_executable(fp8d_transport_bench
  child.cc echo.cc latency.cc main.cc measure.cc network.cc shared.cc)
protobuf_generate(TARGET fp8d_transport_bench LANGUAGE cpp PROTOS echo.proto)
protobuf_generate(TARGET fp8d_transport_bench LANGUAGE grpc PROTOS echo.proto
  PLUGIN protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc)
target_include_directories(fp8d_transport_bench SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fp8d_transport_bench PRIVATE
  fp8d_client fp8d_proto absl::status_macros absl::str_format absl::strings
  nlohmann_json::nlohmann_json)
if(FP8D_CUDA)
  target_compile_definitions(fp8d_transport_bench PRIVATE FP8D_CUDA)
  target_link_libraries(fp8d_transport_bench PRIVATE CUDA::cudart_static)
endif()
# What is timed lies in the libraries. One translation unit parses the gRPC headers once.
target_compile_options(fp8d_transport_bench PRIVATE -O1)
set_target_properties(fp8d_transport_bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS fp8d_transport_bench COMPONENT tests EXCLUDE_FROM_ALL)
