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

# vLLM closes idle connections after 5 s.
_IDLE_SECONDS = 3


class Connection(asyncio.Protocol):
    """Carries one call at a time. While it can carry another, it keeps itself in `idle`."""

    def __init__(self, idle: dict["Connection", None], bulk: BulkScheduler) -> None:
        self.status = 0
        self.headers: dict[bytes, bytes] = {}
        self.in_call = False
        self.has_body = False
        # Counted up by the caller's watchdog, and reset by every byte.
        self.silent_periods = 0
        # How many parties want reading paused.
        self.holds = 0
        self._idle, self._bulk = idle, bulk
        self._loop = asyncio.get_running_loop()
        self._body: list[bytes] = []
        # The parser calls this for each token, so it is no Python function.
        self.on_body = self._body.append
        self._parser = HttpResponseParser(self)
        self._consumer: Consumer | None = None
        self._complete = self._reusable = False
        self._idle_since = 0.0
        self._failure: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the whole response has arrived."""
        return self._complete

    @property
    def is_fresh(self) -> bool:
        """Whether an idle connection is open, and the server is not about to close it."""
        idle_seconds = time.monotonic() - self._idle_since
        return idle_seconds < _IDLE_SECONDS and not self._transport.is_closing()

    async def send(self, pieces: list[bytes]) -> None:
        """Send a request, and wait for the head of its response."""
        self.status, self.headers, self.silent_periods = 0, {}, 0
        self.in_call, self.has_body, self._complete = True, False, False
        if not self._transport.is_closing():
            self._transport.writelines(pieces)
        while not self.status:
            await self._more()

    async def read_all(self) -> bytes:
        while not self._complete:
            await self._more()
        body = b"".join(self._body)
        self._body.clear()
        return body

    async def read_in_parts(self, take: Callable[[bytes], object]) -> None:
        """Give `take` the whole body as it arrives, and raise what it raises."""

        def take_all(data: bytes) -> bool:
            take(data)
            return False

        self._consumer = take_all
        self._feed_consumer()
        while self._failure or not self._complete:
            await self._more()

    async def stream_to(self, consumer: Consumer) -> None:
        """Feed the body to `consumer` until it has all that it needs, and raise what it raises."""
        self._consumer = consumer
        self._feed_consumer()
        while self._consumer is not None and not self._complete:
            await self._more()
        if self._consumer is not None:
            raise self._failure or CallError("its stream ended without [DONE]")
        self._release()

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
        if self.in_call and self._complete and not self._failure:
            self._release()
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

    def _release(self) -> None:
        self.in_call = False
        self._idle_since = time.monotonic()
        if self._complete:
            self._offer_for_reuse()
        else:
            self._loop.call_later(_IDLE_SECONDS, self._abort_if_unfinished)

    def _abort_if_unfinished(self) -> None:
        if not self.in_call and not self._complete:
            self.abort()

    def _offer_for_reuse(self) -> None:
        self._body.clear()
        # A held connection would make the next call wait for this call's client.
        if self._reusable and not self.holds and not self._transport.is_closing():
            self._idle[self] = None
        else:
            self.abort()

    def _feed_consumer(self) -> None:
        if not (body := self._body):
            return
        self.has_body = True
        if self._consumer:
            data = body[0] if len(body) == 1 else b"".join(body)
            body.clear()
            try:
                if self._consumer(data):
                    self._consumer = None
                    self._wake()
            except Exception as failure:
                self._failure = None
                self.fail(failure)

    def _more(self) -> asyncio.Future[None]:
        if self._failure:
            raise self._failure
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._idle.pop(self, None)
        if not self._complete or not self.in_call:
            cause = f"the connection ended early: {error or 'closed'}"
            self._failure = self._failure or CallError(cause)
        self._wake()

    def data_received(self, data: bytes) -> None:
        self.silent_periods = 0
        try:
            self._parser.feed_data(data)
        except (HttpParserError, HttpParserUpgrade) as error:
            return self.fail(CallError(f"its response is not valid HTTP/1.1: {error}"))
        self._feed_consumer()
        if len(data) >= LARGE_BYTES and not self._complete:
            self.hold()
            self._bulk.call(self.resume)

    # Called by the parser.

    def on_message_begin(self) -> None:
        if self.status or not self.in_call:
            raise ValueError("a response that nobody asked for")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self.status = self._parser.get_status_code()
        self._reusable = self._parser.should_keep_alive()
        self._wake()

    def on_message_complete(self) -> None:
        self._complete = True
        if self.in_call:
            self._wake()
        else:
            self._offer_for_reuse()
