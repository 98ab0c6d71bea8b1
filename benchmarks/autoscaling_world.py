"""A simulated service and a day of its traffic. No policy sees the engines' speeds."""

import heapq
import json
import lzma
import math
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ascend_operator.autoscaling.decision import Report
from ascend_operator.autoscaling.load import Load

ROLES = ("prefill", "decode")
REPORT_SECONDS = 15
FIRST_TOKEN_SECONDS, TOKEN_SECONDS = 10.0, 0.05
# One instance is one rank. Prefill computes one prompt at a time.
PROMPT_SPEED, CACHE_TOKENS, SLOTS = 16_000, 1_000_000, 256
EMPTY_STEP_SECONDS, STEP_SECONDS_PER_HELD = 0.025, 4e-8
TRACE_BLOCK = 512


class Lengths(NamedTuple):
    prompt: int
    uncached: int
    output: int


class Request(NamedTuple):
    at: float
    prompt: int
    uncached: int
    output: int


def lengths_of_trace(path: Path) -> list[Lengths]:
    """From a trace of Mooncake's format. A block that came before counts as cached."""
    seen, found = set(), []
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt") as lines:
        for row in map(json.loads, lines):
            cached = TRACE_BLOCK * len(seen.intersection(row["hash_ids"]))
            seen.update(row["hash_ids"])
            prompt = row["input_length"]
            found.append(Lengths(prompt, max(1, prompt - cached), max(1, row["output_length"])))
    return found


def seeded_lengths(pick: random.Random) -> list[Lengths]:
    prompts = [min(120_000, 1 + int(pick.lognormvariate(8.8, 1.1))) for _ in range(10_000)]
    return [
        Lengths(prompt, 1 + int(prompt * pick.uniform(0.2, 1)), 1 + int(pick.expovariate(1 / 350)))
        for prompt in prompts
    ]


def day(lengths: list[Lengths], pick: random.Random, peak: float, hours: int = 24) -> list[Request]:
    """The quietest hour has a fifth of the busiest's requests. Eight bursts add 20% to 50% for
    5 to 20 minutes each, and from 13:00 to 14:00 prompts grow from half their length to all."""
    bursts = [
        (pick.uniform(0, 86400), pick.uniform(300, 1200), pick.uniform(0.2, 0.5)) for _ in range(8)
    ]
    requests = []
    for minute in range(hours * 60):
        at, end = minute * 60.0, minute * 60 + 60
        rate = peak * (0.6 - 0.4 * math.cos(2 * math.pi * (at - 3 * 3600) / 86400))
        rate *= 1 + max(
            (more for start, lasts, more in bursts if 0 <= at - start < lasts), default=0
        )
        scale = 0.5 + 0.5 * min(max(at / 3600 - 13, 0), 1)
        while (at := at + pick.expovariate(rate)) < end:
            prompt, uncached, output = pick.choice(lengths)
            requests.append(
                Request(at, math.ceil(prompt * scale), math.ceil(uncached * scale), output)
            )
    return requests


class Observation(NamedTuple):
    """What a policy may look at."""

    now: float
    report: Report
    ready: dict[str, int]
    asked: dict[str, int]
    # The mean share of time that prefill computes, and of decode's KV cache that is in use.
    use: dict[str, float]


Policy = Callable[[Observation], dict[str, int]]


@dataclass
class Outcome:
    requests: int
    # The numbers of the requests that missed a target because of each role.
    late: dict[str, set[int]] = field(default_factory=lambda: {role: set() for role in ROLES})
    # For each report, the instances that held devices.
    instances: dict[str, list[int]] = field(default_factory=lambda: {role: [] for role in ROLES})

    def hours(self, role: str) -> float:
        return sum(self.instances[role]) * REPORT_SECONDS / 3600

    @property
    def total_hours(self) -> float:
        return sum(map(self.hours, ROLES))

    @property
    def share_met(self) -> float:
        return 1 - len(self.late["prefill"] | self.late["decode"]) / self.requests


