"""`aisctl wait` outlasts an inspection that fails only at first."""

import argparse
import itertools
from unittest.mock import AsyncMock

import pytest

from ascend_operator.api.base import SERVICE_KIND
from ascend_operator.cli.commands import wait
from ascend_operator.cli.errors import CommandError

pytestmark = pytest.mark.asyncio
UNREADABLE = [("Accepted", "Unknown", "InspectionFailed")]
SERVING = [
    ("Accepted", "True", "Accepted"),
    ("Ready", "True", "Serving"),
    ("Progressing", "False", "Complete"),
]


async def follow(monkeypatch, states):
    """Each look at the service takes ten seconds of a clock that the test controls."""
    clock = argparse.Namespace(now=0, monotonic=lambda: clock.now)

    async def find(_path):
        clock.now += 10
        found = [dict(zip(("type", "status", "reason"), c, strict=True)) for c in next(states)]
        metadata = {"name": "chat", "namespace": "default", "generation": 1}
        status = {"observedGeneration": 1, "conditions": found}
        return {"kind": SERVICE_KIND, "metadata": metadata, "status": status}

    monkeypatch.setattr(wait, "time", clock)
    monkeypatch.setattr(wait, "_POLL_SECONDS", 0)
    kube = argparse.Namespace(find=find, items=AsyncMock(return_value=[]))
    return await wait.run(kube, "default", argparse.Namespace(name="chat", timeout=None))


async def test_a_claim_that_comes_a_moment_later_is_waited_for(monkeypatch):
    assert await follow(monkeypatch, iter([UNREADABLE] * 3 + [SERVING])) == 0


async def test_a_model_that_stays_unreadable_ends_the_wait(monkeypatch):
    with pytest.raises(CommandError, match="InspectionFailed"):
        await follow(monkeypatch, itertools.repeat(UNREADABLE))
