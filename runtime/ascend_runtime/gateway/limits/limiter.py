"""Reserves for a request and settles it, in the shared counts if they answer, and in memory."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Coroutine
from typing import Any, TypeVar

from ascend_runtime.gateway.limits.counts import (
    Charge,
    Counts,
    Demand,
    Limits,
    Standing,
    corrections,
)
from ascend_runtime.gateway.limits.valkey import SharedCounts

_Result = TypeVar("_Result")


class Limiter:
    """The counts of all tenants."""

    def __init__(self, shared: SharedCounts | None, clock: Callable[[], float] = time.time) -> None:
        self.shared, self.clock = shared, clock
        self.replicas = 1
        # These count even while the shared ones answer, so that a replica knows its own minute
        # from the moment that those fail.
        self.local: defaultdict[str, Counts] = defaultdict(Counts)
        self._tasks: set[asyncio.Task[Any]] = set()

    def keep_only(self, tenants: Collection[str]) -> None:
        for name in self.local.keys() - tenants:
            del self.local[name]

    def start(self, work: Coroutine[Any, Any, _Result]) -> asyncio.Task[_Result]:
        """Run something that has to end even if its request's client leaves."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def close(self) -> None:
        await asyncio.gather(*self._tasks)
        if self.shared:
            await self.shared.close()


class Reservation:
    """What one request holds of its tenant's limits. Its owner always calls `settle`."""

    def __init__(self, limiter: Limiter, tenant: str, limits: Limits) -> None:
        self._limiter, self._tenant, self._limits = limiter, tenant, limits
        self._id = os.urandom(12).hex()
        self._local: list[Charge] = []
        self._shared: list[Charge] = []
        self._taking: asyncio.Task[Standing] | None = None
        self._is_settled = False

    async def take(self, tokens: int) -> Standing:
        """Reserve tokens. The first call that succeeds also counts the request itself."""
        if self._limiter.shared is None:
            return await self._take(tokens)
        self._taking = self._limiter.start(self._take(tokens))
        return await asyncio.shield(self._taking)

    def settle(self, used: int) -> asyncio.Task[None] | None:
        """End the request. Returns the telling of the shared counts, which goes on unawaited."""
        if self._is_settled:
            return None
        self._is_settled = True
        if shared := self._limiter.shared:
            return self._limiter.start(self._settle_both(shared, used))
        self._settle_locally(used)
        return None

    async def _take(self, tokens: int) -> Standing:
        limiter, limits = self._limiter, self._limits
        demand = Demand(self._id, int(limiter.clock()), tokens, is_new=not self._local)
        standing = None
        if limiter.shared:
            standing = await limiter.shared.take(self._tenant, _within(demand, limits), limits)
        if standing is None:
            limits = limits.share(limiter.replicas)
            demand = _within(demand, limits)
            standing = limiter.local[self._tenant].take(demand, limits)
        elif not standing.exceeded:
            demand = _within(demand, limits)
            limiter.local[self._tenant].take(demand, Limits())
            self._shared.append((demand.second, demand.tokens))
        if not standing.exceeded:
            self._local.append((demand.second, demand.tokens))
        return standing

    def _settle_locally(self, used: int) -> None:
        if self._local:
            changes = corrections(self._local, used, int(self._limiter.clock()))
            self._limiter.local[self._tenant].settle(self._id, changes)

    async def _settle_both(self, shared: SharedCounts, used: int) -> None:
        if self._taking:
            await self._taking
        self._settle_locally(used)
        if self._local:
            changes = corrections(self._shared, used, int(self._limiter.clock()))
            await shared.settle(self._tenant, self._id, changes)


def _within(demand: Demand, limits: Limits) -> Demand:
    """An estimate above the limit takes a whole minute, or its request could never run."""
    return demand._replace(tokens=min(demand.tokens, limits.tokens or demand.tokens))
