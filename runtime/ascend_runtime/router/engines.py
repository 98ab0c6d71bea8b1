"""HTTP calls to engines, on pooled connections."""

import asyncio
import socket
from weakref import WeakKeyDictionary

from ascend_runtime.router.connection import Connection
from ascend_runtime.router.errors import EngineUnreachableError
from ascend_runtime.router.fleet import Rank

_CONNECT_SECONDS = 3
# An engine may rightly be silent for minutes, but a lost node answers no probe: 25 s to notice.
_DEAD_PEER_OPTIONS = (
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 5),
    (socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 25_000),
)


class Engines:
    def __init__(self) -> None:
        self._idle: WeakKeyDictionary[Rank, dict[Connection, None]] = WeakKeyDictionary()

    async def call(
        self, rank: Rank, method: str, path: str, headers: dict[str, str], body: bytes = b""
    ) -> Connection:
        """Header values must be printable ASCII. The caller reads the body, then closes once."""
        connection = await self._connection_to(rank)
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: {rank.address}\r\n{lines}"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        try:
            await connection.send(head.encode() + body)
        except BaseException:
            connection.close()
            raise
        return connection

    async def _connection_to(self, rank: Rank) -> Connection:
        idle = self._idle.setdefault(rank, {})
        while idle:
            connection, _ = idle.popitem()
            if connection.is_open:
                return connection
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                transport, connection = await asyncio.get_running_loop().create_connection(
                    lambda: Connection(idle), rank.host, rank.port
                )
            for option in _DEAD_PEER_OPTIONS if connection.is_open else ():
                transport.get_extra_info("socket").setsockopt(*option)
        except OSError as error:
            raise EngineUnreachableError(f"cannot connect: {error!r}") from error
        return connection

    def close(self) -> None:
        for idle in self._idle.values():
            for connection in idle:
                connection.abort()
