"""Reads the load from all of a service's routers, and joins it into one report."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection

import aiohttp
import msgspec

from ascend_operator.autoscaling.decision import Report
from ascend_operator.autoscaling.load import Load
from ascend_runtime.router.telemetry.load import LOAD_PATH, LoadReport

_TIMEOUT_SECONDS = 10
# A request that came this shortly before a router's first report still counts as one.
_RECENT_SECONDS = 60
_DECODER = msgspec.json.Decoder(LoadReport)


class LoadReader:
    """Keeps each router's last report, since its sums run from its start."""

    def __init__(self, http: aiohttp.ClientSession) -> None:
        # By instance, the tokens that it holds or owes.
        self.work: Counter[str] = Counter()
        self._http = http
        self._last: dict[str, LoadReport] = {}
        self._read_at = time.monotonic()
        # By rank, the end of the busy time that has been counted.
        self._counted: dict[str, float] = {}

    async def _ask(self, router: str, wait: float = 0) -> LoadReport | None:
        last = self._last.get(router)
        query = {"since": last.now if last else time.time()}
        if last and wait:
            query |= {"requests": last.requests, "wait": wait}
        timeout = aiohttp.ClientTimeout(total=wait + _TIMEOUT_SECONDS)
        try:
            url = f"http://{router}{LOAD_PATH}"
            async with self._http.get(url, params=query, timeout=timeout) as reply:
                return _DECODER.decode(await reply.read())
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError):
            return None

    async def stays_quiet(self, router: str, seconds: float) -> bool:
        """Whether the router has answered that no request came. It answers as soon as one does."""
        last, found = self._last.get(router), await self._ask(router, seconds)
        return bool(last and found and found.requests == last.requests)

    async def read(self, routers: Collection[str]) -> tuple[Report, list[str]]:
        """What has happened since the last call, and the routers that gave no report."""
        answers = dict(zip(routers, await asyncio.gather(*map(self._ask, routers)), strict=True))
        reports = {router: found for router, found in answers.items() if found}
        seconds, self._read_at = time.monotonic() - self._read_at, time.monotonic()
        loads, sizes, in_flight = [], [], 0
        for router, found in reports.items():
            last, in_flight = self._last.get(router), in_flight + found.in_flight
            if last is None or last.requests > found.requests:
                in_flight += int(found.now < found.last_arrival + _RECENT_SECONDS)
                continue
            now, before = (msgspec.structs.asdict(each.totals) for each in (found, last))
            load = Load(**{name: max(0, now[name] - before[name]) for name in now})
            loads.append(load)
            if found.requests > last.requests and not load.arrivals:
                # Requests that brought no work still wake the service, and keep it awake.
                in_flight += 1
            sizes += found.prompt_sizes[max(0, len(found.prompt_sizes) - load.prompts) :]
        self._last = {router: self._last[router] for router in routers if router in self._last}
        self._last |= reports
        self.work = sum((Counter(found.work) for found in reports.values()), Counter())
        ranks = max((found.decode_ranks for found in reports.values()), default=0)
        shared = Load(
            seconds=seconds if loads else 0,
            busy_rank_seconds=self._busy_seconds(reports.values()),
            decode_rank_seconds=ranks * seconds if loads else 0,
        )
        cache = min((r.cache_tokens for r in reports.values() if r.cache_tokens), default=None)
        report = Report(Load.total([shared, *loads]), in_flight, tuple(sizes), cache)
        return report, sorted(answers.keys() - reports.keys())

    def _busy_seconds(self, reports: Collection[LoadReport]) -> float:
        """Prompts of several routers, and of several reports, overlap on a rank."""
        total = 0.0
        for rank, start, end in sorted(period for found in reports for period in found.busy):
            counted = self._counted.get(rank, 0)
            total += max(0, end - max(start, counted))
            self._counted[rank] = max(counted, end)
        recent = max(self._counted.values(), default=0) - 3600
        self._counted = {rank: end for rank, end in self._counted.items() if end > recent}
        return total
