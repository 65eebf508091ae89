# The Python package fp8d_engine. The build folder's python/ has it in importable form.
find_package(Python 3.10 REQUIRED
  COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind 2.12 CONFIG REQUIRED HINTS ${Python_SITELIB}/nanobind/cmake)
find_package(dlpack CONFIG REQUIRED)

set(sources
  block_description.cc casts.cc descriptions.cc device.cc experts_description.cc history.cc
  history_binding.cc module.cc plan.cc plan_binding.cc rope.cc
)
set(libraries
  fp8d_core
  absl::status_macros
  absl::strings
)

# With a domain of its own, the module shares no types with other nanobind modules.
nanobind_add_module(fp8d_engine_module
  STABLE_ABI NB_DOMAIN fp8d NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP PROTECT_STACK ${sources})
target_compile_definitions(fp8d_engine_module PRIVATE
  FP8D_VERSION="${PROJECT_VERSION}" $<$<BOOL:${FP8D_CUDA}>:FP8D_CUDA>)
target_link_libraries(fp8d_engine_module PRIVATE ${libraries} dlpack::dlpack)

# A private OpenBLAS: no other library's cblas_sgemm can stand in for it, and its thread count is
# not NumPy's. The archive follows its user and precedes the shared library, which is then dropped.
find_package(OpenBLAS CONFIG REQUIRED)
cmake_path(GET OpenBLAS_LIBRARIES PARENT_PATH openblas_folder)
find_library(FP8D_OPENBLAS_ARCHIVE libopenblas.a HINTS ${openblas_folder} NO_DEFAULT_PATH REQUIRED)
target_link_libraries(fp8d_engine_module PRIVATE fp8d_kernels_cpu ${FP8D_OPENBLAS_ARCHIVE})

set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set(installer ${CMAKE_CURRENT_SOURCE_DIR}/install_module.py)
target_link_options(fp8d_engine_module PRIVATE
  LINKER:--version-script=${exports} LINKER:--exclude-libs,ALL LINKER:--gc-sections)
set_target_properties(fp8d_engine_module PROPERTIES
  OUTPUT_NAME _native LINK_DEPENDS "${exports};${installer}")

# As linked, the module cannot load after PyTorch has loaded an older libstdc++. The importable
# copy has private libraries, as the wheel does.
find_program(FP8D_PATCHELF patchelf REQUIRED)
set(package ${PROJECT_BINARY_DIR}/python/fp8d_engine)
set(install_module ${Python_EXECUTABLE} ${installer}
  --nm=${CMAKE_NM} --patchelf=${FP8D_PATCHELF} $<TARGET_FILE:fp8d_engine_module>)
get_target_property(suffix fp8d_engine_module SUFFIX)
add_custom_command(TARGET fp8d_engine_module POST_BUILD
  COMMAND ${install_module} ${package} BYPRODUCTS ${package}/_native${suffix} VERBATIM)

# Links, so that an edit to a Python file needs no build.
file(GLOB python_files CONFIGURE_DEPENDS fp8d_engine/*.py fp8d_engine/*.pyi fp8d_engine/py.typed)
file(MAKE_DIRECTORY ${package})
foreach(source IN LISTS python_files)
  cmake_path(GET source FILENAME name)
  file(CREATE_LINK ${source} ${package}/${name} SYMBOLIC)
endforeach()

# The component "engine" is the package as the wheel has it.
install(FILES ${python_files} DESTINATION fp8d_engine COMPONENT engine EXCLUDE_FROM_ALL)
install(CODE "
  set(command [[${install_module};--strip=${CMAKE_STRIP}]])
  execute_process(COMMAND \${command} \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/fp8d_engine\"
    COMMAND_ERROR_IS_FATAL ANY)"
  COMPONENT engine EXCLUDE_FROM_ALL)
