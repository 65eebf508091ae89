find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
# gRPC needs it too.
find_package(re2 CONFIG REQUIRED)

add_library(fp8ctl_files STATIC
  files/contents.cc files/file.cc files/fp8_file.cc files/json.cc files/npy.cc files/safetensors.cc
  files/tensor_file.cc
  text/text.cc)
target_link_libraries(fp8ctl_files
  PUBLIC fp8d_client
  PRIVATE absl::status_macros absl::str_format absl::strings nlohmann_json::nlohmann_json)

add_library(fp8ctl_profile STATIC
  profile/random_tensor.cc profile/step_times.cc profile/trainee.cc profile/workload.cc)
target_link_libraries(fp8ctl_profile PUBLIC fp8d_client PRIVATE absl::status_macros absl::strings)

add_library(fp8ctl_values STATIC checkpoint/values.cc)
target_link_libraries(fp8ctl_values PUBLIC fp8d_client)
target_compile_options(fp8ctl_values PRIVATE -O3 -fopenmp-simd -ffp-contract=off)

# fp8ctl holds the table of model types as a string.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS checkpoint/model_table.json)
file(READ checkpoint/model_table.json table)
file(CONFIGURE OUTPUT model_table.inc @ONLY
  CONTENT "inline constexpr char kModelTable[] = R\"json(@table@)json\";\n")

add_library(fp8ctl_checkpoint STATIC
  convert/converter.cc convert/exemptions.cc convert/journal.cc convert/plan.cc
  convert/selection.cc convert/staging.cc convert/warnings.cc
  checkpoint/audit.cc checkpoint/checkpoint.cc checkpoint/config.cc checkpoint/experts.cc
  checkpoint/hub_cache.cc checkpoint/model_type.cc checkpoint/names.cc checkpoint/scales.cc
  checkpoint/stored.cc checkpoint/weight.cc checkpoint/workers.cc)
target_include_directories(fp8ctl_checkpoint SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(fp8ctl_checkpoint
  PUBLIC fp8ctl_files fp8ctl_values nlohmann_json::nlohmann_json
  PRIVATE absl::crc32c absl::status_macros absl::str_format absl::strings absl::synchronization
          re2::re2)
target_compile_definitions(fp8ctl_checkpoint PRIVATE FP8D_VERSION="${PROJECT_VERSION}")
# All that takes time is in values.cc.
target_compile_options(fp8ctl_checkpoint PRIVATE -O1)

add_executable(fp8ctl main.cc
  commands/compare_command.cc commands/convert_command.cc commands/dequantize_command.cc
  commands/endpoint.cc commands/health_command.cc commands/info_command.cc
  commands/profile_command.cc commands/quantize_command.cc commands/sessions_command.cc
  commands/source.cc commands/verify_command.cc
  output/losses.cc output/profile_report.cc output/report.cc output/trace.cc)
target_link_libraries(fp8ctl PRIVATE
  fp8ctl_checkpoint fp8ctl_profile fp8d_server absl::log_globals absl::log_initialize
  absl::status_macros absl::str_format absl::strings CLI11::CLI11 gRPC::grpc++
  nlohmann_json::nlohmann_json re2::re2)
target_compile_definitions(fp8ctl PRIVATE FP8D_VERSION="${PROJECT_VERSION}")
# Parsing flags and printing tables take no time, but their templates are slow to optimize.
target_compile_options(fp8ctl PRIVATE -O1)

# Each target parses its headers once, so file-local names must differ.
set_target_properties(fp8ctl_checkpoint fp8ctl_files fp8ctl_profile fp8ctl PROPERTIES
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

install(TARGETS fp8ctl)
