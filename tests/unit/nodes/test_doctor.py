"""What `aisctl doctor` makes of clusters that the sandbox cannot be.

tests/cluster/test_mindcluster.py runs it against a real API server.
"""

from dataclasses import replace

import pytest

from ascend_operator.api.site import Site
from ascend_operator.cli.commands.doctor import checks
from ascend_operator.cli.commands.doctor import nodes as doctor_nodes
from ascend_operator.cli.commands.doctor.survey import Survey, Volcano
from ascend_operator.cli.commands.doctor.values import Proposal
from ascend_operator.facts import device_plugin, pools
from tests.unit.nodes.test_device_plugin import daemon_set

CHIP, MEMORY = pools.CHIP_NAME_LABEL, doctor_nodes.MEMORY_LABEL
VOLCANO = Volcano("volcano-system/volcano-scheduler", True, (26, 1), True)


def node(name, labels, devices=8, resource="huawei.com/Ascend910", usable=None, size=None, **spec):
    capacity = {"cpu": "192", "memory": "2Ti", resource: str(devices), **(size or {})}
    status = {
        "capacity": capacity,
        "allocatable": capacity | ({} if usable is None else {resource: str(usable)}),
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    labels = {"workerselector": "dls-worker-node", **labels}
    return {"metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def plugins(arguments="-volcanoType=true", wanted=1, ready=1):
    status = {"desiredNumberScheduled": wanted, "numberReady": ready}
    return device_plugin.find([daemon_set(arguments) | {"status": status}])


def examine(*nodes, **changes):
    usual = Survey(
        "v1.34.3", list(nodes) or [node("a", {CHIP: "910B3"})], True, plugins(), [VOLCANO]
    )
    survey = replace(usual, **changes)
    found = doctor_nodes.npu_nodes(survey.nodes)
    proposal = Proposal(survey, found)
    problems = [*checks.problems(survey, found, proposal.values), *proposal.problems]
    return proposal, [f"{p.severity}: {p.message} {p.fix}" for p in problems]


def test_each_kind_of_node_gets_a_pool_that_holds_it_and_no_other():
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("npu", "node.kubernetes.io/x")]
    nodes = [
        node("big-0", {CHIP: "910B3", MEMORY: "64G"}),
        node("big-1", {CHIP: "910B4", MEMORY: "64G"}),
        node("small", {CHIP: "910B4", MEMORY: "32G"}, size={"cpu": "16", "memory": "96Gi"}),
        node("box", {CHIP: "910B2C", MEMORY: "64G"}, 16, taints=taints),
        node("a3", {CHIP: "Ascend910"}, 16),
        node("duo", {"accelerator": "huawei-Ascend310P"}, 4, "huawei.com/Ascend310P"),
    ]
    proposal, problems = examine(*nodes)
    assert problems == []
    site, labels = (
        Site.model_validate(proposal.values),
        {n["metadata"]["name"]: n["metadata"]["labels"] for n in nodes},
    )
    made = {name: pools.named(name, pool.accelerator, site) for name, pool in site.pools.items()}
    assert {
        name: [key for key in labels if pool.selects(labels[key])] for name, pool in made.items()
    } == {
        "a2": ["big-0", "big-1"],
        "a2-2": ["small"],
        "a2-3": ["box"],
        "a3": ["a3"],
        "310p": ["duo"],
    }
    small, box = made["a2-2"], made["a2-3"]
    assert (small.device_memory_gi, small.cpu_per_device, small.memory_gi_per_device) == (
        32,
        1.8,
        9,
    )
    assert (box.devices_per_node, box.policy) == (16, "chip8-node16")
    assert box.tolerations == [{"key": "npu", "operator": "Exists", "effect": "NoSchedule"}]
    assert proposal.values["pools"]["a3"] == {"accelerator": "A3"}


def test_another_vendors_plugin_and_resource_name():
    cloud = node("a", {CHIP: "910B4"}, resource="huawei.com/ascend-1980")
    proposal, (problem,) = examine(cloud, plugins=[], schedulers=[], has_pod_groups=False)
    pool = {"accelerator": "A2", "resourceName": "huawei.com/ascend-1980"}
    assert proposal.values == {"scheduler": "default", "pools": {"a2": pool}}
    assert problem.startswith("warning: No DaemonSet is MindCluster's device plugin")


A2 = {CHIP: "910B3"}
A3 = [node(name, {CHIP: "Ascend910"}, 16) for name in "ab"]
A5 = node("a", {"accelerator": "huawei-npu"}, resource="huawei.com/npu")
RESTRICTED = {"name": "team", "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}


@pytest.mark.parametrize(
    ("nodes", "changes", "severity", "words"),
    [
        ([], {"kubernetes": "v1.28.15-r0-cce"}, "error", "Upgrade it to 1.29"),
        ([], {"has_pod_groups": False}, "error", "the PodGroup CRD is missing"),
        ([], {"schedulers": []}, "error", "its scheduler is missing"),
        ([], {"schedulers": [replace(VOLCANO, is_ready=False)]}, "error", "has no ready pod"),
        ([], {"schedulers": [replace(VOLCANO, has_ascend_plugin=False)]}, "error", "volcano-npu"),
        ([], {"schedulers": [replace(VOLCANO, release=(7, 2))]}, "error", "Upgrade it to 7.3"),
        ([], {"plugins": plugins(wanted=0, ready=0)}, "error", "workerselector=dls-worker-node"),
        ([], {"plugins": plugins(wanted=3, ready=2)}, "warning", "ready on 2 of 3"),
        ([], {"plugins": plugins("-shareDevCount=4")}, "error", "Remove its -shareDevCount"),
        (A3[:1], {"plugins": plugins("")}, "warning", "two devices of an A3 card"),
        (A3, {}, "warning", "a, b name no superpod"),
        ([A5], {}, "warning", "Check that chip8-node8"),
        ([node("a", A2, usable=7)], {}, "warning", "a (7 of 8)"),
        ([node("a", A2), node("b", A2, 0)], {}, "warning", "offer no devices: b"),
        ([node("a", A2), node("b", A2, unschedulable=True)], {}, "warning", "not ready: b"),
        ([node("a", A2), node("b", {CHIP: "910ProB"})], {}, "warning", "supported chip on b"),
        ([node("cpu", {}, 0)], {}, "error", "No ready node has an allocatable device"),
        ([node("a", A2, podCIDR="fd00::/64")], {}, "error", "IPv6 address first on a"),
        ([], {"namespace": {"metadata": RESTRICTED}}, "warning", "namespace team pod-security"),
        ([], {"installed": {"n/o": "{}"}}, "error", "Pool a2 of the installed operator does not"),
        ([], {"installed": {"n/o": "{}"}}, "error", "run aisctl restart on those"),
        ([], {"installed": {"n/o": '{"later": 1}'}}, "warning", "are not of this release"),
        (
            [node("a", {CHIP: "910B2C"}, 16)],
            {"installed": {"n/o": '{"scheduler": "volcano"}'}},
            "error",
            "No pool of the installed operator holds a",
        ),
    ],
)
def test_each_problem_is_named_with_its_fix(nodes, changes, severity, words):
    (problem,) = examine(*nodes, **changes)[1]
    assert problem.startswith(severity) and words in problem


def test_nodes_that_no_label_tells_apart_pass_once_the_printed_commands_have_run():
    nodes = [node("a", A2), node("b", A2, 4)]
    for problem in examine(*nodes)[1]:
        name, label = problem.partition("kubectl label node ")[2].split()
        (labelled,) = (item for item in nodes if item["metadata"]["name"] == name)
        labelled["metadata"]["labels"].update([label.split("=")])
    proposal, problems = examine(*nodes)
    assert problems == []
    for name, pool in proposal.values["pools"].items():
        assert pool["nodeSelector"] == {"ascend-inference.dev/pool": name}
