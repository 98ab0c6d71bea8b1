"""What a service keeps through bad edits, rollbacks, lost objects and objects that are not its."""

import copy

import pytest

from ascend_operator.api.base import ROLE_KIND
from ascend_operator.api.site import Site
from ascend_operator.controller import reconciler
from ascend_runtime import contract
from tests.unit.controller.rig import SERVICE_PATH, SPEC, Rig
from tests.unit.controller.test_reconciler import running, strip_owners
from tests.unit.plan.services import facts_for

pytestmark = pytest.mark.asyncio
OTHER_MODEL = {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024}
KEYS = {"apiKeySecret": {"name": "keys", "key": "all"}}


def images(rig):
    return {pod["spec"]["containers"][0]["image"] for pod in rig.of_kind("Pod").values()}


def reason(rig, kind="Accepted"):
    return rig.status.condition(kind).reason


async def edited(rig, **spec):
    rig.edit(**spec)
    await rig.settle()


@pytest.mark.parametrize("is_from_first_release", [False, True])
async def test_revision_that_served_outlives_many_bad_edits_at_rest(is_from_first_release):
    rig = await running(rollout={"maxSurge": 0})
    good, image = rig.status.revision, images(rig)
    await edited(rig, suspend=True)
    if is_from_first_release:
        status = rig.objects[SERVICE_PATH]["status"]
        del status["servedRevision"], status["replicas"]
    for number in range(7):
        await edited(rig, runtime={"image": f"no-such-image:{number}"})
    rig.restart()
    await edited(rig, suspend=False)
    assert (rig.status.served_revision, rig.status.decode) == (good, "1/1")
    assert image <= images(rig)


async def test_old_engines_that_come_back_by_themselves_stay_behind_the_new_keys():
    rig = await running(decode={"replicas": 2}, rollout={"maxSurge": 0}, kvPool={})
    good, image = rig.status.revision, images(rig)
    await edited(rig, runtime={"image": "no-such-image:1"}, router=KEYS)
    await rig.settle()
    assert (rig.status.decode, images(rig)) == ("2/2", image)
    assert f"so {good} was brought back" in rig.status.condition("RolledOut").message
    assert [name for name, _ in rig.events].count("RolledBack") == 1
    pods = {
        d["metadata"]["name"]: d["spec"]["template"] for d in rig.of_kind("Deployment").values()
    }
    assert contract.API_KEY_FILE in str(pods["chat-router"])
    assert {pods["chat-kv-pool"]["spec"]["containers"][0]["image"]} == image


@pytest.mark.parametrize("router", [{}, KEYS])
async def test_going_back_needs_no_inspection_and_keeps_the_image(router):
    rig = await running()
    first = images(rig)
    rig.restart(Site(runtime_images={"A2": "ascend-runtime:9-a2"}))
    await edited(rig, model=OTHER_MODEL)
    await rig.settle()
    assert images(rig) == {"ascend-runtime:9-a2"}
    rig.unreadable = "the hub is down"
    await edited(rig, model=SPEC["model"], router=router)
    assert rig.status.condition("Accepted").status == "True"
    assert images(rig) == first


async def test_an_added_hub_adapter_is_pinned_and_the_model_stays_at_its_commit():
    model, first, second = {"uri": "hf://Qwen/Qwen3-8B", "maxLength": 4096}, "a" * 40, "b" * 40
    rig = Rig(SPEC | {"model": model})
    rig.facts = {"commit": first}
    await rig.settle()
    rig.facts = {"commit": second}
    await edited(rig, model=model | {"adapters": [{"name": "sql", "uri": "hf://org/sql"}]})
    await rig.settle()
    (pod,) = (pod["spec"] for pod in rig.of_kind("Pod").values())
    assert pod["initContainers"][-1]["args"] == ["download", f"hf://org/sql@{second}"]
    assert f"--revision={first}" in pod["containers"][0]["args"]


async def test_scaling_and_suspending_act_while_the_model_is_unreadable():
    rig = await running(decode={"replicas": 2})
    rig.unreadable = "no such folder"
    await edited(rig, model=OTHER_MODEL, decode={"replicas": 1})
    assert (reason(rig), rig.status.decode) == ("InspectionFailed", "2/2")
    await edited(rig, decode={"replicas": 3})
    assert rig.status.decode == "3/3"
    await edited(rig, suspend=True, model=OTHER_MODEL | {"maxLength": 512})
    assert (reason(rig), rig.status.instances) == ("InspectionFailed", [])


