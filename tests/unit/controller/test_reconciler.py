"""Whole reconciliations: their writes, their order, and what a lagging cache does to them."""

import json

import pytest

from ascend_operator.api.base import API_VERSION, ROLE_KIND
from ascend_operator.api.site import Site
from ascend_operator.controller import reconciler
from ascend_operator.lifecycle import capacity
from ascend_operator.lifecycle.devices import Fault
from ascend_runtime.kube import ApiError, path_of
from tests.unit.controller.rig import SERVICE_PATH, SPEC, Rig

pytestmark = pytest.mark.asyncio
PODS = "/api/v1/namespaces/default/pods"


async def running(**changes):
    rig = Rig(SPEC | changes)
    await rig.settle()
    assert {record.phase for record in rig.status.instances} == {"Ready"}
    rig.writes.clear()
    return rig


def written(rig):
    return [path for _, path in rig.writes]


async def test_status_is_recorded_before_pods_are_made_and_each_object_is_written_once():
    rig = Rig(SPEC | {"prefill": {"replicas": 2}, "decode": {"replicas": 3}})
    await rig.settle()
    first_pod = written(rig).index("pods/chat-prefill-0-e1-0")
    assert written(rig)[:first_pod].count("ascendinferenceservices/chat/status") == 2
    others = [write for write in rig.writes if not write[1].endswith("/status")]
    assert len(others) == len(set(others))


async def loading(**changes):
    """A new service whose engines are not ready, and the writes since its model was read."""
    rig = Rig(SPEC | changes)
    await rig.reconcile()
    ((path, inspection),) = rig.of_kind("Pod").items()
    rig.run(path, inspection)
    rig.writes.clear()
    await rig.reconcile(4)
    return rig


def role_status(rig, role):
    return rig.objects[path_of(API_VERSION, ROLE_KIND, "default", f"chat-{role}")].get("status")


async def test_a_role_whose_count_the_manifest_sets_has_a_status_from_its_first_ready_instance():
    rig = await loading(prefill={"replicas": 2}, decode={"replicas": 3})
    assert len(rig.writes) + len(rig.events) + rig.secrets_offered == 23
    assert role_status(rig, "prefill") is role_status(rig, "decode") is None
    await rig.settle()
    assert role_status(rig, "decode").items() > {"replicas": 3, "readyReplicas": 3}.items()
    for path in rig.of_kind("Pod"):
        await rig.delete(path)
    await rig.reconcile()
    assert role_status(rig, "decode")["readyReplicas"] == 0


async def test_a_role_that_an_outside_autoscaler_may_scale_has_its_selector_at_once():
    rig = await loading(prefill={}, decode={"replicas": 3})
    assert "role=prefill" in role_status(rig, "prefill")["selector"]
    rig.edit(decode={"replicas": None})
    await rig.reconcile()
    assert role_status(rig, "decode").items() > {"replicas": 3, "readyReplicas": 0}.items()


async def test_nothing_is_written_at_rest_even_by_a_new_operator():
    rig = await running()
    await rig.reconcile()
    rig.restart()
    assert await rig.reconcile() is None
    assert rig.writes == []


async def test_no_write_is_repeated_while_the_watches_lag():
    rig = await running()
    rig.edit(decode={"replicas": 3}, router={"replicas": 2})
    rig.lagging = True
    await rig.reconcile(3)
    assert len(rig.writes) == len(set(rig.writes)) == 7


async def test_nothing_is_done_on_a_stale_status():
    rig = await running()
    rig.edit(decode={"replicas": 2})
    rig.lagging = True
    rig.edit(decode={"replicas": 1})
    with pytest.raises(ApiError, match="conflict"):
        await rig.reconcile()
    assert len(rig.of_kind("Pod")) == 1


async def test_new_helm_values_reach_policies_and_routers_and_no_engine():
    rig = await running()
    rig.restart(Site(operator_image="new:1", engine_peers=[{"namespaceSelector": {}}]))
    await rig.reconcile()
    assert {path for path in written(rig) if "/status" not in path} == {
        "networkpolicies/chat-pods",
        "networkpolicies/chat-router",
        "deployments/chat-router",
    }
    rig.restart(Site(network_policy=False))
    await rig.reconcile()
    assert rig.of_kind("NetworkPolicy") == {}


