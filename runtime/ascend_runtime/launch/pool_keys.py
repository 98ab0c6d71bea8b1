"""Makes the keys of an engine's KV pool entries follow the weights that it is about to load.

Files on a volume can be overwritten under one path. Times would tell equal copies on two nodes
apart, and reading everything would double the start, so a part of each tensor is read.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ascend_runtime.launch.processes import LaunchError

_SAMPLE_BYTES = 4096
_READ_WHOLE_BYTES = 64 << 20
_FILES_AT_ONCE = 16
_HEADER_LENGTH_BYTES = 8


def _samples(path: Path) -> Iterator[bytes]:
    """A safetensors file's header, and the middle of each of its tensors."""
    with path.open("rb", buffering=0) as content:
        length = int.from_bytes(content.read(_HEADER_LENGTH_BYTES), "little")
        yield (header := content.read(min(length, _READ_WHOLE_BYTES)))
        for name, tensor in json.loads(header).items():
            if name != "__metadata__":
                start, end = tensor["data_offsets"]
                size = min(end - start, _SAMPLE_BYTES)
                middle = _HEADER_LENGTH_BYTES + length + (start + end - size) // 2
                yield os.pread(content.fileno(), size, middle)


def _digest(path: Path) -> str:
    status, digest = path.stat(), hashlib.sha256()
    if status.st_size <= _READ_WHOLE_BYTES:
        digest.update(path.read_bytes())
    elif path.suffix == ".safetensors":
        for sample in _samples(path):
            digest.update(sample)
    else:
        digest.update(f"{status.st_size} {status.st_mtime_ns}".encode())
    return digest.hexdigest()


def _entry(path: Path) -> tuple[str, str]:
    try:
        return str(path), _digest(path)
    except PermissionError:
        # The engine cannot load it either.
        return str(path), ""
    except (ValueError, KeyError, TypeError, AttributeError):
        raise LaunchError(f"{path} is not a safetensors file. Fetch it again.") from None


def _files(folder: Path) -> list[Path]:
    """A tool's own files, such as .git and .cache, differ between equal copies."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, found))


def seed(given: str, folders: list[str]) -> str:
    """The operator's seed for vLLM's block hashes, with the content of these folders mixed in."""
    files = [path for folder in folders for path in _files(Path(folder))]
    try:
        with ThreadPoolExecutor(_FILES_AT_ONCE) as readers:
            entries = list(readers.map(_entry, files))
    except OSError as error:
        raise LaunchError(f"Cannot read {error.filename}: {error.strerror}.") from None
    # Python takes a seed of 32 bits.
    return str(int(hashlib.sha256(json.dumps([given, entries]).encode()).hexdigest()[:8], 16))
