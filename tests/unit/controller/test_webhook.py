"""The webhook judges an edit by the engine release that its service keeps."""

import pytest

from ascend_operator.api.site import Site
from ascend_operator.controller import webhook
from tests.unit.controller.rig import SERVICE_PATH, SPEC, Rig

pytestmark = pytest.mark.asyncio
ON_RUNNER_V1 = SPEC | {"runtime": {"modelRunner": "V1"}}


async def test_a_setting_that_the_pin_lacks_does_not_stop_edits_of_a_stored_service():
    rig = Rig(ON_RUNNER_V1)
    rig.restart(Site(runtime_images={"A2": "ascend-runtime:0.1.0-a2"}))
    await rig.settle()
    old = rig.objects[SERVICE_PATH]

    async def answer(old, **spec):
        edited = rig.objects[SERVICE_PATH] | {"spec": ON_RUNNER_V1 | spec}
        return await webhook.respond({"uid": "1", "object": edited, "oldObject": old}, Site(), rig)

    smaller = {"args": ["--max-num-seqs=3"]}
    assert (await answer(old, decode=smaller))["allowed"]
    assert not (await answer(None, decode=smaller))["allowed"]
    assert not (await answer(old, decode={"args": ["--no-such-flag"]}))["allowed"]

    (path,) = rig.of_kind("ControllerRevision")
    del rig.objects[path]
    unjudged = await answer(old, decode=smaller)
    assert unjudged["allowed"] and "cannot be read" in unjudged["warnings"][0]
