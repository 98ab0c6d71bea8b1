import asyncio
import time

import pytest
import pytest_asyncio

from tests.support.router_rig import Rig


@pytest_asyncio.fixture
async def rig():
    async with Rig() as running:
        yield running


class Clock:
    """Moves the time of the router, and of the event loop, on by more than a test could wait."""

    def __init__(self):
        self.skipped, self._real = 0, time.monotonic

    def __call__(self):
        return self._real() + self.skipped

    async def skip(self, seconds):
        self.skipped += seconds
        # A timer that is now due runs in the next pass, and its task in the one after.
        for _ in range(3):
            await asyncio.sleep(0)

    async def skip_until(self, awaitable, step):
        """Let time pass in steps, between which the sockets are served."""
        waiting = asyncio.ensure_future(awaitable)
        while not (await asyncio.wait([waiting], timeout=0.02))[0]:
            await self.skip(step)
        return waiting.result()


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(time, "monotonic", skipping := Clock())
    return skipping
