"""The traffic to be ready for when an instance that starts now is ready."""

import statistics
from collections.abc import Sequence
from typing import Final

from ascend_operator.autoscaling.load import Load, Rates, rates

# These count minutes of history. A few long prompts would swing a shorter mean of sizes.
_NOW, _SIZES, _TREND, _LEAST_TREND = 2, 10, 60, 20
# Headroom covers all but this share of the minutes in which traffic outran its forecast.
_UNCOVERED: Final = 0.03
FIRST_HEADROOM: Final = 1.3
_MOST_HEADROOM: Final = 2.0
# The earlier headroom counts as this many minutes of evidence.
_PRIOR_MINUTES: Final = 120


def _requests(minutes: Sequence[Load]) -> float:
    return sum(load.arrivals for load in minutes) / sum(load.seconds for load in minutes)


def sizes(minutes: Sequence[Load]) -> Load:
    """The latest stretch in which requests ended, to take their sizes from."""
    return Load.total([load for load in minutes if load.answers or load.prompts][-_SIZES:])


def now(minutes: Sequence[Load]) -> Rates:
    """What arrives at present."""
    return rates(_requests(minutes[-_NOW:]), sizes(minutes))


def usual_requests(minutes: Sequence[Load], ahead_seconds: float) -> float:
    """The highest rate of requests from now until then, if no burst comes.

    The line goes through the medians of each half of the history, so a burst hardly bends it.
    """
    recent = [load.arrivals / load.seconds for load in minutes[-_TREND:]]
    if len(recent) < _LEAST_TREND:
        return _requests(minutes[-_SIZES:])
    half = len(recent) // 2
    earlier, later = statistics.median(recent[:half]), statistics.median(recent[-half:])
    per_minute = (later - earlier) / half
    level = later + per_minute * half / 2
    # A step from silence is no trend that will go on.
    return max(0, min(level + max(0, per_minute) * ahead_seconds / 60, 2 * later))


def usual(minutes: Sequence[Load], ahead_seconds: float) -> Rates:
    """The work of those requests."""
    return rates(usual_requests(minutes, ahead_seconds), sizes(minutes))


def surprise(minutes: Sequence[Load], ahead_seconds: float) -> float | None:
    """The present rate of requests over the forecast from one start time ago, if there was one."""
    then = minutes[: -max(_NOW, round(ahead_seconds / 60))]
    expected = usual_requests(then, ahead_seconds) if len(then) >= _LEAST_TREND else 0
    # A handful of requests varies by chance alone, which the sizing allows for.
    if expected * 60 < 10:
        return None
    present = _requests(minutes[-_NOW:])
    # A burst that was already under way has had time to get its own instances.
    return present / expected if present > _requests(then[-_NOW:]) else min(present / expected, 1)


def headroom(surprises: Sequence[float], earlier: float) -> float:
    """By how much this service's traffic outruns its forecast, all but rarely."""
    if not surprises:
        return earlier
    seen = sorted(surprises)[int(len(surprises) * (1 - _UNCOVERED))]
    trust = min(1, len(surprises) / _PRIOR_MINUTES)
    return min(max(trust * seen + (1 - trust) * earlier, 1), _MOST_HEADROOM)


def to_prepare_for(minutes: Sequence[Load], ahead_seconds: float, headroom: float) -> Rates:
    """The usual traffic with room for a burst, or the present burst if that is more."""
    requests = max(usual_requests(minutes, ahead_seconds) * headroom, _requests(minutes[-_NOW:]))
    return rates(requests, sizes(minutes))
