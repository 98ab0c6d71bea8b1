"""HTTP calls to servers, on pooled connections."""

import asyncio
import errno
import os
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from ascend_runtime.http.bulk import LARGE_BYTES, BulkScheduler
from ascend_runtime.http.connection import IDLE_SECONDS, Connection
from ascend_runtime.http.errors import CallError, SilenceError, UnreachableError

JSON = b"application/json"

# The kernel keeps these times, so a busy caller's own delays never count against a server.
_CONNECT_MILLISECONDS, _LOST_NODE_MILLISECONDS = 5_000, 25_000
_NONBLOCKING_STREAM = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
_SOCKET_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, socket.TCP_SYNCNT, 2),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _CONNECT_MILLISECONDS),
)


@dataclass(eq=False, slots=True, weakref_slot=True)
class Endpoint:
    """A server, by its IP address, with its idle connections."""

    host: str
    port: int
    address: str = field(init=False)
    idle: dict[Connection, float] = field(init=False, default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        self.address = (
            f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
        )

    def take_idle(self) -> Connection | None:
        """The connection that was used last, unless the server is about to close it."""
        while self.idle:
            connection, since = self.idle.popitem()
            if time.monotonic() - since < IDLE_SECONDS:
                return connection
            connection.abort()
        return None


async def _connect(plug: socket.socket, address: tuple[str, int]) -> None:
    """uvloop's `sock_connect` looks up even an IP address in a thread, behind any slow name."""
    if (code := plug.connect_ex(address)) == errno.EINPROGRESS:
        # Within one node, the kernel has finished the handshake by now.
        code = plug.connect_ex(address)
    if code == errno.EALREADY:
        loop, has_ended = asyncio.get_running_loop(), asyncio.Event()
        loop.add_writer(plug.fileno(), has_ended.set)
        try:
            await has_ended.wait()
        finally:
            loop.remove_writer(plug.fileno())
        code = plug.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    if code:
        raise OSError(code, os.strerror(code))


class HttpClient:
    """One program's connections to all its endpoints.

    `credentials` gives header lines for every call. It is asked each time, as a key may change.
    """

    def __init__(self, bulk: BulkScheduler, credentials: Callable[[], bytes] = bytes) -> None:
        self.connections: WeakKeyDictionary[Connection, Endpoint] = WeakKeyDictionary()
        self._bulk, self._credentials = bulk, credentials

    async def call(
        self,
        endpoint: Endpoint,
        path: str,
        body: Sequence[bytes] = (),
        header_lines: bytes = b"",
        content_type: bytes = JSON,
    ) -> Connection:
        """POST the pieces of a body, or GET without one. The caller reads, then closes."""
        size = sum(map(len, body))
        head = b"%b %b HTTP/1.1\r\nHost: %b\r\n%bContent-Type: %b\r\nContent-Length: %d\r\n\r\n" % (
            b"POST" if body else b"GET",
            path.encode(),
            endpoint.address.encode(),
            self._credentials() + header_lines,
            content_type,
            size,
        )
        if size < LARGE_BYTES:
            pieces = [b"".join((head, *body))]
        else:
            pieces = [head, *body]
            await self._bulk.wait()
        pooled = endpoint.take_idle()
        connection = pooled or await self.connect(endpoint)
        try:
            await connection.send(pieces)
        except CallError as first:
            if not pooled or pooled.status or isinstance(first, SilenceError):
                raise
            # The server may only have closed an idle connection as the request went out.
            try:
                connection = await self.connect(endpoint)
            except UnreachableError:
                raise first from None
            await connection.send(pieces)
        return connection

    async def connect(self, endpoint: Endpoint) -> Connection:
        """Open a new connection, which is in no pool."""
        loop = asyncio.get_running_loop()
        family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
        plug = socket.socket(family, _NONBLOCKING_STREAM)
        try:
            for option in _SOCKET_OPTIONS:
                plug.setsockopt(*option)
            await _connect(plug, (endpoint.host, endpoint.port))
            plug.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _LOST_NODE_MILLISECONDS)
            _, connection = await loop.create_connection(
                lambda: Connection(endpoint.idle, self._bulk), sock=plug
            )
        except BaseException as error:
            plug.close()
            if isinstance(error, OSError):
                raise UnreachableError(f"cannot connect: {error!r}") from error
            raise
        self.connections[connection] = endpoint
        return connection

    def close(self) -> None:
        for connection in list(self.connections):
            connection.abort()
