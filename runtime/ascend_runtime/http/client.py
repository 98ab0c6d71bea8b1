"""HTTP calls to servers, on pooled connections."""

import asyncio
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

from ascend_runtime.http.bulk import LARGE_BYTES, BulkScheduler
from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import CallError, SilenceError, UnreachableError

JSON = b"application/json"

# The kernel keeps these times, so a busy caller's own delays never count against a server.
_CONNECT_MILLISECONDS, _LOST_NODE_MILLISECONDS = 5_000, 25_000
_SOCKET_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_NODELAY, 1),
    (socket.IPPROTO_TCP, socket.TCP_SYNCNT, 2),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _CONNECT_MILLISECONDS),
)


@dataclass(eq=False)
class Endpoint:
    """A server, by its IP address. Its idle connections are pooled for as long as this lives."""

    host: str
    port: int

    @cached_property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class HttpClient:
    """One program's connections to all its endpoints.

    `credentials` gives header lines for every call. It is asked each time, as a key may change.
    """

    def __init__(self, bulk: BulkScheduler, credentials: Callable[[], bytes] = bytes) -> None:
        self.connections: WeakKeyDictionary[Connection, Endpoint] = WeakKeyDictionary()
        self._bulk, self._credentials = bulk, credentials
        self._idle: WeakKeyDictionary[Endpoint, dict[Connection, None]] = WeakKeyDictionary()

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
        if not (pooled := self._take_idle(endpoint)):
            return await self._send(await self.connect(endpoint), pieces)
        try:
            return await self._send(pooled, pieces)
        except CallError as first:
            if pooled.status or isinstance(first, SilenceError):
                raise
            # The server may only have closed an idle connection as the request went out.
            try:
                return await self._send(await self.connect(endpoint), pieces)
            except UnreachableError:
                raise first from None

    async def connect(self, endpoint: Endpoint) -> Connection:
        """Open a new connection, which is in no pool."""
        loop, idle = asyncio.get_running_loop(), self._idle.setdefault(endpoint, {})
        plug = socket.socket(socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET)
        try:
            plug.setblocking(False)
            for option in _SOCKET_OPTIONS:
                plug.setsockopt(*option)
            await loop.sock_connect(plug, (endpoint.host, endpoint.port))
            plug.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _LOST_NODE_MILLISECONDS)
            _, connection = await loop.create_connection(
                lambda: Connection(idle, self._bulk), sock=plug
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

    def _take_idle(self, endpoint: Endpoint) -> Connection | None:
        idle = self._idle.get(endpoint)
        while idle:
            connection, _ = idle.popitem()
            if connection.is_fresh:
                return connection
            connection.abort()
        return None

    @staticmethod
    async def _send(connection: Connection, pieces: list[bytes]) -> Connection:
        try:
            await connection.send(pieces)
        except BaseException:
            connection.close()
            raise
        return connection
