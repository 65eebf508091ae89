find_package(GTest CONFIG REQUIRED)

# fp8d_test(NAME SOURCES... LIBRARIES...): one GoogleTest program and one CTest test. The sources
# build as one translation unit, so their file-local names must differ.
function(fp8d_test name)
  cmake_parse_arguments(arg "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gmock_main)
  target_compile_options(${name} PRIVATE -O1)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  install(TARGETS ${name} COMPONENT tests EXCLUDE_FROM_ALL)
endfunction()

add_subdirectory(client)
add_subdirectory(fuzz)
add_subdirectory(kernels)
add_subdirectory(server)
if(FP8D_SANITIZE)
  add_subdirectory(sanitize)
endif()