class World:
    """Prompts wait in one queue. Decode is evenly balanced, so all its answers step together."""

    def __init__(
        self, requests: list[Request], start_seconds: float, first: dict[str, int]
    ) -> None:
        self._requests, self._start_seconds = requests, start_seconds
        self._ready_at = {role: [0.0] * first[role] for role in ROLES}
        self.outcome = Outcome(len(requests))
        self._arrived = self._begun = 0
        # When each prefill rank is free, and the prompts that they compute, by their end.
        self._free_at: list[float] = []
        self._computing: list[tuple[float, int]] = []
        self._awaiting_decode: deque[tuple[float, int]] = deque()
        # The answers under way, by the step at which they end.
        self._answers: list[tuple[float, int, float, float]] = []
        self._steps = self._held = 0.0

    def run(self, policy: Policy) -> Outcome:
        for start in range(0, int(self._requests[-1].at) + 120, REPORT_SECONDS):
            ready = {role: sum(at <= start for at in self._ready_at[role]) for role in ROLES}
            report, use = self._serve(start, ready)
            now, asked = start + REPORT_SECONDS, {r: len(self._ready_at[r]) for r in ROLES}
            for role, count in policy(Observation(now, report, ready, asked, use)).items():
                self.outcome.instances[role].append(asked[role])
                del self._ready_at[role][count:]
                self._ready_at[role] += [now + self._start_seconds] * (count - asked[role])
        self.outcome.late["prefill"].update(range(self._begun, len(self._requests)))
        self.outcome.late["decode"].update(number for _, number in self._awaiting_decode)
        return self.outcome

    def _serve(self, start: int, ready: dict[str, int]) -> tuple[Report, dict[str, float]]:
        end, earlier = start + REPORT_SECONDS, self._arrived
        while self._arrived < len(self._requests) and self._requests[self._arrived].at < end:
            self._arrived += 1
        sizes = self._prefill(start, end, ready["prefill"])
        answers, held = [], 0.0
        for second in range(start, end):
            answers += self._decode(second, ready["decode"])
            held += self._held / REPORT_SECONDS
        load = Load(
            seconds=REPORT_SECONDS,
            arrivals=self._arrived - earlier,
            prompts=len(sizes),
            prompt_tokens=sum(sizes),
            busy_rank_seconds=sum(sizes) / PROMPT_SPEED,
            answers=len(answers),
            tokens=sum(tokens for tokens, _, _ in answers),
            token_seconds=sum(seconds for _, seconds, _ in answers),
            held_token_steps=sum(tokens * size for tokens, _, size in answers),
            held_token_seconds=sum(seconds * size for _, seconds, size in answers),
            decode_rank_seconds=ready["decode"] * REPORT_SECONDS,
        )
        use = {
            "prefill": load.busy_rank_seconds / REPORT_SECONDS / max(ready["prefill"], 1),
            "decode": held / CACHE_TOKENS / max(ready["decode"], 1),
        }
        in_flight = self._arrived - self._begun + len(self._answers)
        return Report(load, in_flight, tuple(sizes[:64]), CACHE_TOKENS), use

    def _prefill(self, start: int, end: int, ranks: int) -> list[int]:
        free_at = sorted(self._free_at + [start] * (ranks - len(self._free_at)))[:ranks]
        self._free_at, sizes = free_at, []
        while self._begun < self._arrived and free_at and free_at[0] < end:
            request = self._requests[self._begun]
            done = max(free_at[0], request.at) + request.uncached / PROMPT_SPEED
            heapq.heapreplace(free_at, done)
            heapq.heappush(self._computing, (done, self._begun))
            if done - request.at > FIRST_TOKEN_SECONDS:
                self.outcome.late["prefill"].add(self._begun)
            sizes.append(request.uncached)
            self._begun += 1
        return sizes

    def _decode(self, now: int, ranks: int) -> list[tuple[int, float, float]]:
        """One second. Returns each finished answer's tokens, duration and mean size."""
        while self._computing and self._computing[0][0] <= now:
            self._awaiting_decode.append(heapq.heappop(self._computing))
        while self._awaiting_decode and self._held < ranks * CACHE_TOKENS:
            computed_at, number = self._awaiting_decode.popleft()
            request = self._requests[number]
            if now > computed_at + 1 and now > request.at + FIRST_TOKEN_SECONDS:
                self.outcome.late["decode"].add(number)
            size = request.prompt + request.output / 2
            heapq.heappush(self._answers, (self._steps + request.output, number, now, size))
            self._held += size
        step = EMPTY_STEP_SECONDS + STEP_SECONDS_PER_HELD * self._held / max(ranks, 1)
        self._steps += 1 / step
        finished = []
        while self._answers and self._answers[0][0] <= self._steps:
            last_step, number, began, size = heapq.heappop(self._answers)
            tokens = self._requests[number].output
            seconds = now + 1 - (self._steps - last_step) * step - began
            if seconds > tokens * TOKEN_SECONDS:
                self.outcome.late["decode"].add(number)
            self._held -= size
            finished.append((tokens, seconds, size))
        return finished
