"""The scaler and its rivals through a simulated day: `python -m benchmarks.autoscaling`.

It exits with 1 if a goal is missed. The HPA's settings are searched on the very day that they are
judged on, and hindsight knows that day; the scaler has one set of constants for every day.
"""

import argparse
import itertools
import math
import random
import sys
from collections import Counter, deque
from pathlib import Path

import pygal

from ascend_operator.api.spec import Autoscale, Scaling, Targets
from ascend_operator.autoscaling import decision
from benchmarks import autoscaling_world as world
from benchmarks.autoscaling_world import ROLES, Observation, Outcome, Policy, Request, World

GOAL_SHARE, GOAL_OF_HINDSIGHT = 0.99, 1.3
MOST, FIRST = 64, dict.fromkeys(ROLES, 3)
# Hindsight chooses a count for each stretch of this many seconds.
STRETCH = 300
Runs = list[Outcome]


def ours(start_seconds: float) -> Policy:
    targets = Targets(
        first_token_seconds=world.FIRST_TOKEN_SECONDS, token_seconds=world.TOKEN_SECONDS
    )
    scaling, state = Scaling(targets=targets), decision.State(FIRST, active_at=0)
    roles = dict.fromkeys(
        ROLES, decision.Role(Autoscale(min=1, max=MOST), 1, world.SLOTS, start_seconds)
    )

    def policy(seen: Observation) -> dict[str, int]:
        nonlocal state
        state, _ = decision.decide(state, seen.report, roles, scaling, seen.now)
        return dict(state.replicas)

    return policy


