"""How many ranks the answers need, by their KV cache and their time for each token."""

import math
from collections.abc import Sequence
from typing import Final, NamedTuple

from ascend_operator.autoscaling.load import Load, Rates

_FULLEST: Final = 0.9
# Until the load has varied by about this share, half of a step's time is put down to the load.
_TELLING_SPREAD: Final = 0.05
# Fewer minutes than this give no slope that could justify more instances within the target.
_TELLING_MINUTES: Final = 3
# The requests under way vary by the root of their number, and ranks allow for this many times it.
_DEVIATIONS: Final = 1.0


class Pace(NamedTuple):
    """A step of a rank takes `empty` seconds, and `per_held` more for each token in its cache."""

    empty: float
    per_held: float

    def at(self, held: float) -> float:
        return self.empty + self.per_held * held


def pace(minutes: Sequence[Load], target: float | None) -> Pace | None:
    """The line that fits the minutes in which tokens were generated."""
    points = [
        (load.held_token_seconds / load.decode_rank_seconds, load.token_seconds / load.tokens)
        for load in minutes
        if load.tokens and load.held_token_seconds and load.decode_rank_seconds
    ]
    if not points:
        return None
    held, step = (sum(values) / len(points) for values in zip(*points, strict=True))
    if len(points) < _TELLING_MINUTES and target is not None and step < target:
        return Pace(step, 0)
    spread = sum((x - held) ** 2 for x, _ in points) / len(points)
    together = sum((x - held) * (y - step) for x, y in points) / len(points)
    doubt = (_TELLING_SPREAD * held) ** 2
    slope = (together + doubt * step / held / 2) / (spread + doubt)
    slope = min(max(slope, 0), 0.9 * step / held)
    return Pace(step - slope * held, slope)


def ranks_needed(
    rates: Rates, pace: Pace, target: float | None, *, cache_tokens: int | None, slots: int
) -> float:
    """By Little's law, an answer holds its tokens for its steps times the time of a step."""
    if not rates.tokens:
        return 0
    per_request = rates.held_token_steps / rates.tokens
    most_held = _FULLEST * min(cache_tokens or math.inf, slots * per_request)
    if target is not None and pace.empty < target and pace.per_held:
        most_held = min(most_held, (target - pace.empty) / pace.per_held)
    under_way = rates.tokens * pace.at(most_held)
    # One request is served by one rank, however its tokens compare with the limit.
    return (under_way + _DEVIATIONS * math.sqrt(under_way)) / max(most_held / per_request, 1)
