# Instruments every target for FP8D_SANITIZE, with clang. The libraries that fp8d uses stay as they
# were built; tests/sanitize has what makes up for that.

if(FP8D_CUDA OR NOT CMAKE_CXX_COMPILER_ID STREQUAL Clang)
  message(FATAL_ERROR "FP8D_SANITIZE needs clang and -DFP8D_CUDA=OFF; ./dev sanitize sets both")
endif()

if(FP8D_SANITIZE STREQUAL address)
  set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_compile_definitions(_GLIBCXX_ASSERTIONS)
elseif(FP8D_SANITIZE STREQUAL thread)
  set(sanitizers -fsanitize=thread)
else()
  message(FATAL_ERROR "FP8D_SANITIZE is \"${FP8D_SANITIZE}\", but must be address or thread")
endif()

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG -gline-tables-only -fno-omit-frame-pointer")
add_compile_options(${sanitizers} -Wno-pass-failed -Wno-nullability-completeness
  # From version 18 on, clang names some of abseil's templates differently than GCC did.
  -fclang-abi-compat=17
  "SHELL:-include ${PROJECT_SOURCE_DIR}/tests/sanitize/prebuilt_abseil.h")
add_link_options(${sanitizers})
link_libraries(absl::config)

# Generated code is slow to instrument, and not ours.
cmake_language(DEFER CALL target_compile_options fp8d_proto PRIVATE -fno-sanitize=all)
