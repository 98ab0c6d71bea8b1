"""The services behind a gateway, and the choice between the sides of a model."""

import asyncio
import hashlib
import math
import socket
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from ascend_runtime.gateway.config import ServiceConfig
from ascend_runtime.gateway.estimates import Ratio
from ascend_runtime.gateway.fairness import FairQueue
from ascend_runtime.http.client import Endpoint
from ascend_runtime.http.errors import UnreachableError
from ascend_runtime.router.protocol import gateway_headers

# A Service keeps its address until it is deleted, and another may then be given it.
_ADDRESS_SECONDS = 10


class Service:
    """One service, with what this replica has sent it and has learnt of it."""

    def __init__(self, name: str, config: ServiceConfig, key: bytes) -> None:
        self.name, self.config, self.key = name, config, key
        self.queue = FairQueue()
        # The requests that have come for it, and of which no call has told its routers yet.
        self.untold_arrivals = 0
        self.tokens_per_event, self.tokens_per_second = Ratio(), Ratio()
        self._endpoint: Endpoint | None = None
        self._lookup: asyncio.Task[None] | None = None
        self._looked_up_at = -math.inf

    def configure(self, config: ServiceConfig, capacity: float) -> None:
        if (config.host, config.port) != (self.config.host, self.config.port):
            self._endpoint = None
        self.config = config
        self.queue.resize(capacity)

    def tell_arrivals(self) -> bytes:
        """The header line for a call that is about to be made."""
        told = min(self.untold_arrivals, gateway_headers.MOST_ARRIVALS)
        self.untold_arrivals -= told
        return gateway_headers.line(gateway_headers.ARRIVALS, told)

    async def endpoint(self) -> Endpoint:
        """Only the first request waits for DNS. While that fails, the last address stays."""
        is_due = self._endpoint is None or time.monotonic() > self._looked_up_at + _ADDRESS_SECONDS
        if is_due and (self._lookup is None or self._lookup.done()):
            self._lookup = asyncio.create_task(self._look_up())
        if self._endpoint is None and self._lookup:
            await asyncio.shield(self._lookup)
        if self._endpoint is None:
            raise UnreachableError(f"{self.config.host} has no address")
        return self._endpoint

    async def _look_up(self) -> None:
        self._looked_up_at, loop = time.monotonic(), asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(self.config.host, None, type=socket.SOCK_STREAM)
        except socket.gaierror:
            return
        host = str(found[0][4][0])
        if self._endpoint is None or self._endpoint.host != host:
            self._endpoint = Endpoint(host, self.config.port)


@dataclass(frozen=True, slots=True)
class Side:
    """One service's part in a model."""

    service: Service
    served_name: str
    weight: int


def choose(sides: Sequence[Side], conversation: bytes, failed: Collection[Side] = ()) -> Side:
    """Choose by weighted rendezvous hashing, among sides that all have a weight.

    Every replica chooses alike, and a change of weights moves only the conversations that it must.
    A sleeping side is still chosen, since only a request wakes it. If no side is ready, one is
    chosen all the same: its router may hold the request.
    """
    if len(sides) == 1:
        return sides[0]

    def rank(side: Side) -> tuple[bool, bool, float]:
        identity = f"{side.service.name}/{side.served_name}/".encode()
        drawn = int.from_bytes(hashlib.blake2b(identity + conversation, digest_size=6).digest())
        score = side.weight / -math.log((drawn + 0.5) / 2**48)
        config = side.service.config
        return side not in failed, config.is_ready or config.is_asleep, score

    return max(sides, key=rank)
