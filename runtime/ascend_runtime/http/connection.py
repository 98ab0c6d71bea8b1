"""One HTTP/1.1 connection to a server.

A stream's bytes go straight from the socket's callback to their consumer: waking a task for
each token would cost more than all the rest of relaying it.
"""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from ascend_runtime.http.bulk import LARGE_BYTES, BulkScheduler
from ascend_runtime.http.errors import CallError

# Takes the next bytes of a stream, and says whether they were the last that it needs.
Consumer = Callable[[bytes], bool]

# vLLM closes idle connections after 5 s. A call that meets its closing is sent again.
IDLE_SECONDS = 4


class Connection(asyncio.Protocol):
    """Carries one call at a time. Between calls it is in `idle`, with the time that it came."""

    def __init__(self, idle: dict["Connection", float], bulk: BulkScheduler) -> None:
        self.status = 0
        self.in_call = False
        # Whether the whole response has arrived.
        self.is_complete = False
        # Counted up by the caller's watchdog, and reset by every byte.
        self.silent_periods = 0
        # How many parties want reading paused.
        self.holds = 0
        self._idle, self._bulk = idle, bulk
        self._loop = asyncio.get_running_loop()
        self._headers: dict[bytes, bytes] = {}
        self._body: list[bytes] = []
        # The parser calls these for each header and each token, so they are no Python functions.
        self.on_header, self.on_body = self._headers.__setitem__, self._body.append
        self._parser = HttpResponseParser(self)
        self._consumer: Consumer | None = None
        self._has_consumed = self._reusable = False
        self._failure: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def headers(self) -> dict[bytes, bytes]:
        """Those of the response, with names in lower case."""
        return {name.lower(): value for name, value in self._headers.items()}

    @property
    def has_body(self) -> bool:
        """Whether any of the response's body has arrived."""
        return self._has_consumed or bool(self._body)

    async def send(self, pieces: list[bytes]) -> None:
        """Send a request, and wait for the head of its response. A failure ends the call."""
        self.status = self.silent_periods = 0
        self.in_call, self.is_complete, self._has_consumed = True, False, False
        self._headers.clear()
        try:
            if not self._transport.is_closing():
                self._transport.writelines(pieces)
            while not self.status:
                await self._more()
        except BaseException:
            self.close()
            raise

    async def read_all(self) -> bytes:
        while not self.is_complete:
            await self._more()
        return self._take_body()

    async def read_in_parts(self, take: Callable[[bytes], object]) -> None:
        """Give `take` the whole body as it arrives, and raise what it raises."""

        def take_all(data: bytes) -> bool:
            take(data)
            return False

        self._consumer = take_all
        self.data_received(b"")
        while self._failure or not self.is_complete:
            await self._more()

    async def stream_to(self, consumer: Consumer) -> None:
        """Feed the body to `consumer` until it has all that it needs, and raise what it raises."""
        self._consumer = consumer
        self.data_received(b"")
        while self._consumer is not None and not self.is_complete:
            await self._more()
        if self._consumer is not None:
            raise self._failure or CallError("its stream ended without [DONE]")
        if self.is_complete:
            self._offer_for_reuse()
        else:
            self.in_call = False
            self._loop.call_later(IDLE_SECONDS, self._abort_if_unfinished)

    def hold(self) -> None:
        """Stop reading until `resume`, so that the server waits for a slow client."""
        self.holds += 1
        if self.holds == 1 and not self._transport.is_closing():
            self._transport.pause_reading()

    def resume(self) -> None:
        self.holds -= 1
        if not self.holds and not self._transport.is_closing():
            self._transport.resume_reading()

    def close(self) -> None:
        """End the call. Closing before the response has ended makes the server abort it."""
        if self.in_call and self.is_complete and not self._failure:
            self._offer_for_reuse()
        elif self.in_call:
            self.abort()
        # A failure's traceback refers to the request, and so to its body.
        self._consumer = self._failure = None

    def abort(self) -> None:
        self.in_call = False
        self._transport.abort()

    def fail(self, failure: Exception) -> None:
        """End the call with this error."""
        self._failure = self._failure or failure
        self._transport.abort()
        self._wake()

    def _abort_if_unfinished(self) -> None:
        if not self.in_call and not self.is_complete:
            self.abort()

    def _offer_for_reuse(self) -> None:
        self.in_call = False
        self._body.clear()
        # A held connection would make the next call wait for this call's client.
        if self._reusable and not self.holds and not self._transport.is_closing():
            self._idle[self] = time.monotonic()
        else:
            self.abort()

    def _take_body(self) -> bytes:
        body = b"".join(self._body)
        self._body.clear()
        return body

    def _more(self) -> asyncio.Future[None]:
        if self._failure:
            raise self._failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.cancelled():
            waiter.set_result(None)

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        if not self.is_complete or not self.in_call:
            cause = f"the connection ended early: {error or 'closed'}"
            self._failure = self._failure or CallError(cause)
        self._wake()

    def data_received(self, data: bytes) -> None:
        """A new consumer calls this with no data, to get what has come before it."""
        self.silent_periods = 0
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            return self.fail(CallError(f"its response is not valid HTTP/1.1: {error}"))
        if (consumer := self._consumer) is not None and (body := self._body):
            self._has_consumed = True
            try:
                if consumer(body.pop() if len(body) == 1 else self._take_body()):
                    self._consumer = None
                    self._wake()
            except Exception as failure:
                self._failure = None
                self.fail(failure)
        if len(data) >= LARGE_BYTES and not self.is_complete:
            self.hold()
            self._bulk.call(self.resume)

    # Called by the parser.

    def on_headers_complete(self) -> None:
        if self.status or not self.in_call:
            raise ValueError("a response that nobody asked for")
        self.status = self._parser.get_status_code()
        self._reusable = self._parser.should_keep_alive()
        self._wake()

    def on_message_complete(self) -> None:
        self.is_complete = True
        if self.in_call:
            self._wake()
        else:
            self._offer_for_reuse()
