"""What requests pay to find a shared prefix cached, from which follows when a copy is due."""

from collections import OrderedDict
from typing import Annotated

import msgspec

# Waits are halved in this many of the balancer's turns, so that only a popular prefix is copied.
_WAIT_HALF_LIFE = 128
_MOST_TOLLS = 4096
# A long document that is asked about a few times is not popular, however long those wait.
_POPULAR_USES = 3


class Toll(msgspec.Struct, array_like=True):
    """One prefix's toll since it was last copied. Routers send it to each other."""

    last_block: int
    uses: int = 0
    # In tokens: the work that its requests have waited behind, and what they have added to a
    # crowded cache.
    waited: Annotated[float, msgspec.Meta(ge=0)] = 0
    crowded: Annotated[int, msgspec.Meta(ge=0)] = 0

    @property
    def tokens(self) -> float:
        return self.waited + self.crowded if self.uses >= _POPULAR_USES else 0


class Tolls:
    """Those of the prefixes that were used last."""

    def __init__(self) -> None:
        # By a prefix's last block, its toll and the turn at which that was kept.
        self._kept: OrderedDict[int, tuple[Toll, int]] = OrderedDict()

    def take(self, last_block: int, turn: int) -> Toll:
        """Remove a prefix's toll, and return it as it has faded by this turn."""
        toll, kept_at = self._kept.pop(last_block, (Toll(last_block), turn))
        toll.waited *= 0.5 ** ((turn - kept_at) / _WAIT_HALF_LIFE)
        return toll

    def keep(self, toll: Toll, turn: int) -> None:
        self._kept[toll.last_block] = toll, turn
        self._kept.move_to_end(toll.last_block)
        if len(self._kept) > _MOST_TOLLS:
            self._kept.popitem(last=False)
