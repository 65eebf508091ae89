add_executable(fp8d_fuzz
  checkpoints_target.cc file_maker.cc files_target.cc request_maker.cc requests_target.cc rig.cc
  state_target.cc targets.cc tensor_maker.cc vandal.cc)
target_link_libraries(fp8d_fuzz PRIVATE
  fp8ctl_checkpoint fp8d_proto fp8d_rpc absl::check absl::log absl::log_globals
  absl::log_initialize)
# One translation unit parses the protobuf headers once, so file-local names must differ.
set_target_properties(fp8d_fuzz PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(FP8D_SANITIZE STREQUAL address)
  target_sources(fp8d_fuzz PRIVATE libfuzzer_main.cc)
  target_link_options(fp8d_fuzz PRIVATE -fsanitize=fuzzer)
  # Tracing comparisons helps to find the readers' keywords. The requests' maker needs no such help.
  target_compile_options(fp8ctl_files PRIVATE -fsanitize=fuzzer-no-link)
  foreach(library fp8ctl_checkpoint fp8d_dispatcher fp8d_kernels_cpu fp8d_rpc fp8d_store)
    target_compile_options(${library} PRIVATE -fsanitize-coverage=inline-8bit-counters,pc-table)
  endforeach()
else()
  target_sources(fp8d_fuzz PRIVATE seeded_main.cc)
  target_compile_options(fp8d_fuzz PRIVATE -O0)
  foreach(target checkpoints files requests state)
    add_test(NAME fuzz_${target} COMMAND fp8d_fuzz --target=${target})
  endforeach()
endif()
