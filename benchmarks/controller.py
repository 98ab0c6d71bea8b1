"""The operator beside Kubernetes' ReplicaSet controller: `python -m benchmarks.controller`.

Both create the same pods on one API server, one after the other, and nothing schedules them.
The API server counts the writes. It exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import astuple, dataclass, field
from pathlib import Path
from statistics import median
from typing import NamedTuple

from ascend_runtime.router.telemetry.load import LONGEST_WAIT_SECONDS
from benchmarks.controller_runs import (
    PODS_EACH,
    RESTING_SECONDS,
    Bench,
    Cost,
    Program,
    Request,
    Rest,
)

MOST_WALL, MOST_CPU, MOST_MEGABYTES, MOST_GROWTH = 1.25, 4, 200, 1.5
MOST_TO_EARLIER, MOST_IDLE_CPU = 1.05, 2
EARLIER, KOPF = "the earlier operator", "with kopf's watches"


class Goal(NamedTuple):
    name: str
    figures: list[float]
    limit: float


@dataclass
class Results:
    """The lists hold one cost for each round."""

    count: int
    times: int
    ours: list[Cost] = field(default_factory=list)
    replica_sets: list[Cost] = field(default_factory=list)
    others: dict[str, list[Cost]] = field(default_factory=dict)
    larger: Cost | None = None
    # With fixed replicas, and then with the same services autoscaled.
    idle: tuple[Rest, Rest] | None = None
    writes_at_rest: int = 0
    # By the number of services.
    requests: dict[int, Counter[Request]] = field(default_factory=dict)


async def one_round(results: Results, others: dict[str, Program]) -> None:
    async with Bench.running(Program()) as bench:
        results.ours.append(await bench.operator(results.count))
        results.requests[results.count] = bench.requests
        results.writes_at_rest += (await bench.rest()).writes
        results.replica_sets.append(await bench.replica_sets(results.count))
    for name, program in others.items():
        async with Bench.running(program) as bench:
            results.others.setdefault(name, []).append(await bench.operator(results.count))


async def larger(results: Results) -> None:
    count = results.count * results.times
    async with Bench.running(Program()) as bench:
        results.larger = await bench.operator(count)
        results.requests[count] = bench.requests
        results.writes_at_rest += (await bench.rest()).writes


async def idle(results: Results) -> None:
    """Each rest lasts as long as a scaler waits for a request, so each scaler asks again once."""
    async with Bench.running(Program()) as bench:
        await bench.operator(results.count)
        await bench.give_routers()
        # The operator looks once more at what it has just written, which is no part of the rest.
        await bench.rest()
        fixed = await bench.rest(LONGEST_WAIT_SECONDS)
        await bench.autoscale()
        await bench.rest()
        scaled = await bench.rest(LONGEST_WAIT_SECONDS)
        await bench.check_scalers()
        results.idle = fixed, scaled


def typical(costs: list[Cost]) -> Cost:
    return Cost(*map(median, zip(*map(astuple, costs), strict=True)))


def print_costs(results: Results) -> None:
    count = results.count
    rows = {f"{count} ReplicaSets": results.replica_sets, f"{count} services": results.ours}
    rows |= {f"{count} services, {name}": costs for name, costs in results.others.items()}
    if results.larger:
        rows[f"{count * results.times:,} services"] = [results.larger]
    print(f"| Of {PODS_EACH} pods each | Writes | Time | CPU | Server CPU | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    for title, costs in rows.items():
        cost = typical(costs)
        print(
            f"| {title} | {cost.writes:,.0f} | {cost.wall:.1f} s | {cost.cpu:.1f} s "
            f"| {cost.server_cpu:.1f} s | {cost.peak_megabytes:.0f} MB |"
        )


def print_requests(by_size: dict[int, Counter[Request]]) -> None:
    sizes = " | ".join(f"Of {count:,}" for count in by_size)
    print(f"\n| Requests for each service | {sizes} |\n|---|{'--:|' * len(by_size)}")
    for request in sorted(set().union(*by_size.values())):
        shares = [requests[request] / count for count, requests in by_size.items()]
        if max(shares) >= 0.02:
            print(f"| {' '.join(request)} | {' | '.join(f'{share:.2f}' for share in shares)} |")


def ratios(ours: list[Cost], theirs: list[Cost], figure: str, *, per_write: bool) -> list[float]:
    """Ours to theirs, in each round."""

    def of(cost: Cost) -> float:
        return float(getattr(cost, figure) / (cost.writes if per_write else 1))

    return [of(one) / of(other) for one, other in zip(ours, theirs, strict=True)]


def goals(results: Results) -> Iterator[Goal]:
    ours, sets = results.ours, results.replica_sets
    yield Goal("time for each write", ratios(ours, sets, "wall", per_write=True), MOST_WALL)
    yield Goal("CPU for each write", ratios(ours, sets, "cpu", per_write=True), MOST_CPU)
    yield Goal("megabytes", [max(cost.peak_megabytes for cost in ours)], MOST_MEGABYTES)
    for figure, name in (("wall", "time"), ("cpu", "CPU")):
        if earlier := results.others.get(EARLIER):
            found = ratios(ours, earlier, figure, per_write=False)
            yield Goal(f"{name} to {EARLIER}'s", found, MOST_TO_EARLIER)
        if results.larger:
            (growth,) = ratios([results.larger], [typical(ours)], figure, per_write=False)
            yield Goal(f"growth of {name} for each pod", [growth / results.times], MOST_GROWTH)
    yield Goal(
        f"writes in {RESTING_SECONDS} s at rest, the Lease apart", [results.writes_at_rest], 0
    )
    if results.idle:
        fixed, scaled = results.idle
        yield Goal(f"writes in {LONGEST_WAIT_SECONDS} s, idle and autoscaled", [scaled.writes], 0)
        name = f"CPU then ({scaled.cpu:.2f} s), to that with fixed replicas ({fixed.cpu:.2f} s)"
        yield Goal(name, [scaled.cpu / fixed.cpu], MOST_IDLE_CPU)


def report(results: Results) -> bool:
    """Print medians over the rounds, and say whether the goals are met."""
    print_costs(results)
    print_requests(results.requests)
    print()
    for name, figures, limit in (found := list(goals(results))):
        spread = f" ({min(figures):.2f} to {max(figures):.2f})" if len(figures) > 1 else ""
        verdict = "Met" if median(figures) <= limit else "MISSED"
        print(f"{verdict}: {name} {median(figures):.3g}{spread}, at most {limit}")
    return all(median(goal.figures) <= goal.limit for goal in found)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="1..99")
    parser.add_argument("--larger", type=int, default=10, help="times the size; 0 skips that run")
    parser.add_argument("--earlier", type=Path, help="a checkout whose operator runs as well")
    parser.add_argument("--kopf", action="store_true", help="also with kopf watching every kind")
    parser.add_argument("--no-idle", action="store_true", help="skip the idle autoscaled services")
    arguments = parser.parse_args()
    results, others = Results(arguments.services, arguments.larger), {}
    if arguments.earlier:
        others[EARLIER] = Program(checkout=arguments.earlier.resolve())
    if arguments.kopf:
        others[KOPF] = Program(module="benchmarks.controller_kopf")
    for _ in range(arguments.rounds):
        asyncio.run(one_round(results, others))
    try:
        if results.times:
            asyncio.run(larger(results))
        if not arguments.no_idle:
            asyncio.run(idle(results))
    finally:
        # A late failure must not cost the figures that came before it.
        is_met = report(results)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
