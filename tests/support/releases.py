"""The vllm-ascend releases beside the pin, for their parsers and configuration checks only.

Each file of `release_locks/` is installed into a cache entry of its own, which goes before the
engine's packages on the path. `python -m tests.support.releases` installs them all.
"""

import os
import subprocess
from pathlib import Path

from ascend_runtime import pins
from ascend_sandbox.supply import cache, software

LOCKS = Path(__file__).with_name("release_locks")
OTHERS = sorted(path.stem for path in LOCKS.glob("*.txt"))
# vllm-ascend's own switch for a build without CANN.
BUILD = {"COMPILE_CUSTOM_KERNELS": "0", "SOC_VERSION": "ascend910b1"}
_PIP = ["-I", "-m", "pip", "install", "--quiet", "--no-cache-dir", "--no-compile", "--no-deps"]


def folder(release):
    lock = LOCKS / f"{release}.txt"

    def build(target):
        print(f"Installing vllm-ascend {release}", flush=True)
        python = software.ensure_engine(print).python
        pinned = ["--no-build-isolation", "--require-hashes", "-r", lock, "--target", target]
        subprocess.run([python, *_PIP, *pinned], env=os.environ | BUILD, check=True)

    return cache.ensure(cache.entry(f"release-{release.replace('.', '-')}", lock), build)


def variables(release):
    """What makes a process on the emulator import this release."""
    if release == pins.VLLM_ASCEND:
        return {}
    return {"PYTHONPATH": f"{folder(release)}{os.pathsep}{os.environ['PYTHONPATH']}"}


if __name__ == "__main__":
    for other in OTHERS:
        folder(other)
