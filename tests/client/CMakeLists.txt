find_package(dlpack CONFIG REQUIRED)

fp8d_test(client_test
  SOURCES async_test.cc block_test.cc cast_test.cc experts_test.cc fallback_test.cc linear_test.cc
          paths_test.cc reconnect_test.cc replicas_test.cc segment_test.cc session_test.cc
          tensor_test.cc transport_test.cc
  LIBRARIES fp8d_client fp8d_proto fp8d_server dlpack::dlpack)

fp8d_test(fp8ctl_files_test
  SOURCES fp8_file_test.cc tensor_file_test.cc text_test.cc
  LIBRARIES fp8ctl_files)

fp8d_test(fp8ctl_profile_test SOURCES profile_test.cc LIBRARIES fp8ctl_profile)

add_executable(session_driver session_driver.cc)
target_link_libraries(session_driver
  PRIVATE fp8d_client fp8d_proto absl::status_macros absl::str_format absl::strings)
install(TARGETS session_driver COMPONENT tests EXCLUDE_FROM_ALL)
