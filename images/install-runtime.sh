#!/usr/bin/env bash
# Makes a vllm-ascend image the runtime image: install-runtime.sh CODE_FOLDER SOC yes|no
set -euo pipefail

fail() {
  echo "install-runtime.sh: $1" >&2
  exit 2
}

chip_of() {
  python3 -c 'import sys; from ascend_runtime.device import chips; print(chips.of_name(sys.argv[1]))' "$1"
}

code=$1 soc=$2 operators=$3
[[ $operators =~ ^(yes|no)$ ]] || fail "OPERATORS is '$operators'. Give yes or no."

# Not PYTHONPATH, which a pod's own variables could replace.
echo "$code" > "$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/ascend_runtime.pth"
chmod -R a+rX "$code"
python3 -m compileall -q "$code"

chip=$(chip_of "$soc")
[ "$chip" != None ] || fail "SOC is '$soc'. Give one such as: --build-arg SOC=ascend910_9391"
[ "$chip" = "$(chip_of "${SOC_VERSION:-}")" ] ||
  fail "SOC $soc is an $chip, and the base image is for '${SOC_VERSION:-}'. Change BASE_TAG."
python3 -c '
import sys
from ascend_runtime.launch import preflight, processes
try:
    preflight.check_versions()
except processes.LaunchError as error:
    sys.exit(str(error).partition(" Remove ")[0])
' || fail "The base image is not the pinned release. Change BASE_TAG."

# A KV pool's master runs in a pod without NPUs, which has no driver, just as this build has none.
if [ "$chip" != 310P ]; then
  python3 -m ascend_runtime.launch --exec mooncake_master --version ||
    fail "mooncake_master cannot start without the NPU driver, so no KV pool would. Change BASE_TAG."
fi

if [[ $operators = yes && $chip =~ ^A[23]$ ]]; then
  python3 -m ascend_runtime.launch --exec bash "$code/ascend_runtime/ops/build.sh" "$soc" "$AIS_OPS_DIR" ||
    fail "The AscendC operators did not build. OPERATORS=no leaves them out."
else
  echo "This image will have neither the AscendC sampler nor the CAMP2P connector."
fi
