"""How many ranks the prompts need."""

import math
from collections.abc import Sequence
from typing import Final

from ascend_operator.autoscaling.load import Load

# Without a target, ranks compute for this share of the time.
_USUAL_USE: Final = 0.85
# A target is for 99% of requests.
MISSES: Final = 0.01
# A burst is rare, so more of its requests may be late.
MISSES_IN_A_BURST: Final = 0.25
_FULLEST: Final = 0.95


def speed(minutes: Sequence[Load]) -> float | None:
    """The uncached tokens that one rank computes in a second of work."""
    total = Load.total(minutes)
    return total.prompt_tokens / total.busy_rank_seconds if total.busy_rank_seconds >= 1 else None


def share_too_long(durations: Sequence[float], target: float) -> float:
    """The share of prompts that would miss the target on a rank of their own."""
    return sum(seconds >= target for seconds in durations) / max(len(durations), 1)


def _chance_of_waiting(ranks: int, work: float) -> float:
    """Erlang's C formula, by way of the recurrence for his B."""
    blocked = 1.0
    for count in range(1, ranks + 1):
        blocked = work * blocked / (count + work * blocked)
    return blocked / (1 - work / ranks * (1 - blocked))


def ranks_needed(
    work: float, durations: Sequence[float], target: float | None, step: int, misses: float
) -> int:
    """Ranks for `work` seconds of computing each second, in multiples of `step`.

    A wait in a queue has a nearly exponential tail, which long prompts stretch.
    """
    if target is None or not any(durations) or share_too_long(durations, target) > MISSES:
        return step * math.ceil(work / _USUAL_USE / step)
    stretch = sum(seconds**2 for seconds in durations) / sum(durations) / 2
    slacks = [target - seconds for seconds in durations if seconds < target]
    ranks = step * max(1, math.ceil(work / _FULLEST / step))
    while True:
        decay = (ranks - work) / stretch
        too_late = sum(math.exp(-decay * slack) for slack in slacks) / len(slacks)
        if _chance_of_waiting(ranks, work) * too_late <= misses:
            return ranks
        ranks += step
