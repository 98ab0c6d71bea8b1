"""The scaler's decision: reports and state in, the next state out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Final

from ascend_operator.api.spec import Autoscale, Scaling, Targets
from ascend_operator.autoscaling import decode, forecast, prefill
from ascend_operator.autoscaling.load import Load, Rates

_KEPT_MINUTES: Final = 180
_KEPT_SURPRISES: Final = 24 * 60
_KEPT_SIZES: Final = 1000
# A role shrinks only once it has needed less for this long, or for its start time if longer.
LEAST_HOLD_SECONDS: Final = 300
# Fewer prompts than this say too little about the longest hundredth of them.
_TELLING_PROMPTS: Final = 200
# A shorter history gives no rate of requests.
_LEAST_SECONDS: Final = 10


@dataclass(frozen=True)
class Role:
    """One role, as the controller finds it."""

    # None if the manifest or an outside scaler sets its count.
    bounds: Autoscale | None
    ranks_per_instance: int
    # The requests that one rank runs at once.
    slots: int
    # How long its last start took.
    start_seconds: float
    is_starting: bool = False
    lacks_devices: bool = False


@dataclass(frozen=True)
class Report:
    """What all of a service's routers saw since the last report."""

    load: Load
    # The requests that are running or waiting.
    in_flight: int = 0
    # The uncached tokens of some of the prompts.
    prompt_sizes: tuple[int, ...] = ()
    # Of one decode rank, if the engines say.
    cache_tokens: int | None = None


@dataclass(frozen=True)
class State:
    """What the scaler knows. Status keeps `replicas` and `headroom`; the rest is learned again."""

    replicas: Mapping[str, int]
    # When the service last had a request or an instance that was starting.
    active_at: float
    first_headroom: float = forecast.FIRST_HEADROOM
    # For each role, when it last needed each count, from the highest count down.
    needed_at: Mapping[str, tuple[tuple[int, float], ...]] = field(default_factory=dict)
    minutes: tuple[Load, ...] = ()
    this_minute: Load = field(default_factory=Load)
    prompt_sizes: tuple[int, ...] = ()
    surprises: tuple[float, ...] = ()
    cache_tokens: int | None = None

    @property
    def headroom(self) -> float:
        return forecast.headroom(self.surprises, self.first_headroom)

    @property
    def history(self) -> tuple[Load, ...]:
        """The minutes so far. A minute that has only begun joins the one before it."""
        *earlier, last = self.minutes or (Load(),)
        return (*earlier, Load.total([last, self.this_minute]))


@dataclass(frozen=True)
class Sizing:
    """What the traffic asks of each role, and the figures behind it."""

    # In instances. A role that nothing is known of yet is absent.
    needed: dict[str, int]
    now: Rates
    expected: Rates
    # Of one rank.
    prompt_speed: float | None
    pace: decode.Pace | None
    # The names of the targets that no number of instances can meet.
    unreachable: tuple[str, ...]


