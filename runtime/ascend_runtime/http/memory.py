"""Give the memory of large bodies back to the system, which glibc does not do by itself."""

import asyncio
import ctypes
from typing import NoReturn

_M_MMAP_THRESHOLD = -3
_OWN_MAPPING_BYTES = 128 * 1024
_TRIM_SECONDS = 2


async def keep_returning_memory() -> NoReturn:
    """Run for as long as the program does."""
    libc = ctypes.CDLL(None)
    # glibc would raise this threshold after the first large body, and then keep freed ones.
    libc.mallopt(_M_MMAP_THRESHOLD, _OWN_MAPPING_BYTES)
    while True:
        await asyncio.sleep(_TRIM_SECONDS)
        libc.malloc_trim(0)
