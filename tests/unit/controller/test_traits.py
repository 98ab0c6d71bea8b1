"""The routers learn an engine's flags from its pod, also from one that an earlier release made."""

import json

import pytest

from ascend_runtime.router.fleet.traits import TRAITS_ANNOTATION
from tests.unit.controller.rig import SPEC, Rig


@pytest.mark.asyncio
async def test_a_running_pod_gains_what_a_new_one_has_and_is_not_replaced():
    rig = Rig(SPEC | {"prefill": {}, "decode": {"args": ["--max-num-batched-tokens", "1K"]}})
    await rig.settle()
    ((path, pod),) = (item for item in rig.of_kind("Pod").items() if "-decode-" in item[0])
    uid, told = pod["metadata"]["uid"], pod["metadata"]["annotations"].pop(TRAITS_ANNOTATION)
    assert json.loads(told) == {"obstacleToPrompts": "--max-num-batched-tokens=1024"}
    rig.store(path, pod)
    rig.writes.clear()
    await rig.reconcile(2)
    metadata = rig.objects[path]["metadata"]
    assert (metadata["uid"], metadata["annotations"][TRAITS_ANNOTATION]) == (uid, told)
    assert [method for method, at in rig.writes if at.startswith("pods/")] == ["PATCH"]
