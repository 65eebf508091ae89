find_package(TBB CONFIG REQUIRED)
find_package(OpenBLAS CONFIG REQUIRED)

add_library(fp8d_shared_memory STATIC shared_memory.cc)
target_link_libraries(fp8d_shared_memory PUBLIC absl::statusor PRIVATE absl::strings)

add_library(fp8d_kernels_cpu STATIC
  cpu/backend.cc cpu/cast.cc cpu/container.cc cpu/context.cc cpu/convert.cc cpu/grouped_cast.cc
  cpu/grouped_matmul.cc cpu/matmul.cc cpu/rope.cc cpu/routing.cc cpu/source.cc cpu/spans.cc
  cpu/transpose.cc)
# A fused multiply-add rounds once where the arithmetic says twice. A function that may be interposed
# is not inlined into Vectorized(), and would keep the baseline's instructions.
target_compile_options(fp8d_kernels_cpu PRIVATE
  -O3 -fopenmp-simd -ffp-contract=off -fno-semantic-interposition -Werror=switch)
target_include_directories(fp8d_kernels_cpu SYSTEM PRIVATE ${OpenBLAS_INCLUDE_DIRS})
target_link_libraries(fp8d_kernels_cpu
  PUBLIC absl::statusor PRIVATE fp8d_shared_memory absl::strings TBB::tbb ${OpenBLAS_LIBRARIES})

if(FP8D_CUDA)
  # Its instructions exist on Hopper alone, whatever other GPUs the build is for.
  add_library(fp8d_kernels_hopper OBJECT cuda/grouped_matmul.cu)
  set_target_properties(fp8d_kernels_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  add_library(fp8d_kernels_cuda STATIC
    cuda/cast_training.cu cuda/cast_tiles.cu cuda/cast_rows.cu cuda/cast_flat.cu
    cuda/dense_rows.cu cuda/dense_tiles.cu cuda/convert.cu cuda/moments.cu cuda/norm_gradient.cu
    cuda/grouped_cast.cu cuda/repack.cu cuda/rope.cu cuda/routing.cu cuda/short_columns.cu
    cuda/statistics.cu cuda/backend.cc cuda/cast_launches.cc cuda/launches.cc cuda/matmul.cc
    cuda/shared_memory.cc cuda/sibling_launches.cc cuda/stream.cc $<TARGET_OBJECTS:fp8d_kernels_hopper>)
  target_compile_options(fp8d_kernels_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all,-compress-mode=size>)
  target_link_libraries(fp8d_kernels_cuda PRIVATE
    fp8d_shared_memory CUDA::cudart_static absl::status_macros absl::strings ${CMAKE_DL_LIBS})
else()
  add_library(fp8d_kernels_cuda STATIC cuda/absent.cc)
endif()
target_link_libraries(fp8d_kernels_cuda PUBLIC absl::statusor)

add_library(fp8d_kernels INTERFACE)
target_link_libraries(fp8d_kernels INTERFACE fp8d_kernels_cpu fp8d_kernels_cuda)
