"""LiteLLM's proxy, the peer of the gateway benchmark, in a virtual environment of its own."""

import json
import subprocess
import sys
from pathlib import Path

from ascend_sandbox.supply import cache

VERSION = "1.108.22"


def install() -> Path:
    def build(folder: Path) -> None:
        print(f"Installing LiteLLM {VERSION}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs"]
        python = f"--python={folder / 'bin/python'}"
        subprocess.run([*uv, python, f"litellm[proxy]=={VERSION}"], check=True)

    return cache.ensure(cache.root() / f"litellm-{VERSION}", build) / "bin/litellm"


def command(folder: Path, service_port: int, port: int, key: str) -> list[str]:
    """It checks one key, and has no database, limits or callbacks."""
    service = {
        "model": "hosted_vllm/scripted",
        "api_base": f"http://127.0.0.1:{service_port}/v1",
        "api_key": "none",
    }
    config = {
        "model_list": [{"model_name": "scripted", "litellm_params": service}],
        "general_settings": {"master_key": key},
    }
    (folder / "litellm.yaml").write_text(json.dumps(config))
    # It would otherwise download its table of prices and its list of headers.
    offline = ["LITELLM_LOCAL_MODEL_COST_MAP=True", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True"]
    return [
        *("env", *offline, "LITELLM_LOG=ERROR", "LITELLM_MODE=PRODUCTION", str(install())),
        *(f"--config={folder / 'litellm.yaml'}", "--host=127.0.0.1", f"--port={port}"),
    ]
