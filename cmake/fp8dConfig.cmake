# find_package(fp8d) defines fp8d::client, the C++ client, and fp8d::proto, the generated stubs.
include(CMakeFindDependencyMacro)
find_dependency(Threads)

get_filename_component(_fp8d_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(_fp8d_bundled_headers "${_fp8d_prefix}/include/fp8d/bundled")

# An install tree uses the libraries that it was built with, from wherever they are installed.
if(NOT EXISTS "${_fp8d_bundled_headers}")
  find_dependency(absl CONFIG)
  find_dependency(Protobuf CONFIG)
  find_dependency(gRPC CONFIG)
  include("${CMAKE_CURRENT_LIST_DIR}/fp8dTargets.cmake")
  return()
endif()

# A tarball brings its own, with Abseil's headers. Its C++ runtime is among them, since the user's
# compiler may be older than the one that built it.
include("${CMAKE_CURRENT_LIST_DIR}/fp8dTargets.cmake")
file(GLOB _fp8d_libraries
  "${_fp8d_prefix}/lib/libabsl_*.so.*" "${_fp8d_prefix}/lib/libgpr.so.*"
  "${_fp8d_prefix}/lib/libgrpc.so.*" "${_fp8d_prefix}/lib/libgrpc++.so.*"
  "${_fp8d_prefix}/lib/libprotobuf.so.*" "${_fp8d_prefix}/lib/libutf8_*.so.*"
  "${_fp8d_prefix}/lib/libstdc++.so.*" "${_fp8d_prefix}/lib/libgcc_s.so.*")
set_property(TARGET fp8d::proto PROPERTY INTERFACE_LINK_LIBRARIES ${_fp8d_libraries})
set_property(TARGET fp8d::client PROPERTY
  INTERFACE_LINK_LIBRARIES fp8d::proto Threads::Threads ${CMAKE_DL_LIBS})
set_property(TARGET fp8d::client APPEND PROPERTY
  INTERFACE_INCLUDE_DIRECTORIES "${_fp8d_bundled_headers}")
