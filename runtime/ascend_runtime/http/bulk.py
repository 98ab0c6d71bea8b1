"""Spread work on large bodies over the event loop, so that a burst of them pauses no stream."""

import asyncio
from collections import deque
from collections.abc import Callable

# Work on this many bytes or more waits for a turn.
LARGE_BYTES = 65536


class BulkScheduler:
    """Runs one piece of work in each pass of the loop. Sockets are served between passes."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[Callable[[], object]] = deque()

    def call(self, work: Callable[[], object]) -> None:
        if not self._waiting:
            self._loop.call_soon(self._run_next)
        self._waiting.append(work)

    async def wait(self) -> None:
        turn = asyncio.Event()
        self.call(turn.set)
        await turn.wait()

    def _run_next(self) -> None:
        work = self._waiting.popleft()
        if self._waiting:
            self._loop.call_soon(self._run_next)
        work()
