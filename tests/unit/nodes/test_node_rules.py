"""The rules on privileged pods and Volcano's policies."""

import itertools

import pytest

from ascend_operator.admission.rules import nodes, parallelism
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts.volcano import POLICIES
from ascend_operator.plan.resolved import ResolvedService
from ascend_sandbox.cluster.mindcluster import volcano
from tests.unit.admission.builders import rules, spec
from tests.unit.plan import rendering

PRIVILEGED = "podTemplate: {spec: {containers: [{name: %s, securityContext: {privileged: true}}]}}"
ENGINE, SIDECAR = PRIVILEGED % "engine", PRIVILEGED % "agent, image: a"
EXPERTS = "parallelism: {data: 32, expert: true}"


def findings(changes, accelerator="A2", **pool):
    site = Site.model_validate(
        {"pools": {accelerator.lower(): {"accelerator": accelerator, **pool}}}
    )
    parsed = Spec.model_validate(spec(f"accelerator: {accelerator}, {changes}"))
    service = ResolvedService.of("chat", parsed, site, None)
    layouts = (parallelism.check_layout(service, role) for role in service.roles.values())
    return [*nodes.check(service), *itertools.chain(*layouts)]


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        (f"decode: {{{ENGINE}}}", "spec.decode.podTemplate"),
        (f"prefill: {{parallelism: {{tensor: 4}}, {ENGINE}}}", "spec.prefill.podTemplate"),
        (f"ffn: {{{ENGINE}}}", "spec.ffn.podTemplate"),
        (f"decode: {{parallelism: {{tensor: 8}}, {ENGINE}}}", None),
        (f"decode: {{{SIDECAR}}}", None),
    ],
)
def test_a_privileged_engine_needs_a_whole_node(changes, field):
    found = [f.field for f in findings(changes) if f.rule == "privileged-part-of-node"]
    assert found == ([f"{field}.spec.containers[0].securityContext.privileged"] if field else [])


@pytest.mark.parametrize(
    ("accelerator", "policy", "fix"),
    [
        ("A5", None, "such as chip8-node8"),
        ("A3", "chip2-node16sp", "Write chip2-node16-sp."),
        ("A5", "chip8-node8", None),
        ("A3", None, None),
        ("310P", None, None),
    ],
)
def test_volcano_needs_a_policy_that_it_knows(accelerator, policy, fix):
    found = findings("decode: {}", accelerator, scheduler="volcano", policy=policy)
    fixes = [finding.fix for finding in found if finding.rule == "volcano-policy"]
    assert [fix in text for text in fixes] == [True] * bool(fix)
    assert "volcano-policy" not in rules(findings("decode: {}", accelerator, policy=policy))


@pytest.mark.parametrize(
    ("policy", "devices", "changes", "accepted"),
    [
        ("chip8-node16", 16, "decode: {parallelism: {tensor: 16}}", True),
        ("chip8-node16", 16, "decode: {parallelism: {pipeline: 9}}", False),
        ("chip8-node16", 16, "ffn: {}", True),
        ("chip4-node4", 4, "decode: {parallelism: {pipeline: 3}}", False),
        ("chip2-node8", 8, "ffn: {}", False),
        ("chip8-node8-sp", 8, "decode: {parallelism: {pipeline: 3}}", True),
        ("chip8-node8-sp", 8, "ffn: {}", False),
    ],
)
def test_each_policy_has_its_pod_sizes(policy, devices, changes, accepted):
    found = findings(changes, scheduler="volcano", policy=policy, devicesPerNode=devices)
    assert ("pod-size" not in rules(found)) == accepted


@pytest.mark.parametrize("policy", ["chip8-node8", "chip2-node16", "chip2-node16-sp"])
@pytest.mark.parametrize("pods", [1, 2])
def test_pod_sizes_are_those_that_the_sandboxs_scheduler_takes(policy, pods):
    sizes = POLICIES[policy].alone if pods == 1 else POLICIES[policy].together
    for devices in range(1, 18):
        annotations = {"huawei.com/schedule_policy": policy, "sp-block": str(devices * pods)}
        refusal = volcano.why_invalid(annotations, devices, pods, devices * pods)
        assert (refusal is None) == (devices in sizes)


def test_the_multilevel_policy_takes_whole_nodes_and_is_told_how_many():
    pool = {"scheduler": "volcano", "policy": "multilevel"}
    assert rules(findings("decode: {parallelism: {tensor: 4}}", **pool)) == {"pod-size"}
    assert not findings(f"decode: {{{EXPERTS}}}", **pool)
    site = Site.model_validate({"pools": {"a2": {"accelerator": "A2", **pool}}})
    objects = rendering.everything(Spec.model_validate(spec(f"decode: {{{EXPERTS}}}")), site=site)
    (gang,) = (item for item in objects if item["kind"] == "PodGroup")
    assert gang["metadata"]["annotations"]["huawei.com/affinity-config"] == "level1=4"
