"""vllm-router, the peer of the router benchmark, in a virtual environment of its own."""

import subprocess
import sys
from pathlib import Path

from ascend_sandbox.supply import cache

VERSION = "0.1.17"


def install() -> Path:
    def build(folder: Path) -> None:
        print(f"Installing vllm-router {VERSION}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = [str(folder / "bin/python"), "-m", "pip", "install", "--quiet"]
        subprocess.run([*pip, f"vllm-router=={VERSION}"], check=True)

    return cache.ensure(cache.root() / f"vllm-router-{VERSION}", build) / "bin/vllm-router"


def command(prefill_ports: list[int], decode_port: int, port: int, metrics_port: int) -> list[str]:
    return [
        str(install()),
        "--host=127.0.0.1",
        f"--port={port}",
        "--prometheus-host=127.0.0.1",
        f"--prometheus-port={metrics_port}",
        "--vllm-pd-disaggregation",
        # The mode that speaks the pull protocol of vllm-ascend's connectors.
        "--kv-connector=nixl",
        *(word for each in prefill_ports for word in ("--prefill", f"http://127.0.0.1:{each}")),
        *("--decode", f"http://127.0.0.1:{decode_port}"),
        # It then logs nothing per request, while ours writes its access log.
        "--log-level=error",
    ]
