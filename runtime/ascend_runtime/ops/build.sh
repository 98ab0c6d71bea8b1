#!/usr/bin/env bash
# Builds the operators for one SoC. Needs CANN's environment (set_env.sh), CMake, a C++ compiler,
# and torch with torch-npu in `python3`. Needs no NPU.
set -euo pipefail

fail() {
  echo "build.sh: $1" >&2
  exit 2
}

[ $# -eq 2 ] || fail "usage: build.sh SOC_VERSION OUT_DIR"
soc=${1,,}
case $soc in
  ascend910b?* | ascend910_93?*) ;;
  *) fail "SOC_VERSION is '$1': the operators are for A2 (ascend910b*) and A3 (ascend910_93*)." ;;
esac
[ -d "${ASCEND_HOME_PATH:-}" ] || fail "ASCEND_HOME_PATH is no folder. Source CANN's set_env.sh."

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cmake -S "$(dirname "${BASH_SOURCE[0]}")" -B "$work/build" \
  -DSOC_VERSION="$soc" \
  -DASCEND_CANN_PACKAGE_PATH="$ASCEND_HOME_PATH" \
  -DPYTHON="$(command -v python3)" \
  -DCMAKE_INSTALL_PREFIX="$work/install"
cmake --build "$work/build" --parallel "$(nproc)"
cmake --install "$work/build"
# CANN also installs headers and objects, which nothing needs at run time.
install -D -t "$2" "$work"/install/ais/*.so
