"""Rewrites every lock file: `make lock`."""

import subprocess
import sys
from pathlib import Path

from ascend_runtime import pins
from ascend_sandbox.supply import conda
from ascend_sandbox.supply.software import LOCKS

ROOT = Path(__file__).parent.parent
TOOLS = [
    "etcd=3.4.16",
    "kubernetes-server=1.34.3",
    "kubernetes-client=1.34.3",
    "kubernetes-helm=4.2.0",
]
# rdma-core, libnuma and libcurl are the libraries that Mooncake links against.
ENGINE = [
    "python=3.12",
    "pip",
    "pytorch ==2.13.0 cpu_generic*",
    "torchvision ==0.28.0 cpu*",
    "numpy=2.3",
    "rdma-core",
    "libnuma",
    "libcurl",
]
# What the runtime image's base has, to compile the torch binding against.
BINDING = [
    "python=3.12",
    "pip",
    "pytorch ==2.13.0 cpu_generic*",
    "numpy=2.3",
    "pyyaml",
    "cmake",
    "make",
]
ENGINE_TARGET = ["--python-version=3.12", "--python-platform=x86_64-manylinux_2_28"]


def resolve(*arguments: str, requirements: str = "") -> str:
    command = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--system-certs"]
    return subprocess.run(
        [*command, "--generate-hashes", "--no-header", "--no-annotate", *arguments],
        input=requirements,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=ROOT,
    ).stdout


def main() -> None:
    conda.solve(TOOLS, LOCKS / "tools.conda.jsonl")
    conda.solve(ENGINE, LOCKS / "engine.conda.jsonl")
    conda.solve(BINDING, LOCKS / "binding.conda.jsonl")
    conda.solve(["prometheus=2.34.0"], ROOT / "tests/support/prometheus.conda.jsonl")
    conda.solve(["valkey-server=9.1.0"], ROOT / "tests/support/valkey.conda.jsonl")
    conda.solve(["traefik=3.7.1"], ROOT / "tests/support/traefik.conda.jsonl")
    conda.solve(["python=3.12", "pip"], ROOT / "benchmarks/python.conda.jsonl")
    engine = resolve(
        "requirements/engine.in", "--excludes=requirements/from-conda.txt", *ENGINE_TARGET
    )
    vllm = resolve("-", "--no-deps", *ENGINE_TARGET, requirements=f"vllm=={pins.VLLM}")
    (LOCKS / "engine.txt").write_text(engine + vllm)
    ascend = f"vllm-ascend=={pins.VLLM_ASCEND}\ntorch-npu=={pins.TORCH_NPU}"
    (LOCKS / "ascend.txt").write_text(
        resolve("-", "--no-deps", *ENGINE_TARGET, requirements=ascend)
    )
    for name, extras in (("operator", []), ("dev", ["--all-extras"])):
        locked = resolve("pyproject.toml", "--universal", "--python-version=3.11", *extras)
        (ROOT / "requirements" / f"{name}.txt").write_text(locked)


if __name__ == "__main__":
    main()
