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
        self.response: web.StreamResponse | None = None
        self._request = request
        self._metrics = metrics
        self._timeout = timeout
        self._accepted = time.monotonic()
        self._first_token = 0.0
        self._queued = True
        metrics.queue_depth.inc()

    def leave_queue(self) -> None:
        if self._queued:
            self._queued = False
            self._metrics.queue_depth.dec()

    async def send_whole(self, body: bytes) -> None:
        self.response = web.Response(
            body=body, content_type="application/json", headers=self.headers
        )
        await self._write(self.response, body, last=True)

    async def send_events(self, events: bytes, last: bool = False) -> None:
        if self.response is None:
            self.leave_queue()
            self._first_token = time.monotonic()
            self._metrics.time_to_first_token.observe(self._first_token - self._accepted)
            self.response = web.StreamResponse(headers=_STREAM_HEADERS | self.headers)
        await self._write(self.response, events, last)

    def record_pace(self, tokens: int) -> None:
        if tokens > 1:
            self._metrics.time_per_token.observe(
                (time.monotonic() - self._first_token) / (tokens - 1)
            )

    async def _write(self, response: web.StreamResponse, data: bytes, last: bool) -> None:
        transport = self._request.transport
        if transport is None:
            raise ClientGoneError(499)
        try:
            if not response.prepared:
                await response.prepare(self._request)
            writing = (
                response.write_eof(b"" if isinstance(response, web.Response) else data)
                if last
                else response.write(data)
            )
            if len(data) < _NEVER_BLOCKS_BYTES and not transport.get_write_buffer_size():
                await writing
            else:
                async with asyncio.timeout(self._timeout):
                    await writing
        except TimeoutError:
            transport.abort()
            raise ClientGoneError(408) from None
        except ConnectionError:
            raise ClientGoneError(499) from None
