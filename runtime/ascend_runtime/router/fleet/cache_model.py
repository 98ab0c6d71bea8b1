"""The router's guess at one rank's prefix cache, from the prompts that were sent there."""

from bisect import bisect_left
from collections import OrderedDict

from ascend_runtime.router.protocol.prefix import BLOCK_SIZES


class CacheModel:
    """Like vLLM, it drops what was used longest ago, and a prompt's end before its beginning."""

    def __init__(self) -> None:
        # Each block's size, by its hash.
        self._blocks: OrderedDict[int, int] = OrderedDict()
        self.held_bytes = 0
        # The bytes of recent new blocks. The more a cache takes in, the sooner it drops a prompt.
        self.intake = 0

    def __len__(self) -> int:
        return len(self._blocks)

    def missing(self, last_first: list[int]) -> int:
        """How many of a prompt's last blocks are absent. A block implies all before it."""
        return bisect_left(last_first, True, key=self._blocks.__contains__)

    def add(self, hashes: list[int]) -> None:
        blocks, before = self._blocks, self.held_bytes
        for index in reversed(range(len(hashes))):
            if (block := hashes[index]) in blocks:
                blocks.move_to_end(block)
            else:
                blocks[block] = BLOCK_SIZES[index]
                self.held_bytes += BLOCK_SIZES[index]
        self.intake += self.held_bytes - before

    def trim(self, most_bytes: float, most_blocks: int) -> None:
        while self.held_bytes > most_bytes or len(self._blocks) > most_blocks:
            self.held_bytes -= self._blocks.popitem(last=False)[1]
