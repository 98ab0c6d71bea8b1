"""Pass a router's answer on to the client, and read its usage on the way."""

import asyncio
import time
from collections.abc import Callable

from ascend_runtime.gateway import usage
from ascend_runtime.gateway.account import Account
from ascend_runtime.gateway.response import Response
from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import CallError, RequestError
from ascend_runtime.router.routes import RouteKind

# These describe one connection, or are the gateway's to set.
_NOT_PASSED = (b"connection", b"content-length", b"transfer-encoding", b"x-request-id")


def passed_headers(reply: Connection) -> bytes:
    return b"".join([b"%b: %b\r\n" % h for h in reply.headers.items() if h[0] not in _NOT_PASSED])


async def relay_whole(
    reply: Connection,
    kind: RouteKind,
    response: Response,
    account: Account,
    hold: Callable[[int], None],
) -> None:
    """Pass on an unstreamed answer. `hold` is told of the memory that it takes, and may refuse."""
    headers, body = passed_headers(reply), await reply.read_all()
    if kind is RouteKind.POOLING:
        told = usage.usage_of_pooling(body, reply.headers.get(b"metadata", b""))
    elif kind is RouteKind.GENERATION:
        told = usage.usage_of_answer(body)
    else:
        # vLLM counts no tokens for tokenising, or for an unstreamed transcription.
        told = usage.Usage()
    try:
        hold(len(body))
        await account.cover(told)
    finally:
        # The service has done the work, whether or not the answer finds room.
        await account.settle(told)
    response.send(200, headers, body)


class StreamRelay:
    """Passes on a stream, from the socket's callback."""

    def __init__(
        self, reply: Connection, response: Response, account: Account, hides_usage: bool
    ) -> None:
        self._reply, self._request, self._account = reply, response.request, account
        self._record = response.record
        self._headers = response.header_lines + passed_headers(reply)
        self._meter = usage.StreamMeter(hides_usage)
        account.note_stream(self._meter)
        self._events_allowed = account.events_allowed
        # The stream's end, and events beyond the reservation.
        self._held = b""
        self._reserving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        try:
            await self._reply.read_in_parts(self._take)
            if self._reserving:
                await self._reserving
        except CallError:
            if not self._request.started:
                raise
            message = "The service's router failed in the middle of the answer. Retry."
            raise RequestError(502, "service_failed", message) from None
        finally:
            if self._reserving:
                self._reserving.cancel()
        has_failed = usage.has_error_event(self._held)
        await self._account.settle(None if has_failed else self._meter.usage)
        self._send(self._held, last=True)
        self._record.status = 502 if has_failed else 200
        self._record.error = "stream_failed" if has_failed else None

    def _take(self, data: bytes) -> None:
        events, reply = self._meter.feed(data), self._reply
        if self._meter.events > self._events_allowed:
            self._held += events
            if not self._reserving:
                self._reserving = asyncio.create_task(self._reserve_more())
        elif reply.is_complete:
            self._held += events
        elif events:
            self._send(events, last=False)
            if self._request.client.is_behind:
                reply.hold()
                self._request.client.when_caught_up(reply.resume)

    async def _reserve_more(self) -> None:
        self._reply.hold()
        try:
            while self._meter.events > self._events_allowed:
                await self._account.reserve_more()
                self._events_allowed = self._account.events_allowed
            if not self._reply.is_complete:
                events, self._held = self._held, b""
                self._send(events, last=False)
                await self._request.client.catch_up()
        finally:
            self._reserving = None
            self._reply.resume()

    def _send(self, events: bytes, *, last: bool) -> None:
        if not self._request.started:
            self._record.first_token = time.monotonic()
        self._request.stream(self._headers, events, last)
