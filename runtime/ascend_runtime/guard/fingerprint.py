"""Tells the router which weights an engine has loaded from a volume.

Files can be overwritten under running engines. One that starts later must not then hand its KV
cache to an earlier one, or take that one's.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Final

from .middleware import Application, Message, Receive, Send
from .pool_keys import Digests

# The folders of the engine's weights, as JSON: {"pvc": [...], "hostpath": [...]}.
FOLDERS_VARIABLE: Final = "AIS_PAIRED_WEIGHTS"
# Of the answer to /metrics.
HEADER: Final = b"x-ais-weights"
_VARIABLE = "AIS_WEIGHTS_FINGERPRINT"
_OTHER_FORMATS = (".bin", ".pt", ".gguf")
_CONFIGS = ("config.json", "adapter_config.json")


def _loaded_files(folders: list[str]) -> list[Path]:
    """Notes, and the formats that vLLM passes over, may differ between equal models."""
    found = []
    for folder in folders:
        files = sorted(filter(Path.is_file, Path(folder).glob("[!.]*")))
        tensors = [path for path in files if path.suffix == ".safetensors"]
        found += tensors or [path for path in files if path.suffix in _OTHER_FORMATS]
        found += [path for path in files if path.name in _CONFIGS]
    return found


def variables_for_engine(variables: Mapping[str, str], digests: Digests) -> dict[str, str]:
    """Take the fingerprint, if the operator asks for one, before the engine reads the weights."""
    if FOLDERS_VARIABLE not in variables:
        return {}
    folders = json.loads(variables[FOLDERS_VARIABLE])
    # All pods see the same files on a claim, and reading them twice over a network is slow.
    shared = ((str(path), path.stat()) for path in _loaded_files(folders["pvc"]))
    stamps = [(name, status.st_size, int(status.st_mtime)) for name, status in shared]
    # Each node has its own copy of a host path, with its own times.
    entries = [stamps, digests.of(_loaded_files(folders["hostpath"]))]
    return {_VARIABLE: hashlib.sha256(json.dumps(entries).encode()).hexdigest()}


class Report:
    """An ASGI middleware."""

    def __init__(self, app: Application) -> None:
        self._app, self._header = app, (HEADER, os.environ[_VARIABLE].encode())

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        async def with_header(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), self._header]
            await send(message)

        await self._app(scope, receive, with_header if scope.get("path") == "/metrics" else send)
