"""The operator beside Kubernetes' ReplicaSet controller: `python -m benchmarks.controller`.

Both create the same pods on one API server, one after the other, and nothing schedules them.
The API server counts the writes. It exits with 1 if a goal is missed.
"""

import argparse
import asyncio
import json
import sys
import tempfile
from dataclasses import astuple, dataclass
from pathlib import Path
from statistics import median

from ascend_operator.inspector.summary import inspect
from benchmarks.controller_runs import MODEL, PODS_EACH, RESTING_SECONDS, Bench, Cost
from tests.support import shapes

MOST_WALL, MOST_CPU, MOST_MEGABYTES, MOST_GROWTH = 1.25, 4, 200, 1.5


@dataclass(frozen=True)
class Round:
    ours: Cost
    writes_at_rest: int
    theirs: Cost

    def for_each_write(self, figure: str) -> float:
        ours, theirs = (getattr(cost, figure) / cost.writes for cost in (self.ours, self.theirs))
        return float(ours / theirs)


async def compare(count: int, facts: str) -> Round:
    async with Bench.running() as bench:
        ours = await bench.operator(count, facts)
        return Round(ours, await bench.writes_at_rest(), await bench.replica_sets(count))


async def alone(count: int, facts: str) -> tuple[Cost, int]:
    async with Bench.running() as bench:
        return await bench.operator(count, facts), await bench.writes_at_rest()


def typical(costs: list[Cost]) -> Cost:
    return Cost(*map(median, zip(*map(astuple, costs), strict=True)))


def row(title: str, cost: Cost) -> None:
    print(
        f"| {title} | {cost.writes:,.0f} | {cost.wall:.1f} s | {cost.cpu:.1f} s "
        f"| {cost.server_cpu:.1f} s | {cost.peak_megabytes:.0f} MB |"
    )


def report(count: int, rounds: list[Round], times: int, larger: tuple[Cost, int] | None) -> bool:
    """Print medians over the rounds, and say whether the goals are met."""
    ours = typical([each.ours for each in rounds])
    print(f"| Of {PODS_EACH} pods each | Writes | Time | CPU | Server CPU | Peak memory |")
    print("|---|--:|--:|--:|--:|--:|")
    row(f"{count} ReplicaSets", typical([each.theirs for each in rounds]))
    row(f"{count} services", ours)
    # Each goal's name, its figures and their limit.
    goals: list[tuple[str, list[float], float]] = [
        ("time for each write", [each.for_each_write("wall") for each in rounds], MOST_WALL),
        ("CPU for each write", [each.for_each_write("cpu") for each in rounds], MOST_CPU),
        ("megabytes", [max(each.ours.peak_megabytes for each in rounds)], MOST_MEGABYTES),
    ]
    at_rest = sum(each.writes_at_rest for each in rounds)
    if larger:
        cost, writes_at_rest = larger
        at_rest += writes_at_rest
        row(f"{count * times:,} services", cost)
        goals += [
            ("growth of time for each pod", [cost.wall / times / ours.wall], MOST_GROWTH),
            ("growth of CPU for each pod", [cost.cpu / times / ours.cpu], MOST_GROWTH),
        ]
    goals.append((f"writes in {RESTING_SECONDS} s at rest, the Lease apart", [at_rest], 0))
    print()
    for goal, figures, limit in goals:
        spread = f" ({min(figures):.2f} to {max(figures):.2f})" * (len(figures) > 1)
        verdict = "Met" if median(figures) <= limit else "MISSED"
        print(f"{verdict}: {goal} {median(figures):.3g}{spread}, at most {limit}")
    return all(median(figures) <= limit for _, figures, limit in goals)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, 100), metavar="1..99")
    parser.add_argument("--larger", type=int, default=10, help="times the size; 0 skips that run")
    arguments = parser.parse_args()
    count, times = arguments.services, arguments.larger
    with tempfile.TemporaryDirectory() as folder:
        facts = json.dumps(inspect(str(shapes.write(MODEL, Path(folder)))).dump())
    rounds = [asyncio.run(compare(count, facts)) for _ in range(arguments.rounds)]
    larger = asyncio.run(alone(count * times, facts)) if times else None
    return 0 if report(count, rounds, times, larger) else 1


if __name__ == "__main__":
    sys.exit(main())