def hpa(threshold: float, window_seconds: int) -> Policy:
    """Kubernetes' algorithm, on each role's use over a minute, with its tolerance of 10%."""
    uses = {role: deque(maxlen=60 // world.REPORT_SECONDS) for role in ROLES}
    advice = {role: deque(maxlen=window_seconds // world.REPORT_SECONDS) for role in ROLES}

    def count(role: str, seen: Observation) -> int:
        uses[role].append(seen.use[role] * seen.ready[role])
        needed, asked = sum(uses[role]) / len(uses[role]) / threshold, seen.asked[role]
        advice[role].append(asked if abs(needed / asked - 1) <= 0.1 else math.ceil(needed))
        return max(1, min(max(advice[role]), max(2 * asked, asked + 4), MOST))

    return lambda seen: {role: count(role, seen) for role in ROLES}


def cheapest_pair(runs: Runs, share: float) -> Outcome | None:
    """The best prefill of one run with the best decode of another, since they hardly interact."""
    pairs = (
        Outcome(
            one.requests,
            {"prefill": one.late["prefill"], "decode": other.late["decode"]},
            {"prefill": one.instances["prefill"], "decode": other.instances["decode"]},
        )
        for one, other in itertools.product(runs, runs)
    )
    by_cost = sorted(pairs, key=lambda pair: pair.total_hours)
    return next((pair for pair in by_cost if pair.share_met >= share), None)


def stretch_misses(requests: list[Request], role: str, count: int) -> Counter[int]:
    """The misses of each stretch at one count, each starting with empty queues a minute before."""
    misses: Counter[int] = Counter()
    counts = dict.fromkeys(ROLES, MOST) | {role: count}
    stretches = {k: list(g) for k, g in itertools.groupby(requests, lambda r: int(r.at // STRETCH))}
    for number, own in stretches.items():
        begin = number * STRETCH - 60
        warm_up = [r for r in stretches.get(number - 1, ()) if r.at >= begin]
        moved = [r._replace(at=r.at - begin) for r in warm_up + own]
        late = World(moved, 0, counts).run(lambda _: counts).late[role]
        misses[number] = sum(index >= len(warm_up) for index in late)
    return misses


def best_counts(misses: list[Counter[int]], price: float, start_seconds: float) -> list[int]:
    """Viterbi's path of least instance-seconds, with each start's, plus a price for each miss."""
    counts = range(1, len(misses) + 1)
    paths = {count: (0.0, []) for count in counts}
    for stretch in range(max(misses[0]) + 1):
        following = {}
        for count in counts:
            cost, path = min(
                (cost + max(0, count - before) * start_seconds, path)
                for before, (cost, path) in paths.items()
            )
            own = count * STRETCH + price * misses[count - 1][stretch]
            following[count] = cost + own, [*path, count]
        paths = following
    return min(paths.values())[1]


def hindsight(
    requests: list[Request], misses: dict[str, list[Counter[int]]], start: float
) -> Outcome:
    """The cheapest schedule that meets the goal when it is run, of those for a range of prices."""

    def run(price: float) -> Outcome:
        plan = {role: best_counts(misses[role], price, start) for role in ROLES}

        def policy(seen: Observation) -> dict[str, int]:
            first, last = (int(at // STRETCH) for at in (seen.now, seen.now + start))
            return {role: max(plan[role][first : last + 1], default=1) for role in ROLES}

        return World(requests, start, {role: max(plan[role][:9]) for role in ROLES}).run(policy)

    low, high = 0.5, 512.0
    best = run(high)
    for _ in range(6):
        price = math.sqrt(low * high)
        if (tried := run(price)).share_met >= GOAL_SHARE:
            best, high = tried, price
        else:
            low = price
    return best


def plot(outcomes: dict[str, Outcome], start_minutes: int, path: Path) -> None:
    title = f"Simulated instances of both roles, with {start_minutes}-minute starts"
    chart = pygal.XY(
        title=title, x_title="Hour", show_dots=False, height=380, js=[], legend_at_bottom=True,
        style=pygal.style.CleanStyle(background="white"), include_x_axis=True,
    )  # fmt: skip
    every = STRETCH // world.REPORT_SECONDS
    for name, outcome in outcomes.items():
        totals = list(map(sum, zip(*outcome.instances.values(), strict=True)))[::every]
        chart.add(name, [(round(n * STRETCH / 3600, 2), total) for n, total in enumerate(totals)])
    chart.render_to_file(str(path))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="of Mooncake's format; default: seeded lengths")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--peak", type=float, default=12, help="requests a second")
    parser.add_argument("--plot", type=Path, help="an SVG file for the day with 10-minute starts")
    arguments = parser.parse_args()
    pick = random.Random(arguments.seed)
    lengths = (
        world.lengths_of_trace(arguments.trace) if arguments.trace else world.seeded_lengths(pick)
    )
    requests = world.day(lengths, pick, arguments.peak)
    misses: dict[str, list[Counter[int]]] = {role: [] for role in ROLES}
    for role, found in misses.items():
        while not found or found[-1].total() > len(requests) / 5000:
            found.append(stretch_misses(requests, role, len(found) + 1))
    peak = {role: len(found) for role, found in misses.items()}
    smaller = [{role: max(1, peak[role] - less) for role in ROLES} for less in range(4)]
    fixed = [World(requests, 0, counts).run(lambda _, counts=counts: counts) for counts in smaller]

    print("| Start | Sizing | Requests that meet both targets | Instance-hours | Of hindsight |")
    is_met = True
    for minutes in (2, 10, 40):
        start = minutes * 60
        best, own = (
            hindsight(requests, misses, start),
            World(requests, start, FIRST).run(ours(start)),
        )
        settings = itertools.product(
            (0.25, 0.3, 0.35, 0.4, 0.45, 0.6, 0.7, 0.8, 0.9), (300, 1200, 3600)
        )
        tried = [World(requests, start, FIRST).run(hpa(*setting)) for setting in settings]
        outcomes = {
            "Ours": own,
            "Hindsight": best,
            "Tuned HPA": cheapest_pair(tried, GOAL_SHARE),
            "Tuned HPA, at our share": cheapest_pair(tried, own.share_met),
            "Fixed": cheapest_pair(fixed, GOAL_SHARE),
        }
        for name, found in outcomes.items():
            figures = found and (
                f"{found.share_met:.2%} | {found.total_hours:.1f} | "
                f"{found.total_hours / best.total_hours:.2f}"
            )
            print(f"| {minutes} min | {name} | {figures or 'never | | '} |", flush=True)
        if minutes == 10:
            rival = outcomes.pop("Tuned HPA, at our share")
            is_cheap = own.total_hours <= GOAL_OF_HINDSIGHT * best.total_hours
            beats_hpa = rival is None or own.total_hours < rival.total_hours
            is_met = own.share_met >= GOAL_SHARE and is_cheap and beats_hpa
            if arguments.plot:
                plot({name: found for name, found in outcomes.items() if found}, 10, arguments.plot)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
