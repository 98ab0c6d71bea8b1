"""Shares a cache's free space between the downloads that run at once."""

import shutil
from collections.abc import Mapping
from pathlib import Path

import filelock
from pydantic import ByteSize

from ascend_operator.inspector.sources import InspectionError
from ascend_operator.model_cache import store

_RESERVED = ".ais-reserved"


def reserved(copy: store.Copy) -> int:
    """The size that the copy will have, if a download has said."""
    try:
        return int((copy.partial / _RESERVED).read_text())
    except (FileNotFoundError, ValueError):
        return 0


def _is_being_written(copy: store.Copy) -> bool:
    try:
        with filelock.FileLock(copy.lock_file, blocking=False):
            return False
    except filelock.Timeout:
        return True


def _in_words(size: int) -> str:
    return ByteSize(max(size, 0)).human_readable(decimal=True, separator=" ")


def reserve(root: Path, sizes: Mapping[store.Copy, int]) -> None:
    """Claim room for these copies to reach these sizes. A claim ends with the copy's lock."""
    own = {copy.uri for copy in sizes}
    with filelock.FileLock(root / "locks" / "space"):
        others = (c for c in store.copies(root) if c.uri not in own and reserved(c))
        promised = sum(max(0, reserved(c) - c.size()) for c in others if _is_being_written(c))
        needed = sum(size - copy.size() for copy, size in sizes.items())
        if needed > (free := shutil.disk_usage(root).free - promised):
            aside = f" beside {_in_words(promised)} for other downloads" if promised else ""
            raise InspectionError(
                f"The download needs {_in_words(needed)}, and the cache has {_in_words(free)} "
                f"free{aside}. {store.MAKE_ROOM}"
            )
        for copy, size in sizes.items():
            copy.partial.mkdir(parents=True, exist_ok=True)
            (copy.partial / _RESERVED).write_text(str(size))


def release(copy: store.Copy) -> None:
    """Forget the claim of a download that was killed."""
    (copy.partial / _RESERVED).unlink(missing_ok=True)
