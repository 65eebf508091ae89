#!/usr/bin/env bash
# Runs every linter. `./dev lint` calls it with a configured build folder and the toolchain on PATH.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
build=$1

sources() { git ls-files --cached --others --exclude-standard "$@"; }
mapfile -t cpp < <(sources '*.cc' '*.h' '*.cu' '*.cuh')
mapfile -t scripts < <(sources dev .ci/run '*.sh')

if [[ ${2:-} == --fix ]]; then
  clang-format -i "${cpp[@]}"
  buf format -w proto
  ruff check -q --fix . || true
  ruff format -q .
fi

failed=()
check() {
  echo "lint: $1" >&2
  "${@:2}" || failed+=("$1")
}

check clang-format clang-format --dry-run --Werror "${cpp[@]}"
check "buf lint" buf lint proto
check "buf breaking" buf breaking proto --against proto/baseline.binpb
check "buf format" buf format --diff --exit-code proto
check shellcheck shellcheck -x "${scripts[@]}"
check "ruff check" ruff check -q .
check "ruff format" ruff format -q --check .
check mypy mypy --no-error-summary
check "Python stubs" tools/generate_python_stubs.sh --check
check "Python imports" lint-imports --no-logo
check "C++ includes" python tools/check_includes.py
check clang-tidy python tools/tidy.py "$build"

if ((${#failed[@]})); then
  printf 'lint: %s failed\n' "${failed[@]}" >&2
  exit 1
fi