@pytest.mark.parametrize(
    ("error", "words"),
    [(ApiError(500, "failed calling webhook"), "failed calling"), (TimeoutError(), "no answer")],
)
async def test_refusal_is_tried_once_for_a_role_and_reaches_status_and_one_event(error, words):
    rig = await running()
    rig.refusals["/pods/"] = error
    rig.edit(decode={"replicas": 50})
    await rig.reconcile(3)
    assert sum(path.startswith("pods/") for path in written(rig)) == 3
    assert words in rig.status.condition("Progressing").message
    assert [reason for reason, message in rig.events if words in message] == [
        "PodBlocked",
        "Stalled",
    ]
    rig.refusals.clear()
    await rig.settle()
    assert rig.status.decode == "50/50"


async def test_refused_object_holds_up_no_other():
    rig = await running()
    rig.refusals["/services/chat"] = ApiError(422, "loadBalancerClass may not change")
    rig.edit(router={"replicas": 2, "service": {"port": 80}}, decode={"replicas": 2})
    await rig.settle()
    (router,) = rig.of_kind("Deployment").values()
    assert (router["spec"]["replicas"], rig.status.decode) == (2, "2/2")
    assert "loadBalancerClass" in rig.status.condition("RolledOut").message


async def test_a_refused_role_reaches_status_and_its_binding_is_not_tried():
    rig = Rig()
    rig.refusals["/roles/"] = ApiError(403, "exceeded quota")
    await rig.settle()
    assert "Role chat-router was refused" in rig.status.condition("RolledOut").message
    assert "rolebindings/chat-router" not in written(rig)
    rig.refusals.clear()
    await rig.settle()
    assert len(rig.of_kind("RoleBinding")) == 1


async def test_a_new_revision_is_in_force_before_the_watch_has_shown_it():
    rig = Rig()
    await rig.reconcile()
    rig.run(*next(iter(rig.of_kind("Pod").items())))
    rig.lagging = True
    await rig.reconcile(3)
    assert rig.status.condition("Accepted").status == "True"
    assert "services/chat" in written(rig)
    assert len([path for path in written(rig) if path.startswith("controllerrevisions/")]) == 1


async def test_revision_that_the_server_refuses_reaches_status_and_events():
    rig = Rig()
    rig.refusals["/controllerrevisions/"] = ApiError(500, "etcdserver: request is too large")
    await rig.settle()
    assert "too large" in rig.status.condition("Accepted").message
    assert "too large" in dict(rig.events)["RevisionRefused"]


def strip_owners(rig):
    for path, item in rig.objects.items():
        item["metadata"].pop("ownerReferences", None)
        if path == SERVICE_PATH:
            del item["status"]


async def test_restore_is_given_time_to_finish():
    rig = await running()
    strip_owners(rig)
    rig.restart()
    assert await rig.reconcile()
    assert rig.writes == []


async def test_restore_waits_for_pods_that_the_cache_has_yet_to_see(monkeypatch):
    monkeypatch.setattr(reconciler, "RESTORE_SECONDS", 0)
    rig = await running(decode={"replicas": 2})
    strip_owners(rig)
    rig.restart()
    late = rig.objects[f"{PODS}/chat-decode-1-e2-0"]
    rig.show(late, deleted=True)
    await rig.reconcile()
    assert rig.writes == []
    rig.show(late)
    await rig.settle()
    assert rig.status.decode == "2/2"
    assert {method for method, path in rig.writes if path.startswith("pods/")} == {"PATCH"}


async def test_restore_with_a_refused_edit_goes_on_serving_and_keeps_its_scale(monkeypatch):
    monkeypatch.setattr(reconciler, "RESTORE_SECONDS", 0)
    rig = await running(decode={"replicas": 2})
    rig.edit(decode={"parallelism": {"tensor": 7}})
    strip_owners(rig)
    rig.restart()
    await rig.settle()
    assert (rig.status.condition("Accepted").reason, rig.status.decode) == ("Refused", "2/2")
    assert all(method != "DELETE" for method, _ in rig.writes)


