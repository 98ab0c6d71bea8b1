"""A prompt as hashes of its ever longer beginnings, by which the router finds a cached prefix.

The router has no tokenizer, so it works on the bytes of the prompt's JSON.
"""

from bisect import bisect_right
from itertools import pairwise
from zlib import crc32

import msgspec
import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.protocol.json_body import to_json

_LONGEST_PREFIX = 4 * 2**20
# An image or a sound takes about as many tokens as this much text, however large its file is.
_MEDIA_BYTES = 4096


def _block_ends() -> list[int]:
    """Blocks grow with their position, so that a long prompt costs few hashes."""
    ends = [0]
    while (at := ends[-1]) < _LONGEST_PREFIX:
        ends.append(at + max(256, min(at // 8, 4096), at // 32))
    return ends


# The first n blocks hold BLOCK_ENDS[n] bytes.
BLOCK_ENDS = _block_ends()
BLOCK_SIZES = [end - start for start, end in pairwise(BLOCK_ENDS)]
_BLOCKS = [slice(*bounds) for bounds in pairwise(BLOCK_ENDS)]


class Prefix(msgspec.Struct, frozen=True):
    """A prompt's size in bytes, and a hash for each of its whole blocks with all before it."""

    size: int
    hashes: list[int]


NO_PREFIX = Prefix(0, [])


def seed_of(body: Object) -> int:
    """Engines keep the caches of different adapters and salts apart."""
    seed = crc32((body.get("model") or "").encode())
    return crc32(to_json(salt), seed) if (salt := body.get("cache_salt")) else seed


def prefix_of(text: bytes, seed: int = 0) -> Prefix:
    """Hash a prompt. Every router gets the same hashes."""
    view, blocks = memoryview(text), _BLOCKS[: bisect_right(BLOCK_ENDS, len(text)) - 1]
    return Prefix(len(text), [seed := crc32(view[block], seed) for block in blocks])


def without_media(messages: list[object]) -> bytes:
    """A chat's JSON, with a stand-in of a likely length for each part that is not text."""

    def reduced(part: object) -> object:
        if not isinstance(part, dict) or part.get("type") == "text":
            return part
        return f"{crc32(orjson.dumps(part)):<{_MEDIA_BYTES}}"

    return orjson.dumps(
        [
            message | {"content": [reduced(part) for part in message["content"]]}
            if isinstance(message, dict) and isinstance(message.get("content"), list)
            else message
            for message in messages
        ]
    )
