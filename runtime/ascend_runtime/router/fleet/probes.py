"""Ask ranks about their cache and weights, and find out when an unreachable one is back."""

import asyncio
from contextlib import closing, suppress
from typing import NoReturn
from weakref import WeakSet

from prometheus_client.parser import text_string_to_metric_families

from ascend_runtime.http.client import HttpClient
from ascend_runtime.http.errors import CallError, UnreachableError
from ascend_runtime.router.fleet.ranks import Fleet, Rank

_CACHE_INFO = b"vllm:cache_config_info{"
_RECONNECT_SECONDS, _ASK_AGAIN_SECONDS = 1, 10


def note_cache_size(rank: Rank, metrics: bytes) -> None:
    """Take what an engine's metrics say of its KV cache. Without it, the balancer guesses."""
    lines = b"\n".join(line for line in metrics.splitlines() if line.startswith(_CACHE_INFO))
    with suppress(KeyError, ValueError, StopIteration):
        info = next(iter(text_string_to_metric_families(lines.decode()))).samples[0].labels
        rank.caches_prefixes = info.get("enable_prefix_caching") != "False"
        # Older releases lack the first, which is also right for a hybrid model.
        if info.get("kv_cache_size_tokens", "").isdecimal():
            rank.cache_tokens = int(info["kv_cache_size_tokens"])
        else:
            rank.cache_tokens = int(info["num_gpu_blocks"]) * int(info["block_size"])


class Prober:
    """Does both away from any request, so that no client waits for a dead node twice."""

    def __init__(self, fleet: Fleet, engines: HttpClient) -> None:
        self._fleet, self._engines = fleet, engines
        self._asked: WeakSet[Rank] = WeakSet()
        self._reconnecting: set[Rank] = set()
        self._has_work = asyncio.Event()
        fleet.listeners.append(lambda _pods: self._has_work.set())

    def note_unreachable(self, rank: Rank, error: UnreachableError) -> None:
        """Set the rank's instance aside, and its whole node unless that refused the connection."""
        node = None if isinstance(error.__cause__, ConnectionError) else rank.node
        for other in self._fleet.by_address.values():
            if other.instance == rank.instance or (node and other.node == node):
                other.is_reachable = False
        self._has_work.set()

    async def run(self) -> NoReturn:
        async with asyncio.TaskGroup() as probes:
            while True:
                await self._has_work.wait()
                self._has_work.clear()
                for rank in self._fleet.by_address.values():
                    if rank not in self._asked:
                        self._asked.add(rank)
                        probes.create_task(self._ask_for_cache_size(rank))
                    if not rank.is_reachable and rank not in self._reconnecting:
                        self._reconnecting.add(rank)
                        probes.create_task(self._reconnect(rank))

    def _is_routable(self, rank: Rank) -> bool:
        return self._fleet.by_address.get(rank.address) is rank

    async def _ask_for_cache_size(self, rank: Rank) -> None:
        while self._is_routable(rank):
            with suppress(CallError, OSError):
                async with asyncio.timeout(_ASK_AGAIN_SECONDS):
                    with closing(await self._engines.call(rank, "/metrics")) as reply:
                        if reply.status == 200:
                            self._fleet.note_fingerprint(rank, reply.headers)
                            return note_cache_size(rank, await reply.read_all())
            await asyncio.sleep(_ASK_AGAIN_SECONDS)
        self._asked.discard(rank)

    async def _reconnect(self, rank: Rank) -> None:
        while self._is_routable(rank) and not rank.is_reachable:
            try:
                (await self._engines.connect(rank)).abort()
                rank.is_reachable = True
            except (UnreachableError, OSError):
                await asyncio.sleep(_RECONNECT_SECONDS)
        self._reconnecting.discard(rank)
