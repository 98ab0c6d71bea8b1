"""HTTP calls to engines."""

import aiohttp

from ascend_runtime.router.errors import EngineError, EngineUnreachableError
from ascend_runtime.router.fleet import Rank


class Reply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response
        self.status = response.status

    async def read_some(self) -> bytes:
        try:
            return await self._response.content.readany()
        except aiohttp.ClientError as error:
            raise EngineError(repr(error)) from error

    async def read_all(self) -> bytes:
        try:
            return await self._response.read()
        except aiohttp.ClientError as error:
            raise EngineError(repr(error)) from error

    def close(self) -> None:
        self._response.close()


class Engines:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            timeout=aiohttp.ClientTimeout(sock_connect=3),
        )

    async def call(
        self, rank: Rank, method: str, path: str, headers: dict[str, str], body: bytes = b""
    ) -> Reply:
        host = f"[{rank.host}]" if ":" in rank.host else rank.host
        headers = {**headers, "Content-Type": "application/json"}
        try:
            url = f"http://{host}:{rank.port}{path}"
            return Reply(await self._session.request(method, url, headers=headers, data=body))
        except aiohttp.ClientConnectorError as error:
            raise EngineUnreachableError(repr(error)) from error
        except aiohttp.ClientError as error:
            raise EngineError(repr(error)) from error

    async def close(self) -> None:
        await self._session.close()
