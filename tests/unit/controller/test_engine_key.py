"""The Secret that the operator can create and never read, and pods that started without it."""

import pytest

from ascend_runtime import contract
from tests.unit.controller.rig import SPEC, Rig

pytestmark = pytest.mark.asyncio
WITH_TOKEN = SPEC | {
    "decode": {"env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}]}
}


async def with_a_released_pod(spec=SPEC):
    rig = Rig(spec)
    await rig.settle()
    assert rig.status.condition("EnginesGuarded") is None
    ((path, pod),) = rig.of_kind("Pod").items()
    del pod["metadata"]["annotations"][contract.GUARDED_ANNOTATION]
    rig.store(path, pod)
    await rig.settle()
    return rig, path, pod


async def test_the_key_is_made_once_and_again_only_if_it_is_gone():
    rig = Rig()
    await rig.settle()
    first = rig.secrets["chat-engine-key"]
    assert first["metadata"]["ownerReferences"][0]["name"] == "chat"
    rig.restart()
    rig.edit(decode={"replicas": 2})
    await rig.settle()
    assert rig.secrets.pop("chat-engine-key") is first
    rig.edit(decode={"replicas": 3})
    await rig.settle()
    assert rig.secrets["chat-engine-key"]["stringData"] != first["stringData"]


async def test_running_pods_are_made_to_read_a_key_that_was_made_anew():
    rig = Rig()
    await rig.settle()
    (running,) = rig.of_kind("Pod")
    for replicas, is_deleted in ((2, False), (3, True)):
        if is_deleted:
            rig.secrets.clear()
        rig.writes.clear()
        rig.edit(decode={"replicas": replicas})
        await rig.reconcile()
        pod_writes = [write for write in rig.writes if write[1].startswith("pods/")]
        assert (pod_writes[0] == ("PATCH", running.partition("/default/")[2])) == is_deleted
        await rig.settle()


async def test_status_names_an_instance_without_the_key_until_it_is_replaced():
    rig, path, _ = await with_a_released_pod()
    lacking = rig.status.condition("EnginesGuarded")
    assert (lacking.status, "decode-0" in lacking.message) == ("False", True)
    assert list(rig.of_kind("Pod")) == [path]
    await rig.delete(path)
    await rig.settle()
    assert rig.status.condition("EnginesGuarded") is None


@pytest.mark.parametrize(("spec", "is_kept"), [(SPEC, True), (WITH_TOKEN, False)])
async def test_a_log_that_no_guard_has_redacted_is_kept_only_if_it_holds_no_secret(spec, is_kept):
    rig, path, pod = await with_a_released_pod(spec)
    pod["status"] = {"containerStatuses": [{"state": {"terminated": {"exitCode": 1}}}]}
    rig.store(path, pod)
    await rig.settle()
    (kept,) = rig.of_kind("ConfigMap").values()
    assert ("last words" in kept["data"]["chat-decode-0-e1-0"]) == is_kept


async def test_no_engine_asks_for_the_key_while_a_released_router_still_serves():
    rig = Rig()
    await rig.settle()
    labels = {contract.SERVICE_LABEL: "chat", contract.ROLE_LABEL: "router"}
    metadata = {"name": "old-router", "namespace": "default", "labels": labels}
    spec = {"containers": [{"image": "ascend-operator:0.1.0"}]}
    rig.store("/pods/old-router", {"kind": "Pod", "metadata": metadata, "spec": spec})
    await rig.settle()
    rig.edit(decode={"replicas": 2})
    await rig.settle()
    assert "no key: decode-1." in rig.status.condition("EnginesGuarded").message
