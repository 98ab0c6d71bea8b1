"""HTTP/1.1 towards clients, parsed by httptools.

A request's body is read only as far as its handler has room for it; the rest stays in the
kernel's buffers. Writes never block: a handler asks whether its client is behind.
"""

import asyncio
import fcntl
import math
import os
import resource
import select
import sys
import termios
import time
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import lru_cache
from http import HTTPStatus
from typing import Any, cast

import msgspec
import orjson
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser, parse_url

from ascend_runtime.http.bulk import LARGE_BYTES, BulkScheduler
from ascend_runtime.http.errors import RequestError

Handler = Callable[["Request"], Coroutine[Any, Any, None]]

_LONGEST_HEAD = 65536
# Reads are this small until a handler wants the body.
_FIRST_READ_BYTES, _READ_BYTES = 16384, 262144
_IDLE_SECONDS = 3600
# In each sixth of its time, a body must grow by a 32nd. Any steady pace does that.
_BODY_PERIODS, _LEAST_GROWTH = 6, 32
# Up to this size, copying a body costs less than passing it in pieces.
_JOINED_BYTES = 16384
# Closing on a client that is still sending would reset the connection, and lose the refusal.
_DISCARD_SECONDS = 10
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}


@lru_cache(maxsize=64)
def _path_of(target: bytes) -> bytes:
    return parse_url(target).path or b"/"


