"""What is counted for each tenant, and the counting in one replica's memory.

A limit holds in every span of a minute. A token bucket would let twice the limit through in the
first one, so the counts are kept by the second in which they were made.
"""

import math
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

WINDOW_SECONDS: Final = 60

LimitName = Literal["requests", "tokens", "concurrency"]
# A second of Unix time, and the tokens that are added to its count.
Charge = tuple[int, int]


class Limits(NamedTuple):
    """A tenant's requests and tokens in a minute, and its requests at once. 0 sets no limit."""

    requests: int = 0
    tokens: int = 0
    concurrency: int = 0

    def share(self, replicas: int) -> "Limits":
        """What one of several replicas may admit while it cannot know of the others."""
        return Limits(*(math.ceil(limit / replicas) for limit in self))


class Demand(NamedTuple):
    """What a request asks for. One that is running already asks only for more tokens."""

    request_id: str
    second: int
    tokens: int
    is_new: bool = True


class Standing(NamedTuple):
    """The answer to a demand, with the minute's counts after it."""

    limits: Limits
    requests: int
    tokens: int
    # The limit that refused it, and the seconds until there is room.
    exceeded: LimitName | None = None
    retry_seconds: int = 0


@dataclass(slots=True)
class _Window:
    by_second: dict[int, int] = field(default_factory=dict)
    total: int = 0

    def move_to(self, second: int) -> None:
        while self.by_second and (oldest := next(iter(self.by_second))) <= second - WINDOW_SECONDS:
            self.total -= self.by_second.pop(oldest)

    def add(self, second: int, amount: int) -> None:
        """A refund to a second that has left the window gives nothing back."""
        if amount := max(amount, -self.by_second.get(second, 0)):
            self.by_second[second] = self.by_second.get(second, 0) + amount
            self.total += amount

    def seconds_until_room(self, now: int, amount: int, limit: int) -> int:
        excess, wait = self.total + amount - limit, 0
        if limit and excess > 0:
            for second, count in self.by_second.items():
                excess, wait = excess - count, second + WINDOW_SECONDS - now
                if excess <= 0:
                    break
        return wait


@dataclass(slots=True)
class Counts:
    """One tenant's counts in this replica. `valkey.py` does the same for all replicas."""

    _requests: _Window = field(default_factory=_Window)
    _tokens: _Window = field(default_factory=_Window)
    _running: set[str] = field(default_factory=set)

    def take(self, demand: Demand, limits: Limits) -> Standing:
        """Count the demand if every limit has room for it."""
        now = demand.second
        self._requests.move_to(now)
        self._tokens.move_to(now)
        waits: dict[LimitName, int] = {
            "tokens": self._tokens.seconds_until_room(now, demand.tokens, limits.tokens)
        }
        if demand.is_new:
            waits["requests"] = self._requests.seconds_until_room(now, 1, limits.requests)
            waits["concurrency"] = 1 if 0 < limits.concurrency <= len(self._running) else 0
        longest = max(waits, key=waits.__getitem__)
        if waits[longest]:
            counted = self._requests.total, self._tokens.total
            return Standing(limits, *counted, longest, waits[longest])
        self._tokens.add(now, demand.tokens)
        if demand.is_new:
            self._requests.add(now, 1)
            self._running.add(demand.request_id)
        return Standing(limits, self._requests.total, self._tokens.total)

    def settle(self, request_id: str, corrections: list[Charge]) -> None:
        """End a request."""
        self._running.discard(request_id)
        for second, tokens in corrections:
            self._tokens.add(second, tokens)


def corrections(reserved: list[Charge], used: int, now: int) -> list[Charge]:
    """What turns a request's reservations into its real usage. The latest are refunded first."""
    unused = sum(tokens for _, tokens in reserved) - used
    if unused < 0:
        return [(now, -unused)]
    refunds = []
    for second, tokens in reversed(reserved):
        if refund := min(tokens, unused):
            refunds.append((second, -refund))
            unused -= refund
    return refunds
