import pytest

from tests.support.valkey import Valkey


@pytest.fixture
def valkey():
    with Valkey("--requirepass", "secret") as server:
        yield server