class Request(msgspec.Struct, eq=False):
    """One request, and the means to answer it."""

    client: "Client"
    method: bytes = b""
    target: bytes = b""
    path: bytes = b""
    # Names are in lower case.
    headers: dict[bytes, bytes] = {}
    body: bytearray = bytearray()
    # Reading pauses once the body has this many bytes.
    allowed_bytes: int = _FIRST_READ_BYTES // 2
    complete: bool = False
    started: bool = False
    answered: bool = False
    keep_alive: bool = True
    takes_chunks: bool = True
    # While the handler waits for more of the body, this wakes it.
    arrival: asyncio.Future[None] | None = None

    async def read_body(self, make_room: Callable[[int], Awaitable[int]]) -> None:
        """Wait for the rest of the body. Raises TimeoutError if it is late, or all but stands.

        `make_room` takes the size so far, and returns the size up to which to read. It may wait,
        which does not count against the client, or raise.
        """
        seconds = self.client.server.timeout_seconds
        period = seconds / _BODY_PERIODS
        while not self.complete:
            self.allowed_bytes = max(await make_room(len(self.body)), len(self.body) + 1)
            if self.headers.pop(b"expect", b"").lower() == b"100-continue":
                self.client.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.client.adjust_reading()
            size, began = len(self.body), time.monotonic()
            enough = min(size + size // _LEAST_GROWTH + 1, self.allowed_bytes)
            async with asyncio.timeout(min(seconds, period)):
                while not self.complete and len(self.body) < enough:
                    self.arrival = asyncio.get_running_loop().create_future()
                    await self.arrival
            seconds -= time.monotonic() - began

    def respond(self, status: int, header_lines: bytes, *body: bytes | memoryview) -> None:
        """Send a whole response. The pieces of a large body are not copied."""
        size = sum(map(len, body))
        head = self._head(status, b"%bContent-Length: %d\r\n" % (header_lines, size))
        self.answered = True
        if self.method == b"HEAD":
            self.client.write(head)
        elif size <= _JOINED_BYTES:
            self.client.write(b"".join((head, *body)))
        else:
            self.client.write_pieces([head, *body])

    def stream(self, header_lines: bytes, data: bytes, last: bool) -> None:
        """Send the next part of a response with status 200. The first call sends its headers."""
        if self.takes_chunks:
            data = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
            if last:
                data += b"0\r\n\r\n"
        if not self.started:
            framing = b"Transfer-Encoding: chunked\r\n" if self.takes_chunks else b""
            data = self._head(200, header_lines + framing) + data
        self.answered = last
        self.client.write(data)

    def _head(self, status: int, header_lines: bytes) -> bytes:
        self.started = True
        self.keep_alive = self.keep_alive and self.complete and not self.client.server.stopping
        status_line = _STATUS_LINES.get(status) or b"HTTP/1.1 %d Error\r\n" % status
        ending = b"\r\n" if self.keep_alive else b"Connection: close\r\n\r\n"
        return status_line + header_lines + ending


class Server:
    """What all client connections share."""

    def __init__(
        self,
        handler: Handler,
        bulk: BulkScheduler,
        timeout_seconds: float,
        most_clients: int = 16384,
    ) -> None:
        self.handler, self.bulk, self.timeout_seconds = handler, bulk, timeout_seconds
        # Once set, each response closes its connection, so the next goes to another replica.
        self.stopping = False
        self.clients: set[Client] = set()
        # Those that have no whole request under way, the longest idle first.
        self.idle: OrderedDict[Client, None] = OrderedDict()
        # Each request needs a second socket.
        self._most_clients = min(most_clients, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        # The event loop does not watch a socket that is not being read, so this does.
        self._hangups = select.epoll()
        self._paused: dict[int, Client] = {}
        asyncio.get_running_loop().add_reader(self._hangups.fileno(), self._drop_those_who_left)
        self.read_buffer = memoryview(bytearray(_READ_BYTES))
        self.first_read_buffer = self.read_buffer[:_FIRST_READ_BYTES]

    def accept(self) -> "Client":
        return Client(self)

    def add(self, client: "Client") -> None:
        """Count a new connection. Beyond the limit, it replaces the one that was idle longest."""
        self.clients.add(client)
        self.idle[client] = None
        if len(self.clients) > self._most_clients:
            self.idle.popitem(last=False)[0].abort()

    def watch_for_hangup(self, descriptor: int, client: "Client | None") -> None:
        """Drop the client if it closes this socket. None ends the watch."""
        if client and descriptor not in self._paused:
            self._paused[descriptor] = client
            self._hangups.register(descriptor, select.EPOLLRDHUP)
        elif not client and descriptor in self._paused:
            del self._paused[descriptor]
            # The socket may have been closed, which has ended its watch already.
            with suppress(OSError, ValueError):
                self._hangups.unregister(descriptor)

    def _drop_those_who_left(self) -> None:
        for descriptor, _ in self._hangups.poll(0):
            self._paused[descriptor].abort()
            self.watch_for_hangup(descriptor, None)

    async def close_idle_clients(self) -> None:
        """Run for ever, and close connections on which no request arrives in time."""
        while True:
            await asyncio.sleep(min(self.timeout_seconds, 5))
            now = time.monotonic()
            for client in [client for client in self.clients if client.deadline < now]:
                client.close()

    async def close(self) -> None:
        """Close all connections, and give their last bytes a moment to leave."""
        for client in list(self.clients):
            client.close()
        deadline = time.monotonic() + 1
        while self.clients and time.monotonic() < deadline:
            await asyncio.sleep(0.005)
        asyncio.get_running_loop().remove_reader(self._hangups.fileno())
        self._hangups.close()


class Client(asyncio.BufferedProtocol):
    """One client's connection. Its requests are handled in order, and cancelled if it leaves."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.deadline = time.monotonic() + server.timeout_seconds
        self.is_behind = self.has_stalled = False
        self._loop = asyncio.get_running_loop()
        self._header_lines: dict[bytes, bytes] = {}
        # The parser calls this for each header, and for each trailer, which nothing then reads.
        self.on_header = self._header_lines.__setitem__
        self._parser = HttpRequestParser(self)
        self._incoming: Request | None = None
        self._in_head = True
        # Bytes read since the last of a body. The parser keeps an unfinished header or trailer.
        self._head_bytes = 0
        # The first is being handled.
        self._requests: deque[Request] = deque()
        self._task: asyncio.Task[None] | None = None
        self._reading, self._waits_for_turn, self._closing = True, False, False
        self._piles_up = False
        self._written = 0
        self._on_caught_up: list[Callable[[], object]] = []
        self._stall_timer: asyncio.TimerHandle | None = None

    def write(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._written += len(data)
            self._transport.write(data)

    def write_chunk(self, data: bytes) -> None:
        """Write a stream's next token. The transport would add a twentieth to its whole cost."""
        chunk, transport, sent = b"%x\r\n%b\r\n" % (len(data), data), self._transport, 0
        # Once it is closing, the descriptor may be another connection's.
        if not (transport.is_closing() or transport.get_write_buffer_size()):
            try:
                sent = os.write(self._descriptor, chunk)
            except OSError:
                # The transport meets the same error, and knows what to do.
                sent = 0
        self._written += sent
        if sent < len(chunk):
            self.write(chunk[sent:])

    def write_pieces(self, pieces: list[bytes | memoryview]) -> None:
        if not self._transport.is_closing():
            self._written += sum(map(len, pieces))
            self._transport.writelines(pieces)

    def when_caught_up(self, callback: Callable[[], object]) -> None:
        """Call this once a client that `is_behind` has taken what was written, or has left."""
        self._on_caught_up.append(callback)

    async def catch_up(self) -> None:
        if self.is_behind:
            caught_up = asyncio.Event()
            self.when_caught_up(caught_up.set)
            await caught_up.wait()

    def close(self) -> None:
        if not self._transport.is_closing():
            if self._transport.get_write_buffer_size() and not self._stall_timer:
                self._watch_for_stall(-1)
            self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def adjust_reading(self) -> None:
        """Read unless what arrives would only pile up."""
        newest = self._requests[-1] if self._requests else None
        piles_up = len(self._requests) > 1 or (
            newest is not None and not newest.complete and len(newest.body) >= newest.allowed_bytes
        )
        if piles_up != self._piles_up and not self._transport.is_closing():
            self._piles_up = piles_up
            self.server.watch_for_hangup(self._descriptor, self if piles_up else None)
        reading = not (piles_up or self._waits_for_turn)
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def _take_turn(self) -> None:
        self._waits_for_turn = False
        self.adjust_reading()

    def _handle_next(self) -> None:
        if self._requests and self._task is None:
            self.deadline = math.inf
            self._task = self._loop.create_task(self._handle(self._requests[0]))

    async def _handle(self, request: Request) -> None:
        try:
            await self.server.handler(request)
        finally:
            self._task = None
            self._requests.popleft()
            request.body = bytearray()
            if request.answered and request.keep_alive and not self._transport.is_closing():
                self.deadline = time.monotonic() + _IDLE_SECONDS
                if self._requests:
                    self._handle_next()
                else:
                    self.server.idle[self] = None
            else:
                self._closing = True
                self._requests.clear()
                self.deadline = time.monotonic() + _DISCARD_SECONDS
                if request.complete or not request.answered:
                    self.close()
            if not self._reading:
                self.adjust_reading()

    def _refuse(self, status: int, message: str) -> None:
        if not self._requests or not self._requests[0].started:
            refusal = Request(self)
            error = RequestError(status, "invalid_http", message).in_openai_form()
            refusal.respond(status, b"Content-Type: application/json\r\n", orjson.dumps(error))
        self._requests = deque(list(self._requests)[: bool(self._task)])
        self.close()

    def _parse(self, data: memoryview) -> None:
        try:
            self._parser.feed_data(data)
        except HttpParserUpgrade as upgrade:
            # Java's client offers HTTP/2 so. The parser stops there, and would skip the body.
            offer = cast(Request, self._incoming)
            if offer.headers.pop(b"upgrade", None) is None:
                return self._refuse(400, "This address is no proxy.")
            lines = b"".join(b"%b: %b\r\n" % header for header in offer.headers.items())
            head = b"%b %b HTTP/1.1\r\n%b\r\n" % (offer.method, offer.target, lines)
            self._parser = HttpRequestParser(self)
            self._parse(memoryview(head + data[upgrade.args[0] :]))
        except HttpParserError as error:
            self._refuse(400, f"The request is not valid HTTP/1.1: {error}.")

    def _watch_for_stall(self, taken_before: int) -> None:
        """A slow client may take as long as it needs, while it takes something."""
        in_kernel = fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
        unsent = self._transport.get_write_buffer_size() + int.from_bytes(in_kernel, sys.byteorder)
        taken = self._written - unsent
        if taken == taken_before:
            self.has_stalled = True
            self._transport.abort()
        else:
            seconds = self.server.timeout_seconds
            self._stall_timer = self._loop.call_later(seconds, self._watch_for_stall, taken)

    # Called by the event loop.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._descriptor = transport.get_extra_info("socket").fileno()
        self.server.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.server.clients.discard(self)
        self.server.idle.pop(self, None)
        self.server.watch_for_hangup(self._descriptor, None)
        if self._task:
            self._task.cancel()
        was_behind = self.is_behind
        self.resume_writing()
        self.is_behind = was_behind

    def get_buffer(self, sizehint: int) -> memoryview:
        request, server = self._incoming, self.server
        if request is None:
            return server.first_read_buffer
        room = _READ_BYTES if self._closing else request.allowed_bytes - len(request.body)
        return server.read_buffer[: max(room, _FIRST_READ_BYTES)]

    def buffer_updated(self, nbytes: int) -> None:
        self._head_bytes += nbytes
        unfinished = self._incoming
        self._parse(self.server.read_buffer[:nbytes])
        if self._requests and (arrival := self._requests[0].arrival) and not arrival.done():
            arrival.set_result(None)
        if self._head_bytes > _LONGEST_HEAD:
            self._refuse(431, f"Keep the request's headers within {_LONGEST_HEAD} bytes.")
        if nbytes >= LARGE_BYTES:
            self._waits_for_turn = True
            self.server.bulk.call(self._take_turn)
        if self._incoming is not unfinished and self._incoming is not None and self._task is None:
            # A request has begun, and the rest of it has only so long.
            self.deadline = time.monotonic() + self.server.timeout_seconds
            if self in self.server.idle:
                self.server.idle.move_to_end(self)
        self._handle_next()
        if self._incoming is not None or self._waits_for_turn or len(self._requests) > 1:
            self.adjust_reading()

    def pause_writing(self) -> None:
        self.is_behind = True
        if not self._stall_timer:
            self._watch_for_stall(-1)

    def resume_writing(self) -> None:
        self.is_behind = False
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stall_timer = None
        while self._on_caught_up:
            self._on_caught_up.pop()()

    # Called by the parser.

    def on_message_begin(self) -> None:
        self._incoming = Request(self)
        self._header_lines.clear()

    def on_url(self, part: bytes) -> None:
        assert self._incoming is not None
        self._incoming.target += part

    def on_headers_complete(self) -> None:
        request, parser = self._incoming, self._parser
        assert request is not None
        request.method = parser.get_method()
        request.headers = {name.lower(): text.rstrip() for name, text in self._header_lines.items()}
        if parser.should_upgrade():
            return
        self._in_head, self._head_bytes = False, 0
        request.path = _path_of(request.target)
        request.takes_chunks = parser.get_http_version() == "1.1"
        request.keep_alive = request.takes_chunks and parser.should_keep_alive()
        if not self._closing:
            self._requests.append(request)

    def on_body(self, data: bytes) -> None:
        self._head_bytes = 0
        if self._incoming and not self._closing:
            self._incoming.body += data

    def on_message_complete(self) -> None:
        if not self._in_head and self._incoming:
            self._incoming.complete = True
            self.server.idle.pop(self, None)
            self._incoming, self._in_head, self._head_bytes = None, True, 0
            if self._closing:
                self.close()
