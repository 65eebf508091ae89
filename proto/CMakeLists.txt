set(protos buffer layer quantize run service session tensor)
list(TRANSFORM protos REPLACE ".+" "fp8d/v1/\\0.proto")
set(generated ${CMAKE_CURRENT_BINARY_DIR})

add_library(fp8d_proto STATIC)
target_include_directories(fp8d_proto SYSTEM PUBLIC
  $<BUILD_INTERFACE:${generated}> $<INSTALL_INTERFACE:include>)
target_link_libraries(fp8d_proto PUBLIC protobuf::libprotobuf gRPC::grpc++)
set_target_properties(fp8d_proto PROPERTIES EXPORT_NAME proto)

protobuf_generate(TARGET fp8d_proto LANGUAGE cpp PROTOC_OUT_DIR ${generated} PROTOS ${protos})
protobuf_generate(TARGET fp8d_proto LANGUAGE grpc PROTOC_OUT_DIR ${generated}
  PROTOS fp8d/v1/service.proto
  PLUGIN protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>
  GENERATE_EXTENSIONS .grpc.pb.h .grpc.pb.cc)

install(TARGETS fp8d_proto EXPORT fp8d)
install(DIRECTORY ${generated}/fp8d DESTINATION include FILES_MATCHING PATTERN *.h)
install(DIRECTORY fp8d DESTINATION share/fp8d/proto)
