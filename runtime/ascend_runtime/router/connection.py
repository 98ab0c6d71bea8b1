"""One HTTP/1.1 connection to an engine. aiohttp's client was the router's largest cost."""

import asyncio
import re
from collections.abc import Callable
from typing import cast

from ascend_runtime.router.errors import EngineError

_STATUS = re.compile(rb"http/1\.1 (\d{3})")
_CONTENT_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d+)")
_CHUNKED = re.compile(rb"\r\ntransfer-encoding:[ \t]*chunked")
_CLOSING = re.compile(rb"\r\nconnection:[ \t]*close")
_LONGEST_HEAD = 65536
# Reading pauses above this, until the client has taken what was read.
_BUFFER_BYTES = 65536
# vLLM closes idle connections after 5 s; reusing one just then would fail a request.
_IDLE_SECONDS = 3


class Connection(asyncio.Protocol):
    """Carries one call at a time. While it can carry another, it keeps itself in `idle`."""

    def __init__(self, idle: dict["Connection", None]) -> None:
        self.status = 0
        self._idle = idle
        self._loop = asyncio.get_running_loop()
        self._parse: Callable[[bytes], bytes] = self._parse_nothing
        self._unparsed = b""
        # Bytes still to come of the body, or of the current chunk and its line end.
        self._expected = 0
        self._body: list[bytes] = []
        self._buffered = 0
        self._complete = self._closing = self._released = False
        self._failure: str | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._expiry: asyncio.TimerHandle | None = None

    @property
    def is_open(self) -> bool:
        return not self._transport.is_closing()

    async def send(self, request: bytes) -> None:
        """Send a request, and wait for the status of its response."""
        if self._expiry:
            self._expiry.cancel()
        self.status, self._parse = 0, self._parse_head
        self._complete = self._released = False
        if self.is_open:
            self._transport.write(request)
        while not self.status:
            await self._more()

    async def read_some(self) -> bytes:
        """All of the body that has arrived since the last read; empty only at its end."""
        while not self._body and not self._complete:
            await self._more()
        return self._take_body()

    async def read_all(self) -> bytes:
        parts = []
        while part := await self.read_some():
            parts.append(part)
        return b"".join(parts)

    def release(self) -> None:
        """Nothing more is wanted of this response, and its end is due: reuse the connection."""
        if not self._released:
            self._released = True
            self._take_body()
            self._expiry = self._loop.call_later(_IDLE_SECONDS, self._transport.abort)
            self._offer_for_reuse()

    def close(self) -> None:
        """Closing before the response has ended is what makes the engine abort the request."""
        if self._complete:
            self.release()
        elif not self._released:
            self._transport.abort()

    def abort(self) -> None:
        self._transport.abort()

    def _offer_for_reuse(self) -> None:
        if self._released and self._complete:
            if self._closing:
                self._transport.abort()
            elif self.is_open:
                self._body.clear()
                self._buffered = 0
                self._idle[self] = None

    def _take_body(self) -> bytes:
        data = b"".join(self._body)
        if self._buffered > _BUFFER_BYTES and self.is_open:
            self._transport.resume_reading()
        self._body.clear()
        self._buffered = 0
        return data

    def _more(self) -> asyncio.Future[None]:
        if self._failure:
            raise EngineError(self._failure)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        self._failure = self._failure or f"the connection ended early: {error or 'closed'}"
        self._idle.pop(self, None)
        self._wake()

    def data_received(self, data: bytes) -> None:
        try:
            self._unparsed = self._parse(self._unparsed + data)
        except ValueError as error:
            self._failure = f"its response is not valid HTTP/1.1: {error}"
            self._transport.abort()
        if self._released:
            self._offer_for_reuse()
        elif self._buffered > _BUFFER_BYTES and self.is_open:
            self._transport.pause_reading()
        self._wake()

    # Each parser returns the bytes that it cannot use until more have arrived.

    def _parse_nothing(self, data: bytes) -> bytes:
        if data:
            raise ValueError("it sent bytes that nobody asked for")
        return b""

    def _parse_head(self, data: bytes) -> bytes:
        head, whole, rest = data.partition(b"\r\n\r\n")
        if not whole:
            if len(data) > _LONGEST_HEAD:
                raise ValueError("its headers do not end")
            return data
        head = head.lower()
        if not (status := _STATUS.match(head)):
            raise ValueError(f"it begins with {data[:40]!r}")
        if _CHUNKED.search(head):
            self._parse, self._expected = self._parse_chunks, 0
        elif length := _CONTENT_LENGTH.search(head):
            self._parse, self._expected = self._parse_sized, int(length[1])
        else:
            raise ValueError("it has neither a length nor chunks, so its end would be unknown")
        self.status, self._closing = int(status[1]), bool(_CLOSING.search(head))
        return self._parse(rest)

    def _parse_sized(self, data: bytes) -> bytes:
        part = data[: self._expected]
        self._keep(part)
        self._expected -= len(part)
        return b"" if self._expected else self._end(data[len(part) :])

    def _parse_chunks(self, data: bytes) -> bytes:
        at = 0
        parts: list[bytes] = []
        while at < len(data):
            if not self._expected:
                line_end = data.find(b"\r\n", at)
                if line_end < 0:
                    break
                size = int(data[at:line_end], 16)
                if size <= 0:
                    self._keep(b"".join(parts))
                    self._parse = self._parse_last_chunk
                    return self._parse(data[line_end:])
                at, self._expected = line_end + 2, size + 2
            if self._expected > 2:
                parts.append(data[at : at + self._expected - 2])
            taken = min(self._expected, len(data) - at)
            at += taken
            self._expected -= taken
        self._keep(b"".join(parts))
        return data[at:]

    def _parse_last_chunk(self, data: bytes) -> bytes:
        _, whole, rest = data.partition(b"\r\n\r\n")
        return self._end(rest) if whole else data

    def _keep(self, part: bytes) -> None:
        if part:
            self._body.append(part)
            self._buffered += len(part)

    def _end(self, rest: bytes) -> bytes:
        self._complete, self._parse = True, self._parse_nothing
        return self._parse(rest)
