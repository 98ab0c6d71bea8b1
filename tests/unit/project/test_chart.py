"""What Helm makes of the chart."""

import base64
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


def test_values_that_an_upgrade_reuses_may_lack_the_newer_ones():
    webhook = dict.fromkeys(("existingSecret", "caBundle", "annotations"))
    assert site(scheduler=None, hubCaBundle=None, webhook=webhook) == site()


def test_an_existing_secret_supplies_the_certificate_and_renders_alike_each_time():
    values = {"webhook": {"existingSecret": "mine", "caBundle": "PEM"}}
    assert helm_template(values).stdout == helm_template(values).stdout
    assert rendered("Secret", **values) == []
    volumes = rendered("Deployment", **values)[0]["spec"]["template"]["spec"]["volumes"]
    assert {"name": "tls", "secret": {"secretName": "mine"}} in volumes
    (hook,) = rendered("ValidatingWebhookConfiguration", **values)[0]["webhooks"]
    assert base64.b64decode(hook["clientConfig"]["caBundle"]) == b"PEM"


def test_an_injected_authority_is_left_to_its_injector():
    injected = {"cert-manager.io/inject-ca-from": "ascend-system/mine"}
    webhook = {"existingSecret": "mine", "annotations": injected}
    (configuration,) = rendered("ValidatingWebhookConfiguration", webhook=webhook)
    assert configuration["metadata"]["annotations"] == injected
    assert "caBundle" not in configuration["webhooks"][0]["clientConfig"]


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
    assert "*" not in (word for rule in rules for part in rule.values() for word in part)
    assert [rule["verbs"] for rule in rules if "secrets" in rule["resources"]] == [["create"]]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"scheduler": "Volcano"}, "scheduler"),
        ({"webhook": {"existingSecret": "mine"}}, "Set webhook.caBundle"),
        ({"webhook": {"caBundle": "PEM"}}, "webhook.existingSecret"),
        ({"pools": {"big": {"accelerator": "A2", "nodeAddresses": ["10.0.0.1"]}}}, "nodeAddresses"),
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
