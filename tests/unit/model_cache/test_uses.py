"""Which entries `aisctl cache` takes to be in use."""

from types import SimpleNamespace

import pytest

from ascend_operator.cli.commands import cache
from tests.unit.controller.rig import SPEC, Rig

pytestmark = pytest.mark.asyncio


@pytest.mark.parametrize("data", [["roles"], {"format": 1, "roles": {"decode": {}}}, {"spec": {}}])
async def test_another_partys_revision_with_our_label_stops_no_listing(data):
    model = {"uri": "hf://Qwen/Qwen3-8B", "maxLength": 4096, "cache": {"hostPath": "/cache"}}
    rig = Rig(SPEC | {"model": model})
    rig.facts = {"commit": "a" * 40}
    await rig.settle()
    (ours,) = rig.of_kind("ControllerRevision").values()

    async def items(path, **_query):
        return [ours | {"data": data}, ours] if path.endswith("/controllerrevisions") else []

    uses = await cache._uses(SimpleNamespace(items=items))
    assert uses.earlier[f"hf://Qwen/Qwen3-8B@{'a' * 40}"] == {"default/chat"}
