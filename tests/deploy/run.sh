#!/usr/bin/env bash
# Checks the deployments against the real programs, which `./dev test` does not install. Arguments go
# to pytest. FP8D_IMAGES="cpu cuda" also builds and runs those images; test_image.py says what it needs.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# shellcheck source=tools/toolchain.sh
source "$ROOT/tools/toolchain.sh"
list=$ROOT/tests/deploy/environment.yml

# conda-forge's Prometheus lacks promtool. Debian 12 has it in `prometheus`, and later systems in a
# package of its own. It is unpacked, since installing it would start a service.
install_tools() {
  install_environment "$STATE/deploy" "$list"
  command -v promtool >/dev/null && return
  cd "$STATE/deploy"
  apt-get download promtool 2>/dev/null || apt-get download prometheus ||
    die "could not fetch promtool; run apt-get update, or put promtool on PATH"
  dpkg-deb --fsys-tarfile prom*.deb | tar -x --strip-components=2 ./usr/bin/promtool
}

once deploy "$(digest "$list")" install_tools
cd "$ROOT"
FP8D_DEPLOY_TOOLS=$STATE/deploy/bin exec ./dev run python -m pytest tests/deploy "$@"
