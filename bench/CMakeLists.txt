add_library(fp8d_bench MODULE shim.cc)
target_link_libraries(fp8d_bench PRIVATE fp8d_kernels fp8d_metrics absl::status_macros)
target_compile_definitions(fp8d_bench PRIVATE $<$<BOOL:${FP8D_CUDA}>:FP8D_CUDA>)
# The static CUDA runtime must not stand in for PyTorch's own.
target_link_options(fp8d_bench PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(fp8d_bench PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
install(TARGETS fp8d_bench LIBRARY DESTINATION lib COMPONENT tests EXCLUDE_FROM_ALL)

add_subdirectory(transport)
