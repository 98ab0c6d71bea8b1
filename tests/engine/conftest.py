"""These tests run on the emulated NPU: `aisctl sandbox run -- pytest tests/engine`."""

import os
import sys

import pytest

from ascend_sandbox.npu import settings
from tests.support.oracle import Oracle

os.environ[settings.POISON_VARIABLE] = "1"
os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"


@pytest.fixture(scope="session")
def oracle():
    running = Oracle(sys.executable)
    yield running
    running.close()
