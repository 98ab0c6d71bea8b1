"""What Helm makes of the chart."""

import json

import pytest

from ascend_operator.api.site import Site
from ascend_sandbox.sandbox import NAMESPACE
from tests.support.chart import helm_template, rendered


def site(**values):
    return Site.model_validate_json(rendered("ConfigMap", **values)[0]["data"]["site.json"])


def test_defaults_are_those_of_aisctl():
    assert site().model_dump(
        exclude={"hugging_face_endpoint", "model_scope_endpoint"}
    ) == Site().model_dump(exclude_none=True)


def test_registry_reaches_every_image():
    found = site(imageRegistry="registry.example/team/")
    assert all(
        i.startswith("registry.example/team/ascend-")
        for i in (found.operator_image, *found.runtime_images.values())
    )


def test_listed_namespaces_need_no_cluster_role():
    values = {"watchNamespaces": ["a", "b"], "readNodes": False, "deviceReportsNamespace": ""}
    assert rendered("ClusterRole", **values) == []
    assert {role["metadata"]["namespace"] for role in rendered("Role", **values)} == {
        "a",
        "b",
        NAMESPACE,
    }


def test_operator_can_read_no_secret_and_has_no_wildcard():
    rules = [
        rule
        for kind in ("Role", "ClusterRole")
        for role in rendered(kind)
        for rule in role["rules"]
    ]
    assert {"secrets", "*"}.isdisjoint(
        word for rule in rules for part in rule.values() for word in part
    )


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"pools": {"big": {"accelerator": "A4"}}}, "accelerator"),
        ({"pools": {"big": {"accelerator": "A2", "sheduler": "volcano"}}}, "sheduler"),
    ],
)
def test_bad_values_are_refused_by_name(values, named):
    result = helm_template(values)
    assert result.returncode and named in result.stderr


def test_monitoring_is_optional():
    everything = {"podMonitors": True, "alerts": True, "dashboard": True}
    assert rendered("PodMonitor") == rendered("PrometheusRule") == []
    assert len(rendered("PodMonitor", monitoring=everything)) == 3
    assert rendered("PrometheusRule", monitoring=everything)[0]["spec"]["groups"][0]["rules"]
    (dashboard,) = (
        m
        for m in rendered("ConfigMap", monitoring=everything)
        if "grafana_dashboard" in m["metadata"]["labels"]
    )
    assert json.loads(dashboard["data"]["ascend-inference.json"])["panels"]
