fp8d_test(kernels_test
  SOURCES cast_case.cc cast_test.cc convert_test.cc rounding_test.cc
  LIBRARIES fp8d_kernels absl::strings)