def _record(state: State, report: Report, ahead_seconds: float) -> State:
    minutes, surprises = state.minutes, state.surprises
    this_minute = Load.total([state.this_minute, report.load])
    if whole := int(this_minute.seconds // 60):
        # A long silence comes as one report.
        silent = [Load(seconds=60)] * min(whole - 1, _KEPT_MINUTES)
        last = this_minute._replace(seconds=this_minute.seconds - 60 * (whole - 1))
        minutes, this_minute = (*minutes, *silent, last)[-_KEPT_MINUTES:], Load()
        if (surprise := forecast.surprise(minutes, ahead_seconds)) is not None:
            surprises = (*surprises, surprise)[-_KEPT_SURPRISES:]
    return replace(
        state,
        minutes=minutes,
        this_minute=this_minute,
        surprises=surprises,
        prompt_sizes=(state.prompt_sizes + report.prompt_sizes)[-_KEPT_SIZES:],
        cache_tokens=report.cache_tokens or state.cache_tokens,
    )


def _size(state: State, roles: Mapping[str, Role], scaling: Scaling, ahead: float) -> Sizing:
    history, targets = state.history, scaling.targets or Targets()
    expected = forecast.to_prepare_for(history, ahead, state.headroom)
    speed, pace = prefill.speed(history), decode.pace(history, targets.token_seconds)
    needed, unreachable = {}, []
    if pace:
        role, target = roles["decode"], targets.token_seconds
        ranks = decode.ranks_needed(
            expected, pace, target, cache_tokens=state.cache_tokens, slots=role.slots
        )
        needed["decode"] = math.ceil(ranks / role.ranks_per_instance)
        if target is not None and pace.empty >= target:
            unreachable.append("tokenSeconds")
    if speed:
        name, target = "prefill" if "prefill" in roles else "decode", targets.first_token_seconds
        durations, step = [s / speed for s in state.prompt_sizes], roles[name].ranks_per_instance
        usual = forecast.usual(history, ahead)
        ranks = max(
            prefill.ranks_needed(rates.prompt_tokens / speed, durations, target, step, misses)
            for rates, misses in ((usual, prefill.MISSES), (expected, prefill.MISSES_IN_A_BURST))
        )
        needed[name] = max(needed.get(name, 0), ranks // step)
        is_telling = target is not None and len(durations) >= _TELLING_PROMPTS
        if is_telling and prefill.share_too_long(durations, target or 0) > prefill.MISSES:
            unreachable.append("firstTokenSeconds")
    return Sizing(needed, forecast.now(history), expected, speed, pace, tuple(unreachable))


def hold_seconds(role: Role) -> float:
    return max(LEAST_HOLD_SECONDS, role.start_seconds)


def _held(
    needed_at: tuple[tuple[int, float], ...], needed: int, now: float, seconds: float
) -> tuple[tuple[int, float], ...]:
    higher = [(count, at) for count, at in needed_at if count > needed and now < at + seconds]
    return (*higher, (needed, now))


def without_full_report(state: State, part: Report, now: float) -> State:
    """Part of the traffic is unknown, so nothing changes, except that a request wakes a role."""
    has_requests = part.load.arrivals or part.in_flight
    replicas = {
        name: max(count, 1) if has_requests else count for name, count in state.replicas.items()
    }
    return replace(state, replicas=replicas, active_at=now, needed_at={})


def decide(
    state: State,
    report: Report,
    roles: Mapping[str, Role],
    scaling: Scaling,
    now: float,
    *,
    may_shrink: bool = True,
) -> tuple[State, Sizing | None]:
    """Take in one report. The counts include instances that are still on their way."""
    ahead = max(role.start_seconds for role in roles.values())
    state = _record(state, report, ahead)
    has_requests = bool(report.load.arrivals or report.in_flight)
    if has_requests or any(role.is_starting for role in roles.values()):
        state = replace(state, active_at=now)
    is_idle = now >= state.active_at + scaling.idle_after
    has_rate = state.history[-1].seconds >= _LEAST_SECONDS
    sizing = _size(state, roles, scaling, ahead) if has_rate else None

    replicas: dict[str, int] = {}
    needed_at: dict[str, tuple[tuple[int, float], ...]] = {}
    for name, current in state.replicas.items():
        role = roles[name]
        assert role.bounds is not None
        if is_idle or not (current or has_requests):
            # Traffic that has ended holds nothing up, and a sleeping role waits for a request.
            wanted, needed_at[name] = 0, ()
        else:
            needed = max(sizing.needed.get(name, current) if sizing else current, 1)
            # After a restart, the present count is taken to have been needed until now.
            earlier = state.needed_at.get(name, ((current, now),))
            needed_at[name] = _held(earlier, needed, now, hold_seconds(role))
            wanted = needed_at[name][0][0]
        if role.lacks_devices:
            wanted = min(wanted, max(current, 1))
        if not may_shrink:
            wanted = max(wanted, current)
        replicas[name] = min(max(wanted, role.bounds.min), role.bounds.max)
    return replace(state, replicas=replicas, needed_at=needed_at), sizing
