"""HTTP calls to engines."""

import socket

import aiohttp
from aiohttp import AddrInfoType

from ascend_runtime.router.errors import EngineError, EngineUnreachableError
from ascend_runtime.router.fleet import Rank

_CONNECT_SECONDS = 3
# vLLM closes idle connections after 5 s; reusing one just then would fail a request.
_IDLE_SECONDS = 3
# An engine may rightly be silent for minutes, but a lost node answers no probe: 25 s to notice.
_DEAD_PEER_OPTIONS = {
    socket.TCP_KEEPIDLE: 10,
    socket.TCP_KEEPINTVL: 5,
    socket.TCP_USER_TIMEOUT: 25_000,
}


def _probing_socket(address: AddrInfoType) -> socket.socket:
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in _DEAD_PEER_OPTIONS.items():
        made.setsockopt(socket.IPPROTO_TCP, option, value)
    return made


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status

    async def read_some(self) -> bytes:
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, OSError) as error:
            raise EngineError(repr(error)) from error

    async def read_all(self) -> bytes:
        try:
            return await self._response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise EngineError(repr(error)) from error

    def close(self) -> None:
        """Closing before the end is what makes the engine abort the request."""
        self._response.close()


class Engines:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=_IDLE_SECONDS, socket_factory=_probing_socket
            ),
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
        )

    async def call(
        self, rank: Rank, method: str, path: str, headers: dict[str, str], body: bytes = b""
    ) -> Reply:
        host = f"[{rank.host}]" if ":" in rank.host else rank.host
        url = f"http://{host}:{rank.port}{path}"
        try:
            return Reply(
                await self._session.request(
                    method, url, headers=headers, data=body, allow_redirects=False
                )
            )
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise EngineUnreachableError(str(error)) from error
        except (aiohttp.ClientError, OSError) as error:
            raise EngineError(repr(error)) from error

    async def close(self) -> None:
        await self._session.close()
