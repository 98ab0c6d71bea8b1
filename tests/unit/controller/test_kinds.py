"""The table of owned kinds, against what is rendered and what the chart grants."""

import pytest

from ascend_operator.api.spec import Spec
from ascend_operator.controller.kinds import KINDS
from ascend_runtime.kube import path_of
from tests.support.chart import rendered
from tests.unit.controller.rig import SPEC
from tests.unit.plan.rendering import everything

# What the operator does with every owned kind.
VERBS = "get", "list", "watch", "create", "patch", "delete"


def test_chart_grants_the_owned_kinds_and_may_change_no_other():
    granted = {
        (group, resource, verb)
        for role in rendered("ClusterRole")
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }
    owned = {(kind.api_version.rpartition("/")[0], kind.plural) for kind in KINDS.values()}
    assert {(*resource, verb) for resource in owned for verb in VERBS} <= granted
    assert {(group, resource) for group, resource, verb in granted if verb == "delete"} == owned


def test_every_rendered_kind_has_its_row():
    spec = Spec.model_validate(SPEC | {"pool": "a2-gang", "kvPool": {"memoryGiPerDevice": 1}})
    for item in everything(spec):
        assert KINDS[item["kind"]].api_version == item["apiVersion"]


@pytest.mark.parametrize(
    ("kind", "plural"),
    [("Gateway", "gateways"), *((name, kind.plural) for name, kind in KINDS.items())],
)
def test_plurals(kind, plural):
    assert path_of("v1", kind) == f"/api/v1/{plural}"
