"""Latency targets, and how many users a service holds within them."""

import argparse
from dataclasses import dataclass
from typing import Final, Self

from ascend_operator.api.base import Object
from ascend_operator.cli.commands.bench.results import Point, Run
from ascend_operator.cli.errors import CommandError

# A search doubles the concurrency up to the first miss, and then tries steps below that.
DOUBLINGS: Final = [2**power for power in range(12)]
_STEPS = 4
# The figure that each option bounds.
_FIGURES = {
    "first_token_seconds": "ttft_p99_ms",
    "token_seconds": "tpot_p99_ms",
    "request_seconds": "latency_p99_ms",
}


@dataclass(frozen=True)
class Fit:
    """The most users that met the targets, with all fewer, and the fewest that did not."""

    users: int
    missed_at: int | None

    def dump(self) -> Object:
        return {"users": self.users, "missedAt": self.missed_at}

    def __str__(self) -> str:
        if not self.users:
            return f"The target is missed already at concurrency {self.missed_at}."
        count = "1 user fits" if self.users == 1 else f"{self.users} users fit"
        if self.missed_at is None:
            return f"At least {count} within the target: no concurrency that was tried missed it."
        return f"{count} within the target. It is missed at {self.missed_at}."

    def between(self) -> list[int]:
        """The concurrencies that would narrow the answer."""
        gap = (self.missed_at or self.users) - self.users
        return sorted({self.users + gap * step // _STEPS for step in range(_STEPS)} - {self.users})


@dataclass(frozen=True)
class Targets:
    """The most milliseconds that each 99th percentile may take."""

    limits: dict[str, float]

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> Self | None:
        given = {figure: getattr(arguments, option) for option, figure in _FIGURES.items()}
        limits = {figure: 1000 * seconds for figure, seconds in given.items() if seconds}
        return cls(limits) if limits else None

    def check(self, run: Run) -> None:
        """Refuse a target for a figure that the run does not have."""
        if run.trace:
            raise CommandError("A trace has no number of users to find. Remove the target.")
        if run.embeds and self.limits.keys() - {"latency_p99_ms"}:
            raise CommandError("An embedding has no tokens to wait for. Give --request-seconds.")
        if any(getattr(point, figure) is None for point in run.points for figure in self.limits):
            raise CommandError("This run did not measure whole requests. Give another target.")

    def are_met(self, point: Point) -> bool:
        """A failed request is a miss."""
        within = (getattr(point, figure) <= limit for figure, limit in self.limits.items())
        return not point.failed and all(within)

    def fit(self, run: Run) -> Fit:
        missed = min((p.concurrency for p in run.points if not self.are_met(p)), default=None)
        below = (p.concurrency for p in run.points if missed is None or p.concurrency < missed)
        return Fit(max(below, default=0), missed)
