fp8d_test(kernels_test
  SOURCES case_values.cc cast_case.cc cast_test.cc convert_test.cc cpu_source_test.cc
    grouped_cast_test.cc grouped_matmul_test.cc rounding_test.cc routing_test.cc support_test.cc
  LIBRARIES fp8d_kernels absl::strings)
