"""Whether a step is split, and into what. Every data-parallel rank reaches the same answer."""

import os
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

from ascend_runtime import contract
from ascend_runtime.afd.messages import Stage
from ascend_runtime.afd.settings import AfdError, required

SMALLEST_SPLIT = 2


@dataclass(frozen=True)
class Thresholds:
    """The fewest tokens that every busy rank needs for a step to be split."""

    decode: int
    prefill: int

    @classmethod
    def from_environment(cls) -> Self | None:
        """Read the pod's thresholds, or return None when DBO is off."""
        if contract.DBO_DECODE_THRESHOLD not in os.environ:
            return None
        thresholds = cls(
            int(required(contract.DBO_DECODE_THRESHOLD)),
            int(required(contract.DBO_PREFILL_THRESHOLD)),
        )
        if min(thresholds.decode, thresholds.prefill) < SMALLEST_SPLIT:
            raise AfdError(f"DBO thresholds start at {SMALLEST_SPLIT} tokens, not {thresholds}.")
        return thresholds


class Vote(NamedTuple):
    """What one data-parallel rank has to run."""

    tokens: int
    # A dummy batch, run only because other ranks have work.
    idle: bool
    may_split: bool
    only_decodes: bool
    may_replay: bool = False
    requests: int = 1
    # The tokens of an eager step's first half, if it must not end at the middle.
    first_half: int = 0


_may_split, _only_decodes = attrgetter("may_split"), attrgetter("only_decodes")


def stage_count(votes: list[Vote], thresholds: Thresholds | None) -> int:
    """Return 2 if the step is to be split, else 1. Idle ranks have no say in the thresholds."""
    busy = [vote for vote in votes if not vote.idle]
    if not (thresholds and busy and all(map(_may_split, votes))):
        return 1
    threshold = thresholds.decode if all(map(_only_decodes, busy)) else thresholds.prefill
    return 2 if min([vote.tokens for vote in busy]) >= threshold else 1


def eager(votes: list[Vote], rank: int, stages: int) -> tuple[Stage, ...]:
    """Return this rank's stages of an eager step. Each rank cuts at or near its own middle.

    No busy rank pads, since a half with no real token crashes MLA's fused preprocessing.
    """
    idle = votes[rank].idle
    if stages == 1:
        by_stage = [tuple(vote.tokens for vote in votes)]
    else:
        # An idle rank runs a token in each half.
        tokens = [max(vote.tokens, SMALLEST_SPLIT) for vote in votes]
        first = tuple(vote.first_half or n // 2 for vote, n in zip(votes, tokens, strict=True))
        by_stage = [first, tuple(n - cut for n, cut in zip(tokens, first, strict=True))]
    return tuple(Stage(0 if idle else counts[rank], counts[rank], counts) for counts in by_stage)


def of_graph(size: int, stages: int, real_tokens: int, ranks: int) -> tuple[Stage, ...]:
    """Return the stages of a graph, to whose size every rank pads."""
    rows = size // stages
    real = [min(rows, max(0, real_tokens - stage * rows)) for stage in range(stages)]
    return tuple([Stage(count, rows, (rows,) * ranks) for count in real])


def reaches_last_stage(votes: list[Vote], size: int, stages: int) -> bool:
    """Tell whether every busy rank has a real token in each stage of a graph.

    vLLM cuts a half of pure padding at another request than it did in the capture.
    """
    fewest = min([vote.tokens for vote in votes if not vote.idle], default=size)
    return fewest > size - size // stages


class FirstUses:
    """Finds the steps that may compile kernels: a rank's first of each kind."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, ...]] = set()
        self._last_was_first = False

    def note(self, votes: list[Vote], stages: int, *, replayed: bool) -> bool:
        """Tell whether this step is such a one, or follows one and so may wait for it."""
        before = len(self._seen)
        self._seen |= {
            (rank, vote.idle, vote.only_decodes, stages, replayed)
            for rank, vote in enumerate(votes)
        }
        follows, self._last_was_first = self._last_was_first, len(self._seen) > before
        return follows or self._last_was_first