@pytest.mark.parametrize("has_run", [False, True])
async def test_an_edit_reads_a_corrected_model_again(has_run):
    rig = await running() if has_run else Rig()
    await edited(rig, model=SPEC["model"] | {"maxLength": 50000})
    assert reason(rig) == "Refused"
    rig.facts = {"shape": facts_for(SPEC).shape.model_copy(update={"positions": 50000})}
    await edited(rig, router={"replicas": 2})
    assert rig.status.condition("Accepted").status == "True"


async def test_a_mistaken_count_is_corrected_after_one_batch():
    rig = await running()
    rig.edit(decode={"replicas": 200})
    assert await rig.reconcile() == 0
    assert len(rig.of_kind("Pod")) == 33
    await edited(rig, decode={"replicas": 2})
    assert sum(method == "POST" for method, _ in rig.writes) == 32
    assert len(rig.of_kind("Pod")) == 2


@pytest.mark.parametrize(("count", "suspend"), [(0, False), (4, True)])
async def test_a_deleted_role_returns_with_its_count(count, suspend):
    rig = await running()
    ((path, role),) = rig.of_kind(ROLE_KIND).items()
    rig.store(path, role | {"spec": {"replicas": count}})
    await edited(rig, suspend=suspend)
    await rig.delete(path)
    rig.restart()
    await rig.settle()
    assert rig.objects[path]["spec"] == {"replicas": count}


@pytest.mark.parametrize("decode", [{}, {"autoscale": {"max": 4}}])
@pytest.mark.parametrize("late", [["1"], ["0", "1"]])
async def test_a_pod_that_a_restore_brings_late_is_adopted(monkeypatch, late, decode):
    monkeypatch.setattr(reconciler, "RESTORE_SECONDS", 0)
    rig = await running(decode={"replicas": 2})
    await edited(rig, decode=decode, timeouts={"drainSeconds": 1})
    await rig.settle()
    pods = {path: pod["metadata"]["uid"] for path, pod in rig.of_kind("Pod").items()}
    strip_owners(rig)
    held_back = {path: rig.objects.pop(path) for path in [list(pods)[int(n)] for n in late]}
    del rig.objects[next(iter(rig.of_kind(ROLE_KIND)))]
    rig.restart()
    await rig.reconcile(2)
    for path, pod in held_back.items():
        rig.store(path, pod)
    await rig.settle()
    assert {path: pod["metadata"]["uid"] for path, pod in rig.of_kind("Pod").items()} == pods
    assert all(pod["metadata"]["ownerReferences"] for pod in rig.of_kind("Pod").values())
    assert rig.status.decode == "2/2"


@pytest.mark.parametrize("data", [{"format": 1}, ["format"], 7, "empty role"])
async def test_a_malformed_object_is_named_and_stops_nothing(data):
    rig = await running()
    ((path, ours),) = rig.of_kind("ControllerRevision").items()
    if data == "empty role":
        data = copy.deepcopy(ours["data"])
        data["roles"]["decode"]["meaning"] = {"pool": "a2"}
    metadata = {key: ours["metadata"][key] for key in ("namespace", "labels")} | {"name": "odd"}
    rig.store(f"{path}-odd", ours | {"metadata": metadata, "data": data})
    ((pod_path, pod),) = rig.of_kind("Pod").items()
    pod["metadata"]["annotations"][contract.INSTANCE_SIZE_ANNOTATION] = "9" * 5000
    rig.store(pod_path, pod)
    rig.restart()
    await edited(rig, decode={"replicas": 2})
    assert rig.status.decode == "2/2"
    assert "ControllerRevision odd" in rig.status.condition("ObjectsReadable").message
    await rig.delete(f"{path}-odd")
    await rig.reconcile()
    assert rig.status.condition("ObjectsReadable") is None


async def test_a_deleted_node_is_the_cause():
    rig = await running()
    ((path, pod),) = rig.of_kind("Pod").items()
    collected = {"type": "DisruptionTarget", "status": "True", "reason": "DeletionByPodGC"}
    rig.store(
        path, pod | {"status": pod["status"] | {"phase": "Failed", "conditions": [collected]}}
    )
    await rig.reconcile()
    assert rig.status.instances[0].last_failure_reason == "NodeLost"
