"""Whether this machine has the memory, asked before the kernel has to kill something."""

import contextlib
import resource
from collections.abc import Iterator
from pathlib import Path

from ascend_sandbox.errors import SandboxError


def _fields(file: Path) -> dict[str, int]:
    return {
        row[0].rstrip(":"): int(row[1]) for row in map(str.split, file.read_text().splitlines())
    }


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        limit, used = (
            ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        )
        for group in (Path(path), *Path(path).parents):
            folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
            # No such file, or "max", means no limit at this level.
            with contextlib.suppress(OSError, ValueError, KeyError):
                yield int((folder / limit).read_text()) - _fields(folder / "memory.stat")[used]


def available_gib(root: Path = Path("/")) -> float:
    bounds = [_fields(root / "proc/meminfo")["MemAvailable"] * 1024, *_left_in_cgroups(root)]
    address_space = resource.getrlimit(resource.RLIMIT_AS)[0]
    if address_space != resource.RLIM_INFINITY:
        bounds.append(address_space)
    return min(bounds) / 2**30


def require(gib: float) -> None:
    if (available := available_gib()) < gib:
        raise SandboxError(
            f"This needs {gib:g} GiB of free memory, and {available:.1f} is available. "
            "Close other programs, or raise the memory limit of this shell or container."
        )
