"""A rollout gives up no working instance for devices that another waiting pod would take."""

import time

import pytest

from ascend_operator.api.base import SERVICE_KIND
from ascend_operator.controller import lookups, rivals
from ascend_runtime import contract
from tests.unit.controller.test_reconciler import node, running

pytestmark = pytest.mark.asyncio
FULL = "0/1 nodes are available: 1 Insufficient huawei.com/Ascend910."
WAITING = {"conditions": [{"type": "PodScheduled", "status": "False", "message": FULL}]}
RIVAL_PATH = "/api/v1/pods/job"


def rival(resource="huawei.com/Ascend910", count="1", **spec):
    resources = {"requests": {resource: count}, "limits": {resource: count}}
    return {
        "kind": "Pod",
        "metadata": {"name": "job", "namespace": "batch", "uid": "job"},
        "spec": {"containers": [{"resources": resources}], **spec},
        "status": WAITING,
    }


async def edited_beside(pod, monkeypatch):
    """A service on a full node, a minute after an edit. Also gives the path of its old pod."""
    monkeypatch.setattr(lookups, "_EVENT_SECONDS", 0)
    rig = await running()
    (old,) = rig.of_kind("Pod")
    rig.nodes = [node("node", 8)]
    rig.edit(timeouts={"drainSeconds": 1})
    await rig.reconcile(3)
    ((path, new),) = ((path, pod) for path, pod in rig.of_kind("Pod").items() if path != old)
    rig.store(path, new | {"status": WAITING})
    rig.objects[RIVAL_PATH] = pod
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    return rig, old


async def test_the_old_instance_stays_until_the_rival_has_gone(monkeypatch):
    rig, old = await edited_beside(rival(), monkeypatch)
    assert await rig.reconcile(3) <= 15
    assert old in rig.objects
    stalled = rig.status.condition("RolledOut")
    assert (stalled.reason, stalled.message.endswith("pod batch/job")) == ("Stalled", True)
    del rig.objects[RIVAL_PATH]
    await rig.reconcile(3)
    assert old not in rig.objects


@pytest.mark.parametrize(
    "pod",
    [
        rival("huawei.com/Ascend310P"),
        rival(count="16"),
        rival(nodeSelector={"accelerator-type": "module-a3-16"}),
        rival(priority=-1),
    ],
)
async def test_a_pod_that_could_not_take_its_devices_holds_nothing_up(monkeypatch, pod):
    rig, old = await edited_beside(pod, monkeypatch)
    await rig.reconcile(3)
    assert old not in rig.objects


async def test_of_many_waiting_pods_one_of_each_kind_is_kept():
    def of_service(name, role, status=WAITING):
        labels = {
            contract.SERVICE_LABEL: "wide",
            contract.TEMPLATE_LABEL: "a",
            contract.ROLE_LABEL: role,
        }
        metadata = {"name": name, "namespace": "batch", "uid": name, "labels": labels}
        return rival() | {"metadata": metadata, "status": status}

    async def listed():
        yield rival("cpu")
        yield of_service("not-yet-tried", "decode", status={})
        for number in range(500):
            yield of_service(f"decode-{number}", "decode")
            yield of_service(f"ffn-{number}", "ffn")
        for name in ("job-0", "job-1"):
            yield rival() | {"metadata": {"name": name, "namespace": "batch", "uid": name}}

    kept = [each.pod.name for each in await rivals.unplaced_among(listed())]
    assert kept == ["not-yet-tried", "decode-0", "ffn-0", "job-0", "job-1"]


async def test_two_rollouts_that_a_rival_held_up_do_not_wait_for_each_other(monkeypatch):
    rig, old = await edited_beside(rival(), monkeypatch)
    await rig.reconcile(3)
    metadata = {"name": "other", "namespace": "batch"}
    rig.store("/other", {"kind": SERVICE_KIND, "metadata": metadata, "status": rig.status.dump()})
    rig.objects[RIVAL_PATH]["metadata"]["labels"] = {contract.SERVICE_LABEL: "other"}
    await rig.reconcile(3)
    assert old not in rig.objects
