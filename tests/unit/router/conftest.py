import pytest_asyncio

from tests.support.router_rig import Rig


@pytest_asyncio.fixture
async def rig():
    async with Rig() as running:
        yield running
