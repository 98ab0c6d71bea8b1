"""Reads the services in a file."""

import sys
from pathlib import Path

import yaml

from ascend_operator.api.base import SERVICE_KIND, Object


class UnreadableError(Exception):
    """Names the file, the cause and, where there is one, the line."""


def load(path: str) -> list[Object]:
    try:
        content = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
        documents = list(yaml.safe_load_all(content))
    except (OSError, yaml.YAMLError) as failure:
        raise UnreadableError(f"{path}: {failure}") from None
    found = [d for d in documents if isinstance(d, dict) and d.get("kind") == SERVICE_KIND]
    if not found:
        raise UnreadableError(f"{path}: it holds no {SERVICE_KIND}.")
    return found
