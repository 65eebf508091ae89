find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

add_library(fp8ctl_files STATIC
  contents.cc file.cc fp8_file.cc json.cc npy.cc safetensors.cc tensor_file.cc text.cc)
target_link_libraries(fp8ctl_files
  PUBLIC fp8d_client
  PRIVATE absl::status_macros absl::str_format absl::strings nlohmann_json::nlohmann_json)

add_library(fp8ctl_profile STATIC random_tensor.cc step_times.cc trainee.cc workload.cc)
target_link_libraries(fp8ctl_profile PUBLIC fp8d_client PRIVATE absl::status_macros absl::strings)

add_executable(fp8ctl
  compare_command.cc dequantize_command.cc endpoint.cc info_command.cc main.cc profile_command.cc
  profile_report.cc quantize_command.cc report.cc sessions_command.cc source.cc trace.cc
  health_command.cc)
target_link_libraries(fp8ctl PRIVATE
  fp8ctl_files fp8ctl_profile fp8d_server absl::log_globals absl::log_initialize
  absl::status_macros absl::str_format absl::strings CLI11::CLI11 gRPC::grpc++
  nlohmann_json::nlohmann_json)
target_compile_definitions(fp8ctl PRIVATE FP8D_VERSION="${PROJECT_VERSION}")
# Parsing flags and printing tables take no time, but their templates are slow to optimize.
target_compile_options(fp8ctl PRIVATE -O1)

# Each target parses its headers once, so file-local names must differ.
set_target_properties(fp8ctl_files fp8ctl_profile fp8ctl PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_subdirectory(checkpoint)

install(TARGETS fp8ctl)
