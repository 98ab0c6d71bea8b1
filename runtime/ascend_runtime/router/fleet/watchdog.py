"""Give up on engines that are connected but silent.

A call that has no answer yet may be a long generation, or waiting its turn. It counts as silent
only while its rank's metrics stand still too.
"""

import asyncio
from contextlib import closing
from typing import NoReturn

from ascend_runtime.http.client import Endpoint, HttpClient
from ascend_runtime.http.errors import CallError, SilenceError
from ascend_runtime.router.settings import limit_field

_PERIODS = 4
# One of these changes with every step that an engine finishes.
_PROGRESS = (
    b"vllm:generation_tokens_total",
    b"vllm:prompt_tokens_total",
    b"vllm:kv_cache_usage_perc",
)


class Watchdog:
    """Looks at all calls a few times within the limit, so that no token has to set a timer."""

    def __init__(self, engines: HttpClient, seconds: float) -> None:
        self._engines, self._seconds = engines, seconds
        self._progress: dict[Endpoint, list[bytes] | None] = {}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.gather(asyncio.sleep(self._seconds / _PERIODS), self._look())

    async def _look(self) -> None:
        calls = {c: rank for c, rank in self._engines.connections.items() if c.in_call}
        unanswered = {rank for c, rank in calls.items() if c.silent_periods and not c.has_body}
        readings = await asyncio.gather(*map(self._read_progress, unanswered))
        before, self._progress = self._progress, dict(zip(unanswered, readings, strict=True))
        for call, rank in calls.items():
            old, new = before.get(rank), self._progress.get(rank)
            if call.holds or (not call.has_body and old and new and old != new):
                call.silent_periods = 1
            elif call.silent_periods < _PERIODS:
                call.silent_periods += 1
            elif call.in_call:
                limit = limit_field("engine_silence_seconds")
                call.fail(SilenceError(f"it was silent for {self._seconds:g} s ({limit})"))

    async def _read_progress(self, rank: Endpoint) -> list[bytes] | None:
        try:
            async with asyncio.timeout(self._seconds / _PERIODS):
                with closing(await self._engines.call(rank, "/metrics")) as reply:
                    lines = (await reply.read_all()).splitlines()
        except (CallError, OSError):
            return None
        return [line for line in lines if line.startswith(_PROGRESS)]
