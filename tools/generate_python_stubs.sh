#!/usr/bin/env bash
# Regenerates client/python/fp8d/v1 from proto/. With --check, fails if it is out of date instead.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=tools/toolchain.sh
source "$ROOT/tools/toolchain.sh"

GENERATOR=$STATE/stubs-venv
REQUIREMENTS=$ROOT/tools/requirements-stubs.txt
STUBS=$ROOT/client/python/fp8d/v1

[[ $# -eq 0 || $* == --check ]] || die "usage: tools/generate_python_stubs.sh [--check]"

install_generator() {
  "$TOOLCHAIN/bin/python" -m venv --clear "$GENERATOR"
  "$GENERATOR/bin/python" -m pip install -q --disable-pip-version-check -r "$REQUIREMENTS"
}

generate() {
  PATH=$GENERATOR/bin:$PATH python -m grpc_tools.protoc -I "$ROOT/proto" "$@"
}

use_toolchain
once stubs "$(digest "$REQUIREMENTS")" install_generator

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
generate --python_out="$out" --pyi_out="$out" "$ROOT"/proto/fp8d/v1/*.proto
generate --grpc_python_out="$out" --mypy_grpc_out="quiet:$out" "$ROOT/proto/fp8d/v1/service.proto"
echo '"""The fp8d.v1 messages and gRPC stub, made by tools/generate_python_stubs.sh."""' \
  >"$out/fp8d/v1/__init__.py"

if [[ $# -eq 0 ]]; then
  rm -rf "$STUBS"
  cp -r "$out/fp8d/v1" "$STUBS"
else
  diff -rq -x __pycache__ "$out/fp8d/v1" "$STUBS" >&2 ||
    die "the Python stubs are out of date; run tools/generate_python_stubs.sh"
fi
