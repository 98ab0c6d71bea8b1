"""A model cache on disk. Later releases must read this layout.

models/HUB/ORG/NAME/REVISION/   verified files, and their list in .ais-cache.json
partial/HUB/ORG/NAME/REVISION/  files on their way
compiled/HASH-NAMESPACE/        one engine configuration's compile caches; 0.1.0 wrote HASH alone
locks/                          one file for each revision, and one for the free space
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple, TypedDict
from urllib.parse import unquote

from ascend_operator.facts import location

INDEX: Final = ".ais-cache.json"
MAKE_ROOM: Final = "Enlarge it, or remove unused models with aisctl cache prune."
_COMPILED = "compiled"


class File(NamedTuple):
    """A file as it was when its content was last read."""

    size: int
    modified: int
    sha256: str


class Entry(TypedDict):
    """One line of a cache's listing."""

    name: str
    bytes: int
    complete: bool


def size_of(folder: Path) -> int:
    """The bytes under a folder, which another pod may be changing."""
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            try:
                status = os.lstat(os.path.join(parent, name))
            except FileNotFoundError:
                continue
            # A client may give a file its whole length before it fills it.
            total += min(status.st_size, status.st_blocks * 512)
    return total


def measured(path: Path) -> File:
    """Read a whole file."""
    with path.open("rb") as content:
        digest = hashlib.file_digest(content, "sha256").hexdigest()
    status = path.stat()
    return File(status.st_size, int(status.st_mtime), digest)


class Copy:
    """One revision of one hub repository in a cache."""

    def __init__(self, root: Path, uri: str) -> None:
        where = location.parse(uri)
        if where is None or not (where.on_hub and where.revision):
            raise ValueError(f"{uri} is not a hub URI with a revision")
        self.uri, self.location = uri, where
        self.folder = root / "models" / where.cache_folder
        self.partial = root / "partial" / where.cache_folder
        self.lock_file = root / "locks" / hashlib.sha256(uri.encode()).hexdigest()[:32]

    def index(self) -> tuple[dict[str, File], bool]:
        """The files that were verified, and whether they are all."""
        try:
            stored = json.loads((self.folder / INDEX).read_bytes())
            files = {name: File(*file) for name, file in stored["files"].items()}
            return files, stored["complete"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return {}, False

    def write_index(self, files: dict[str, File], *, complete: bool) -> None:
        """Replace the index in one step, which a loss of power cannot leave half done."""
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self.folder / f"{INDEX}.new"
        # Another user's download may have left it.
        draft.unlink(missing_ok=True)
        with draft.open("w") as content:
            json.dump({"complete": complete, "files": files}, content)
            content.flush()
            os.fsync(content.fileno())
        draft.chmod(0o644)
        draft.replace(self.folder / INDEX)

    def present(self) -> set[str]:
        """The files in its folder, whatever the index says."""
        paths = (path for path in self.folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.folder)) for path in paths} - {INDEX}

    def size(self) -> int:
        """The bytes that have arrived."""
        return size_of(self.folder) + size_of(self.partial)

    def is_untouched(self, name: str, file: File) -> bool:
        """Reading 470 GB at every start would cost as much as loading it."""
        try:
            status = (self.folder / name).stat()
        except FileNotFoundError:
            return False
        return (status.st_size, int(status.st_mtime)) == file[:2]

    def fault(self) -> str | None:
        """Why an engine must not read this copy."""
        files, complete = self.index()
        if not complete:
            return f"{self.uri} is not in the model cache"
        changed = (name for name, file in files.items() if not self.is_untouched(name, file))
        name = next(changed, None)
        return name and f"{name} of {self.uri} is missing from the model cache, or has changed"


def copies(root: Path) -> Iterator[Copy]:
    """Every copy in a cache, whole or not."""
    folders = {f.parts[-4:] for part in ("models", "partial") for f in root.glob(f"{part}/*/*/*/*")}
    for hub, owner, name, revision in sorted(folders):
        where = location.parse(uri := f"{hub}://{owner}/{name}@{unquote(revision)}")
        if where and where.on_hub:
            yield Copy(root, uri)


def entries(root: Path) -> list[Entry]:
    """Everything that the operator has put in a cache."""
    models = (Entry(name=c.uri, bytes=c.size(), complete=not c.fault()) for c in copies(root))
    compiled = (
        Entry(name=f"{_COMPILED}/{folder.name}", bytes=size_of(folder), complete=True)
        for folder in sorted(root.glob(f"{_COMPILED}/{'[0-9a-f]' * 16}*"))
    )
    return [*models, *compiled]


def remove(root: Path, name: str) -> bool:
    """Remove one of the `entries`. False if a download is writing it."""
    import filelock

    if name.startswith(f"{_COMPILED}/"):
        shutil.rmtree(root / name)
        return True
    copy = Copy(root, name)
    try:
        with filelock.FileLock(copy.lock_file, blocking=False):
            # First, so that what an interruption leaves is not taken for a whole copy.
            (copy.folder / INDEX).unlink(missing_ok=True)
            for folder in filter(Path.exists, (copy.folder, copy.partial)):
                shutil.rmtree(folder)
    except filelock.Timeout:
        return False
    return True
