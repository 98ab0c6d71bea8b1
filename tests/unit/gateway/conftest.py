import pytest
import pytest_asyncio

from tests.support.gateway_rig import GatewayRig
from tests.support.valkey import Valkey


@pytest.fixture
def valkey():
    with Valkey("--requirepass", "secret") as server:
        yield server


@pytest_asyncio.fixture
async def rig(tmp_path):
    async with GatewayRig(tmp_path) as running:
        yield running
