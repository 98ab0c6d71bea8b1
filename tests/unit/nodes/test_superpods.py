"""Pods that work only within one superpod are kept there, with no setting."""

import pytest

from ascend_operator.facts.pools import CHIP_NAME_LABEL, SUPERPOD_LABEL
from ascend_runtime import contract
from tests.unit.controller.rig import Rig

pytestmark = pytest.mark.asyncio
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
MODEL = {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024}
EXPERTS = {"parallelism": {"data": 32, "expert": True}}


def node(number, superpod):
    labels = {CHIP_NAME_LABEL: "Ascend910"} | ({SUPERPOD_LABEL: superpod} if superpod else {})
    size = {"huawei.com/Ascend910": "16", "cpu": "640", "memory": "4Ti"}
    metadata = {"name": str(number), "labels": labels}
    return {"metadata": metadata, "status": {"capacity": size, "allocatable": size}}


async def started(roles, superpods):
    rig = Rig({"accelerator": "A3", "model": MODEL, "decode": {}} | roles)
    rig.nodes = [node(*each) for each in enumerate(superpods)]
    await rig.settle()
    assert rig.status.instances, rig.status.conditions
    return rig


@pytest.mark.parametrize(
    ("roles", "superpods", "confined"),
    [
        ({"decode": EXPERTS}, "aab", ["decode", "decode"]),
        ({"decode": EXPERTS}, ["a", "a", None], ["decode", "decode"]),
        ({"decode": EXPERTS}, ["a", None, None], []),
        ({"decode": EXPERTS}, [None, None], []),
        ({"decode": {"parallelism": {"tensor": 16, "pipeline": 2}}}, "aab", []),
        ({"ffn": {"connector": "CAMP2P"}}, "ab", ["decode", "ffn"]),
        ({"ffn": {"connector": "P2P"}}, "ab", []),
    ],
)
async def test_one_superpod_is_required_where_it_is_needed_and_known(roles, superpods, confined):
    rig, found = await started(roles, superpods), []
    for pod in rig.of_kind("Pod").values():
        labels = pod["metadata"]["labels"]
        for term in pod["spec"]["affinity"].get("podAffinity", {}).get(REQUIRED, ()):
            assert term["topologyKey"] == SUPERPOD_LABEL
            epoch = term["labelSelector"]["matchLabels"][contract.EPOCH_LABEL]
            assert epoch == labels[contract.EPOCH_LABEL]
            found.append(labels[contract.ROLE_LABEL])
        # Kubernetes before 1.31 would drop it.
        assert "matchLabelKeys" not in str(pod)
    assert found == confined


async def test_a_group_that_no_superpod_could_hold_says_so():
    rig = await started({"decode": EXPERTS}, "ab")
    for path in rig.of_kind("Pod"):
        await rig.delete(path)
    await rig.reconcile(2)
    unschedulable = {"conditions": [{"type": "PodScheduled", "status": "False"}]}
    for path, pod in rig.of_kind("Pod").items():
        rig.store(path, pod | {"status": unschedulable})
    await rig.reconcile()
    ready = rig.status.condition("Ready")
    assert ready.reason == "NoNodeFits"
    assert "32 of its devices must share a superpod, and the largest has 16" in ready.message
