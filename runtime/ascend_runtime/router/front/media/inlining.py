"""Replaces each media URL of a request with a `data:` URL, within the router's limits."""

import asyncio
import base64
from collections import defaultdict
from collections.abc import Callable

from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.front.media.download import Downloader
from ascend_runtime.router.front.media.parts import Reference
from ascend_runtime.router.settings import Settings, limit_field

# vLLM takes 999 items of one kind in a prompt.
_MOST_URLS = 1000
_AT_ONCE = 8


class MediaInliner:
    """Fetches the media of one router's requests."""

    def __init__(self, settings: Settings, downloader: Downloader) -> None:
        self._settings, self._downloader = settings, downloader

    async def inline(self, found: list[Reference], reserve: Callable[[int], None]) -> None:
        """Change their body in place. `reserve` gets the bytes that it grows by, and may refuse."""
        if len(found) > _MOST_URLS:
            message = f"The request names over {_MOST_URLS} media URLs. Split it."
            raise RequestError(413, "media_too_large", message)
        seconds = self._settings.media_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._fetch_all(found, reserve)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        except TimeoutError:
            message = (
                f"The request's media did not arrive within {seconds:g} seconds. "
                f"Send it as a data: URL, or raise {limit_field('media_seconds')}."
            )
            raise RequestError(400, "media_timeout", message) from None

    async def _fetch_all(self, found: list[Reference], reserve: Callable[[int], None]) -> None:
        uses: defaultdict[str, list[Reference]] = defaultdict(list)
        for reference in found:
            uses[reference.url].append(reference)
        total, most, turns = 0, self._settings.max_media_bytes, asyncio.Semaphore(_AT_ONCE)

        def count(size: int) -> None:
            nonlocal total
            total += size
            if total > most:
                message = (
                    f"The request's media is over {most} bytes. "
                    f"Name less, or raise {limit_field('max_media_bytes')}."
                )
                raise RequestError(413, "media_too_large", message)
            reserve(size * 4 // 3)

        async def fetch(url: str, places: list[Reference]) -> None:
            async with turns:
                data = await self._downloader.download(url, lambda size: count(size * len(places)))
            encoded = base64.b64encode(data).decode()
            for _, kind, holder, key in places:
                # vLLM tells a format from the bytes, as it does for what it fetches itself.
                holder[key] = f"data:{kind}/octet-stream;base64,{encoded}"

        async with asyncio.TaskGroup() as tasks:
            for url, places in uses.items():
                tasks.create_task(fetch(url, places))
