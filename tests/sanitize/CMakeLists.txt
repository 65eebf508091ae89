add_executable(canary canary.cc)
target_link_libraries(canary PRIVATE absl::synchronization)

if(FP8D_SANITIZE STREQUAL thread)
  add_library(fp8d_tsan OBJECT tsan_cpu_threads.cc tsan_ordering.cc)
  target_compile_options(fp8d_tsan PRIVATE -fno-access-control)
  target_link_libraries(fp8d_tsan PUBLIC absl::status absl::synchronization ${CMAKE_DL_LIBS})
  # The libraries call these objects' definitions only if they are exported.
  foreach(program canary client_test fp8ctl fp8d kernels_test server_test session_driver)
    target_link_libraries(${program} PRIVATE fp8d_tsan)
    set_target_properties(${program} PROPERTIES ENABLE_EXPORTS ON)
  endforeach()
endif()
