fp8d_test(server_test
  SOURCES container_test.cc dispatcher_test.cc memory_shares_test.cc session_test.cc store_test.cc
          streamed_input_test.cc
  LIBRARIES fp8d_dispatcher)