async def test_nothing_is_adopted_back_from_a_deletion_that_the_cache_has_yet_to_see():
    rig = await running()
    for kind in ("Pod", "Service", ROLE_KIND):
        for item in rig.of_kind(kind).values():
            del item["metadata"]["ownerReferences"]
            rig.show(item)
    rig.objects[SERVICE_PATH]["metadata"]["deletionTimestamp"] = "2026-01-01T00:00:00Z"
    with pytest.raises(ApiError, match="being deleted"):
        await rig.reconcile()
    assert rig.writes == []


async def test_a_users_own_object_with_our_label_is_left_alone():
    rig = await running()
    path, ours = next(iter(rig.of_kind("Service").items()))
    theirs = {key: ours["metadata"][key] for key in ("namespace", "labels", "annotations")}
    rig.store(f"{path}-copy", ours | {"metadata": theirs | {"name": "chat-copy"}})
    await rig.reconcile()
    assert rig.writes == []


async def test_previous_revision_that_no_operator_remembers_is_not_needed():
    rig = await running(decode={"replicas": 3})
    (previous,) = rig.of_kind("ControllerRevision")
    rig.edit(router={"service": {"port": 80}})
    await rig.settle()
    del rig.objects[previous]
    rig.restart()
    await rig.settle()
    assert {(r.revision, r.epoch <= 3) for r in rig.status.instances} == {
        (rig.status.revision, True)
    }


async def test_end_of_a_failed_pods_log_is_kept_before_the_pod_goes():
    rig = await running()
    ((path, pod),) = rig.of_kind("Pod").items()
    pod["status"] = {"containerStatuses": [{"state": {"terminated": {"exitCode": 1}}}]}
    rig.store(path, pod)
    await rig.settle()
    assert written(rig)[1:3] == ["configmaps/chat-decode-0-log", "pods/chat-decode-0-e1-0"]
    (kept,) = rig.of_kind("ConfigMap").values()
    tail = kept["data"]["chat-decode-0-e1-0"]
    assert tail.endswith("last words\n") and len(tail) == 32768


def node(name, devices):
    offer = {"huawei.com/Ascend910": str(devices), "cpu": "192", "memory": "2Ti"}
    return {
        "metadata": {"name": name, "labels": {"accelerator-type": "module-910b-8"}},
        "status": {"capacity": offer, "allocatable": offer},
    }


@pytest.mark.parametrize(("devices", "restarts"), [(8, 1), (16, 0)])
async def test_fault_reaches_a_whole_node_pod_whose_devices_are_not_named(devices, restarts):
    rig = await running(decode={"parallelism": {"tensor": 8}})
    rig.nodes = [node("node", devices)]
    rig.cache.see_faults("node", [Fault("Ascend910-3", "broken", False, False)])
    await rig.reconcile()
    assert rig.status.instances[0].restarts == restarts


async def test_nodes_are_judged_once_for_a_template_however_many_instances_wait(monkeypatch):
    rig = Rig(SPEC | {"decode": {"replicas": 30}})
    await rig.settle()
    unschedulable = {"conditions": [{"type": "PodScheduled", "status": "False"}]}
    for path in rig.of_kind("Pod"):
        await rig.delete(path)
    await rig.reconcile(2)
    for path, pod in rig.of_kind("Pod").items():
        rig.store(path, pod | {"status": unschedulable})
    judged, judge = [], capacity.why_no_node_fits
    monkeypatch.setattr(capacity, "why_no_node_fits", lambda *a: judged.append(a) or judge(*a))
    await rig.reconcile()
    assert {record.reason for record in rig.status.instances} == {"NoNodeFits"}
    assert len(judged) == rig.reads.count("/api/v1/nodes") == 1


async def test_kv_pool_master_stays_until_its_last_engine_has_gone():
    rig = await running(kvPool={"memoryGiPerDevice": 1})
    assert rig.status.condition("KvPoolReady").reason == "MasterNotReady"
    rig.edit(kvPool=None, rollout={"paused": True})
    await rig.settle()
    assert "chat-kv-pool" in json.dumps(list(rig.of_kind("Deployment")))
    rig.edit(rollout={})
    await rig.settle()
    assert len(rig.of_kind("Deployment")) == 1
