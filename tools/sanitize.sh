# shellcheck shell=bash
# `./dev sanitize` and `./dev fuzz`, which docs/testing.md describes.

FUZZ_TARGETS=(requests state files checkpoints)
# The tests in which fp8d's own threads meet.
THREADED_TESTS=(
  tests/python/test_{access,async,buffers,call_ids,handover,overload,replicas,retries}.py
  tests/python/test_{holders,sessions,shared_memory,soak,store,streamed_inputs}.py
)

# use_sanitizer address|thread: makes `build` use that sanitizer's folder.
use_sanitizer() {
  BUILD=$ROOT/build-$1
  use_toolchain
  configure -DFP8D_SANITIZE="$1" -DFP8D_CUDA=OFF -DCMAKE_CXX_COMPILER="$TOOLCHAIN/bin/clang++-22"
  export FP8D_BIN_DIR=$BUILD/bin FP8D_SANITIZE=$1
  # Without llvm-symbolizer, the sanitizers look for addr2line under its plain name.
  mkdir -p "$BUILD/tools"
  ln -sf "$TOOLCHAIN/bin/x86_64-conda-linux-gnu-addr2line" "$BUILD/tools/addr2line"
  export PATH=$PATH:$BUILD/tools
  export ASAN_OPTIONS=allow_addr2line=1:allocator_may_return_null=1
  export UBSAN_OPTIONS=allow_addr2line=1:print_stacktrace=1
  export TSAN_OPTIONS="allow_addr2line=1:suppressions='$ROOT/tests/sanitize/tsan.supp'"
}

# Sends the reports of every process to files, since no test reads a server's log or exit status.
collect_reports() {
  REPORTS=$BUILD/reports
  rm -rf "$REPORTS" && mkdir "$REPORTS"
  local options=":log_path='$REPORTS/report':log_exe_name=1"
  ASAN_OPTIONS+=$options UBSAN_OPTIONS+=$options TSAN_OPTIONS+=$options
}

has_reports() { [[ -n $(ls "$REPORTS") ]]; }

expect_reports_of() {
  local fault
  "$FP8D_BIN_DIR/canary" || die "a correct program fails; see $REPORTS"
  for fault; do
    "$FP8D_BIN_DIR/canary" "$fault" || true
    has_reports || die "the sanitizer does not report a planted $fault"
    rm "$REPORTS"/*
  done
}

# sanitize address|thread [PYTEST ARGS]
sanitize() {
  local targets faults tests programs=. status=0
  case ${1:-} in
    address)
      targets=(all) faults=(overrun overflow leak)
      # A package is of the ordinary build.
      tests=(tests --ignore=tests/client/test_package.py --ignore=tests/python/test_engine_package.py)
      ;;
    thread)
      targets=(canary client_test fp8ctl fp8d server_test session_driver) faults=(race)
      tests=("${THREADED_TESTS[@]}") programs='^(client|server)_test$'
      ;;
    *) die "sanitize needs address or thread" ;;
  esac
  use_sanitizer "$1"
  shift
  build "${targets[@]}"
  use_python test
  collect_reports
  expect_reports_of "${faults[@]}"
  if [[ $# -eq 0 ]]; then
    ctest --test-dir "$BUILD" --output-on-failure --no-tests=error -R "$programs" || status=1
    set -- "${tests[@]}"
  fi
  (cd "$ROOT" && python -m pytest --timeout=1800 "$@") || status=1
  if has_reports; then
    tail -v -n 200 "$REPORTS"/* >&2
    die "the sanitizer has reported; see $REPORTS"
  fi
  return "$status"
}

# fuzz [TARGET [LIBFUZZER ARGS]]
fuzz() {
  local target corpus targets=("${FUZZ_TARGETS[@]}")
  if [[ $# -gt 0 ]]; then
    [[ " ${targets[*]} " == *" $1 "* ]] || die "the fuzz targets are: ${targets[*]}"
    targets=("$1")
    shift
  fi
  use_sanitizer address
  build fp8d_fuzz
  for target in "${targets[@]}"; do
    corpus=$BUILD/fuzz/$target
    mkdir -p "$corpus"
    # For speed: no stacks of allocations, one search for leaks at the end, and the plain schedule.
    ASAN_OPTIONS+=:malloc_context_size=0:quarantine_size_mb=4 \
      "$FP8D_BIN_DIR/fp8d_fuzz" --target="$target" "$corpus" -runs=1000000 -max_len=128 \
      -len_control=0 -detect_leaks=0 -entropic=0 -print_funcs=0 -reload=0 -timeout=60 \
      -artifact_prefix="$corpus-" "$@"
  done
}
