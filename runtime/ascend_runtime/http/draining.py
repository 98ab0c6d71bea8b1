"""Stop a program without failing the requests that it has."""

import asyncio
import logging
from contextlib import suppress

log = logging.getLogger(__name__)


class RunningRequests:
    """A handler keeps its task in `tasks` while it runs."""

    def __init__(self) -> None:
        self.tasks: set[asyncio.Task[object] | None] = set()
        # It tells a handler that the drain has cancelled it, and that its client is still there.
        self.are_interrupted = False

    async def drain(self, port: asyncio.Server, linger_seconds: float, seconds: float) -> None:
        """Accept until the Service has let go, wait for what runs, and cancel what is left."""
        log.info("Stopping: new requests are accepted for %g more seconds", linger_seconds)
        await asyncio.sleep(linger_seconds)
        port.close()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._until_idle(), seconds)
        self.are_interrupted = True
        for task in filter(None, self.tasks):
            log.warning("The time for draining is over: ending a request with an error")
            task.cancel()
        await self._until_idle()

    async def _until_idle(self) -> None:
        while self.tasks:
            await asyncio.sleep(0.02)
