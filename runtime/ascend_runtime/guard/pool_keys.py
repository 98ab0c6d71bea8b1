"""Makes the keys of an engine's KV pool entries follow the weights that it is about to load.

Files on a volume can be overwritten under one path. Times would tell equal copies on two nodes
apart, and a sample would miss an edit of a few rows, so every byte is read.
"""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_FILES_AT_ONCE = 16


class UnreadableWeightsError(Exception):
    """The pod cannot start; the text is its termination message."""


def _entry(path: Path) -> tuple[str, str]:
    try:
        with path.open("rb") as content:
            return str(path), hashlib.file_digest(content, "sha256").hexdigest()
    except PermissionError:
        # The engine cannot load it either.
        return str(path), ""


def _files(folder: Path) -> list[Path]:
    """A tool's own files, such as .git and .cache, differ between equal copies."""
    found = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(filter(Path.is_file, found))


class Digests:
    """Hashes of files' bytes, for one start of a pod. No file is read twice."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[str, str]] = {}

    def of(self, files: list[Path]) -> list[tuple[str, str]]:
        """Each file's path, and its hash."""
        unread = [path for path in files if path not in self._known]
        try:
            with ThreadPoolExecutor(_FILES_AT_ONCE) as readers:
                self._known.update(zip(unread, readers.map(_entry, unread), strict=True))
        except OSError as error:
            raise UnreadableWeightsError(
                f"Cannot read {error.filename}: {error.strerror}."
            ) from None
        return [self._known[path] for path in files]


def seed(given: str, folders: list[str], digests: Digests) -> str:
    """The operator's seed for vLLM's block hashes, with the content of these folders mixed in."""
    entries = digests.of([path for folder in folders for path in _files(Path(folder))])
    # Python takes a seed of 32 bits.
    return str(int(hashlib.sha256(json.dumps([given, entries]).encode()).hexdigest()[:8], 16))
