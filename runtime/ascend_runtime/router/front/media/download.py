"""Downloads one URL, and checks the address of every connection that this takes."""

import asyncio
import errno
import os
import socket
import urllib.request
from collections.abc import Callable
from typing import Any

import aiohttp
from yarl import URL

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.front.media import addresses
from ascend_runtime.router.settings import Settings

_MOST_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
_PIECE_BYTES = 65536


def _not_public(url: URL) -> RequestError:
    """A name that does not exist gets the same answer, so that none can be told from another."""
    message = (
        f"Media host {addresses.host_of(url)[:253]!r} has no public address. Send the media as a "
        "data: URL, or list the host in `model.mediaHosts`."
    )
    return RequestError(400, "media_host_not_allowed", message)


def _unavailable(url: URL, why: str) -> RequestError:
    """A URL's path and query may hold a signature, so only its host is named."""
    message = f"The media at {addresses.host_of(url)[:253]!r} cannot be fetched: {why}."
    return RequestError(400, "media_unavailable", message)


def _parsed(text: str, base: URL | None = None) -> URL:
    try:
        url = base.join(URL(text)) if base else URL(text)
        if url.scheme in ("http", "https") and url.raw_host and url.port:
            return url
    except ValueError:
        pass
    what = "leads to an address that is not" if base else "must be a data: URL, or"
    raise RequestError(400, "invalid_media_url", f"A media URL {what} a whole http or https URL.")


def _session(**connector: Any) -> aiohttp.ClientSession:
    """Requests share no cookies, and wait for no connection that another holds."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, **connector),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
    )


class Downloader:
    """Reaches public addresses, and the hosts that the manifest lists."""

    def __init__(self, settings: Settings) -> None:
        # The service's pods, by uid. Their addresses show which ranges the cluster uses.
        self.pods: dict[str, Object] = {}
        self._only = settings.media_domains.split()
        self._listed = [*settings.media_hosts.split(), *self._only]
        self._proxies = urllib.request.getproxies()
        self._checked, self._trusted = _session(socket_factory=self._public_socket), _session()

    async def close(self) -> None:
        await self._checked.close()
        await self._trusted.close()

    def _is_public(self, address: str) -> bool:
        statuses = (pod.get("status", {}) for pod in self.pods.values())
        known = {status.get(field) for status in statuses for field in ("podIP", "hostIP")}
        known.add(os.environ.get("KUBERNETES_SERVICE_HOST"))
        return addresses.is_public(address, filter(None, known))

    def _public_socket(self, target: aiohttp.AddrInfoType) -> socket.socket:
        """This sees the very address that is connected to, whatever a name resolved to before."""
        family, kind, protocol, _, (address, *_) = target
        if not self._is_public(str(address)):
            raise PermissionError(errno.EACCES, "the address is not public")
        return socket.socket(family, kind, protocol)

    async def _check_for_proxy(self, url: URL) -> None:
        """A proxy makes the connection itself, so only what the name means here can be checked."""
        try:
            found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, url.port)
        except OSError:
            raise _not_public(url) from None
        if not all(self._is_public(str(address[0])) for *_, address in found):
            raise _not_public(url)

    async def _get(self, url: URL) -> aiohttp.ClientResponse:
        host, is_listed = addresses.host_of(url), addresses.is_listed(url, self._listed)
        proxy = None if urllib.request.proxy_bypass(host) else self._proxies.get(url.scheme)
        if not is_listed and addresses.is_local_name(host):
            raise _not_public(url)
        if not is_listed and proxy:
            await self._check_for_proxy(url)
        session = self._trusted if is_listed or proxy else self._checked
        try:
            return await session.get(url, allow_redirects=False, proxy=proxy)
        except aiohttp.ClientConnectorError as error:
            is_unknown = isinstance(error, aiohttp.ClientConnectorDNSError)
            if session is self._checked and (is_unknown or error.errno == errno.EACCES):
                raise _not_public(url) from None
            raise

    async def download(self, text: str, count: Callable[[int], None]) -> bytearray:
        """Return the URL's bytes. `count` gets the size of each piece, and may refuse it."""
        url = _parsed(text)
        if self._only and not addresses.is_listed(url, self._listed):
            message = "Name media only on the hosts in this service's `--allowed-media-domains`."
            raise RequestError(400, "media_host_not_allowed", message)
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                async with await self._get(url) as answer:
                    if answer.status in _REDIRECTS and "Location" in answer.headers:
                        url = _parsed(answer.headers["Location"], url)
                        continue
                    if answer.status != 200:
                        raise _unavailable(url, f"it answered {answer.status}")
                    data = bytearray()
                    async for piece in answer.content.iter_chunked(_PIECE_BYTES):
                        count(len(piece))
                        data += piece
                    return data
        except (aiohttp.ClientError, ValueError) as error:
            raise _unavailable(url, type(error).__name__) from None
        raise _unavailable(url, f"it redirects more than {_MOST_REDIRECTS} times")
