#!/usr/bin/env bash
# Packs a configured build folder into dist/. `./dev package` runs it with the toolchain on PATH.
set -euo pipefail
shopt -s nullglob

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
# shellcheck source=tools/toolchain.sh
source "$ROOT/tools/toolchain.sh"
NAME=fp8d-$(<"$ROOT/VERSION")-linux-x86_64

usage() {
  cat <<EOF_USAGE
usage: ./dev package [OPTIONS]
Writes dist/$NAME.tar.gz and the Python wheel. The tarball runs wherever it
is unpacked, on any x86-64 Linux with glibc 2.28 or later.
  --with-cublas  bundle cuBLASLt (over 500 MB), for GPU machines that have a driver but no CUDA 13
  --with-tests   also write $NAME-tests.tar.gz, with the tests and benchmarks
  --release      add sm_100 and PTX; builds in a folder of its own
  --unpacked     also leave each tarball's tree in the output folder
  --xz           write .tar.xz, which is about a fifth smaller
  --no-wheel     skip the wheel
  --output DIR   write to DIR instead of dist/
EOF_USAGE
}

# Copies the libraries that the files in TREE load, other than glibc's, into TREE/lib.
bundle_libraries() {
  local tree=$1 queue file needed
  queue=("$tree"/bin/* "$tree"/lib/*.so*)
  while ((${#queue[@]})); do
    file=${queue[0]}
    queue=("${queue[@]:1}")
    for needed in $(patchelf --print-needed "$file"); do
      [[ $needed =~ ^(ld-linux|lib(c|dl|m|mvec|pthread|resolv|rt|util)\.so) ]] && continue
      [[ -e $tree/lib/$needed ]] && continue
      [[ -e $TOOLCHAIN/lib/$needed ]] || die "$file needs $needed, which is not in $TOOLCHAIN/lib"
      install -m 755 "$TOOLCHAIN/lib/$needed" "$tree/lib/$needed"
      queue+=("$tree/lib/$needed")
    done
  done
}

# Strips TREE's files and points them at TREE/lib alone. strip goes first, because it can damage a
# file that patchelf has grown. RPATH, unlike RUNPATH, wins over another gRPC in LD_LIBRARY_PATH.
make_relocatable() {
  local tree=$1 file
  for file in "$tree"/bin/* "$tree"/lib/*.so*; do
    x86_64-conda-linux-gnu-strip --strip-unneeded "$file"
    patchelf --force-rpath --set-rpath "\$ORIGIN/../lib" "$file"
  done
  x86_64-conda-linux-gnu-strip --strip-unneeded "$tree"/lib/*.a
}

# Copies the licence texts of the toolchain packages whose files TREE holds, or has compiled in.
bundle_licences() {
  python - "$TOOLCHAIN" "$1" <<'EOF_PYTHON'
import json, shutil, sys
from pathlib import Path

toolchain, tree = map(Path, sys.argv[1:])
bundled = {f"lib/{path.name}" for path in (tree / "lib").iterdir()}
compiled_in = {"cli11", "cuda-cudart-static", "nlohmann_json"}
target = tree / "share/fp8d/licenses"
target.mkdir(parents=True, exist_ok=True)
lines = []
for record in sorted(toolchain.glob("conda-meta/*.json")):
    package = json.loads(record.read_text())
    if package["name"] in compiled_in or bundled.intersection(package["files"]):
        lines.append(f"{package['name']} {package['version']}: {package.get('license')}\n")
        texts = Path(package.get("extracted_package_dir", ""), "info/licenses")
        if texts.is_dir():
            shutil.copytree(texts, target / package["name"], dirs_exist_ok=True)
(target / "INDEX").write_text("".join(lines))
EOF_PYTHON
}

# finish TREE: completes an installed tree and packs it under its own name.
finish() {
  local tree=$1 name=${1##*/} cublas=libcublasLt.so.13
  bundle_libraries "$tree"
  make_relocatable "$tree"
  # NVIDIA's licence allows only unmodified copies, so this one comes after the edits.
  if $with_cublas; then cp -L "$TOOLCHAIN/lib/$cublas" "$tree/lib/"; fi
  bundle_licences "$tree"
  XZ_OPT="-T0 -2" tar -C "$stage" --sort=name --owner=0 --group=0 --numeric-owner \
    -caf "$tree.$suffix" "$name"
  mv "$tree.$suffix" "$output/"
  written+=("$output/$name.$suffix")
  if $unpacked; then
    rm -rf "${output:?}/$name"
    mv "$tree" "$output/"
  fi
}

install_product() {
  cmake --install "$build" --prefix "$1" >/dev/null
  # cmake/fp8dConfig.cmake tells a tarball from an install tree by this folder.
  mkdir -p "$1/include/fp8d/bundled"
  cp -RL "$TOOLCHAIN/include/absl" "$1/include/fp8d/bundled/"
}

install_tests() {
  cmake --install "$build" --prefix "$1" --component tests >/dev/null
  tar -C "$ROOT" --exclude=__pycache__ --ignore-failed-read -cf - \
    Dockerfile VERSION pyproject.toml bench client/python deploy docs examples tests |
    tar -C "$1" -xf -
}

[[ $# -gt 0 && -f $1/build.ninja ]] || die "run this as ./dev package"
build=$1
shift
with_cublas=false with_tests=false release=false unpacked=false wheel=true suffix=tar.gz
output=$ROOT/dist
while (($#)); do
  case $1 in
    --with-cublas) with_cublas=true ;;
    --with-tests) with_tests=true ;;
    --release) release=true ;;
    --unpacked) unpacked=true ;;
    --xz) suffix=tar.xz ;;
    --no-wheel) wheel=false ;;
    --output=*) output=${1#*=} ;;
    --output)
      output=${2:?needs a folder}
      shift
      ;;
    -h | --help)
      usage
      exit
      ;;
    *) die "unknown option \"$1\"; see ./dev package --help" ;;
  esac
  shift
done

if $release; then
  build=$build-release
  export FP8D_CMAKE_ARGS="${FP8D_CMAKE_ARGS:-} -DCMAKE_CUDA_ARCHITECTURES=89-real;90-real;100"
fi
targets=(fp8d fp8ctl)
if $with_tests; then targets=(all); fi
FP8D_BUILD_DIR=$build "$ROOT/dev" build "${targets[@]}"

mkdir -p "$output"
stage=$(mktemp -d "$output/.stage.XXXXXX")
trap 'rm -rf "$stage"' EXIT
written=()

# The lock of `./dev build` keeps another build from relinking a file while it is being copied.
(
  flock 9
  install_product "$stage/$NAME"
  if $with_tests; then
    install_product "$stage/$NAME-tests"
    install_tests "$stage/$NAME-tests"
  fi
) 9>"$build/.lock"
finish "$stage/$NAME"
if $with_tests; then finish "$stage/$NAME-tests"; fi

if $wheel; then
  python -m build --wheel --outdir "$stage" "$ROOT" >"$stage/log" 2>&1 ||
    die "the wheel did not build: $(<"$stage/log")"
  for file in "$stage"/*.whl; do
    mv "$file" "$output/"
    written+=("$output/${file##*/}")
  done
fi
du -h --apparent-size "${written[@]}"
