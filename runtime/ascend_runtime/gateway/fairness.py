"""Shares a full service between the tenants that wait for it, by weight.

Engines serve in order of arrival, so whatever is sent beyond their capacity would stand before
everyone's next request. The excess waits here instead, where it can be overtaken.
"""

import asyncio
import math
from collections import deque
from dataclasses import dataclass, field

# This part of a service is kept from tenants that hold as much already. A tenant that arrives
# during another's flood then starts at once, and does not wait for an answer to end.
_HEADROOM = 0.1
_PROBE_SECONDS = 0.5


@dataclass(eq=False, slots=True)
class Seat:
    """One request's place in a service."""

    tenant: str
    weight: int
    # How many of the engines' sequences it takes.
    size: int = 1
    is_held: bool = False
    granted: asyncio.Event | None = None


@dataclass(slots=True)
class _Tenant:
    weight: int
    # Grows with each grant, more slowly for a greater weight. It decides between equal holders.
    turn: float
    held: int = 0
    waiting: deque[Seat] = field(default_factory=deque)


class FairQueue:
    """The next seat goes to the tenant that holds the least for its weight."""

    def __init__(self, capacity: float = math.inf) -> None:
        self.waiting = self.held = 0
        self._capacity = capacity
        # What the service has shown that it takes, while that is less than its capacity.
        self._ceiling = math.inf
        self._probe: asyncio.TimerHandle | None = None
        self._turn = 0.0
        # Only those that hold a seat, or wait for one.
        self._tenants: dict[str, _Tenant] = {}

    def resize(self, capacity: float) -> None:
        self._capacity = capacity
        self._grant()

    def enter(self, seat: Seat) -> asyncio.Event | None:
        """Take a seat, or return the event to wait for. The caller always calls `leave`."""
        tenant = self._tenants.setdefault(seat.tenant, _Tenant(seat.weight, self._turn))
        tenant.weight = seat.weight
        if not tenant.waiting and self._has_room(tenant):
            self._hold(tenant, seat)
            return None
        seat.granted = asyncio.Event()
        tenant.waiting.append(seat)
        self.waiting += 1
        return seat.granted

    def leave(self, seat: Seat) -> None:
        tenant = self._tenants[seat.tenant]
        if seat.is_held:
            seat.is_held = False
            tenant.held -= seat.size
            self.held -= seat.size
        else:
            tenant.waiting.remove(seat)
            self.waiting -= 1
        if not tenant.held and not tenant.waiting:
            del self._tenants[seat.tenant]
        self._grant()

    def note_refusal(self, seat: Seat) -> None:
        """The service had no room for this seat, as when it has other clients too."""
        self._ceiling = min(self._ceiling, self.held - seat.size)
        if self._probe is None:
            self._probe = asyncio.get_running_loop().call_later(_PROBE_SECONDS, self._try_more)

    def _try_more(self) -> None:
        self._probe = None
        self._ceiling += max(1, self._ceiling // 4)
        self._grant()
        if self.waiting and self._ceiling < self._capacity:
            self._probe = asyncio.get_running_loop().call_later(_PROBE_SECONDS, self._try_more)
        else:
            self._ceiling = math.inf
            self._grant()

    def _has_room(self, tenant: _Tenant) -> bool:
        capacity = min(self._capacity, self._ceiling)
        if capacity == math.inf:
            return True
        headroom = math.ceil(capacity * _HEADROOM)
        return self.held < (capacity if tenant.held < headroom else capacity - headroom)

    def _hold(self, tenant: _Tenant, seat: Seat) -> None:
        seat.is_held = True
        tenant.held += seat.size
        self.held += seat.size
        self._turn = max(self._turn, tenant.turn)
        tenant.turn += seat.size / tenant.weight

    def _grant(self) -> None:
        while self.waiting:
            able = (t for t in self._tenants.values() if t.waiting and self._has_room(t))
            tenant = min(able, key=lambda t: (t.held / t.weight, t.turn), default=None)
            if tenant is None:
                return
            seat = tenant.waiting.popleft()
            self.waiting -= 1
            self._hold(tenant, seat)
            if seat.granted:
                seat.granted.set()
