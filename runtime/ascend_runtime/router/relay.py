"""Write an answer to its client, and time it."""

import asyncio
import time

from aiohttp import web

from ascend_runtime.router.metrics import Metrics

_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}
# An idle transport takes this much without pausing its writer.
_NEVER_BLOCKS_BYTES = 32768


class ClientGoneError(Exception):
    def __init__(self, status: int) -> None:
        self.status = status


class Relay:
    def __init__(self, request: web.BaseRequest, metrics: Metrics, timeout: float) -> None:
        self.headers: dict[str, str] = {}
        self.response = web.StreamResponse()
        self._request = request
        self._metrics = metrics
        self._timeout = timeout
        self._accepted = time.monotonic()
        self._first_token = 0.0
        self._queued = True
        self.started = False
        metrics.queue_depth.inc()

    def leave_queue(self) -> None:
        if self._queued:
            self._queued = False
            self._metrics.queue_depth.dec()

    async def send_whole(self, body: bytes) -> None:
        self.leave_queue()
        self.response.content_length = len(body)
        self.headers["Content-Type"] = "application/json"
        await self._write(body, last=True)

    async def send_events(self, events: bytes, last: bool = False) -> None:
        if self.started:
            return await self._write(events, last)
        self._first_token = time.monotonic()
        self.headers.update(_STREAM_HEADERS)
        self.leave_queue()
        self._metrics.time_to_first_token.observe(self._first_token - self._accepted)
        return await self._write(events, last)

    def record_pace(self, tokens: int) -> None:
        if tokens > 1:
            seconds = time.monotonic() - self._first_token
            self._metrics.time_per_token.observe(seconds / (tokens - 1))

    async def _write(self, data: bytes, last: bool) -> None:
        transport = self._request.transport
        if transport is None:
            raise ClientGoneError(499)
        write = self.response.write_eof if last else self.response.write
        try:
            if not self.started:
                self.started = True
                self.response.headers.update(self.headers)
                await self.response.prepare(self._request)
            if len(data) < _NEVER_BLOCKS_BYTES and not transport.get_write_buffer_size():
                await write(data)
            else:
                # Meanwhile nothing is read from the engine, so a slow client costs no memory here.
                async with asyncio.timeout(self._timeout):
                    await write(data)
        except TimeoutError:
            transport.abort()
            raise ClientGoneError(408) from None
        except ConnectionError:
            raise ClientGoneError(499) from None
