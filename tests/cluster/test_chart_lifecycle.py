"""Upgrading, confining and removing the operator, and its Lease."""

import json
import os
from pathlib import Path

import pytest
import yaml

from ascend_runtime import pins
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import NAMESPACE, RELEASE
from tests.cluster.cluster import Cluster, label, manifest, uids, until
from tests.support import shapes
from tests.support.chart import helm_template

SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/Qwen3-8B"},
    "prefill": {},
    "decode": {},
}
# Only what the operator needs of Volcano's CRD; no Volcano runs here.
POD_GROUPS = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "podgroups.scheduling.volcano.sh"},
    "spec": {
        "group": "scheduling.volcano.sh",
        "scope": "Namespaced",
        "names": {"kind": "PodGroup", "plural": "podgroups"},
        "versions": [
            {
                "name": "v1beta1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}
# No package registry has the published CRD, so it is used only where its file is named.
if published := os.environ.get("AIS_VOLCANO_CRD"):
    POD_GROUPS = yaml.safe_load(Path(published).read_text())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    models = tmp_path_factory.mktemp("models")
    shapes.write_all(models)
    with Cluster.running("lifecycle", Settings(admit_only=True)) as running:
        running.install()
        running.provide_models(models)
        running.apply(manifest("chat", SERVICE))
        running.settle("chat")
        yield running


def leader(cluster):
    holder = cluster.get("lease", RELEASE, "-n", NAMESPACE)["spec"]["holderIdentity"]
    return next((p for p in cluster.operators() if holder.startswith(p["metadata"]["name"])), None)


def test_both_replicas_serve_the_webhook(cluster):
    (group,) = cluster.get("endpointslices", "-n", NAMESPACE)
    assert [endpoint["conditions"]["ready"] for endpoint in group["endpoints"]] == [True, True]
    bad = manifest("bad", SERVICE | {"accelerator": "310P"})
    assert all("denied the request" in cluster.try_apply(bad).stderr for _ in range(10))


def test_rendering_again_without_a_cluster_leaves_a_working_webhook(cluster):
    def processes():
        return {
            (pod["metadata"]["uid"], pod["status"]["containerStatuses"][0]["restartCount"])
            for pod in cluster.operators()
        }

    def is_denied():
        bad = json.dumps(manifest("bad", SERVICE | {"accelerator": "310P"}))
        tried = cluster.sandbox.run("kubectl", "create", "--dry-run=server", "-f-", stdin=bad)
        return "denied the request" in tried.stderr

    def authority():
        (hook,) = cluster.get("validatingwebhookconfigurations")[0]["webhooks"]
        return hook["clientConfig"]["caBundle"]

    before, first = processes(), authority()
    cluster.sandbox.output(
        "kubectl",
        "apply",
        "--server-side",
        "--field-manager=helm",
        "-f-",
        stdin=helm_template({}, "--show-only=templates/webhook.yaml").stdout,
    )
    assert authority() != first
    until(lambda: all(is_denied() for _ in range(6)))
    assert processes() == before


def test_leader_that_loses_its_lease_stops_and_another_acts(cluster):
    name = leader(cluster)["metadata"]["name"]
    taken = {"spec": {"holderIdentity": "another"}}
    cluster.kubectl(
        "patch", "lease", RELEASE, "-n", NAMESPACE, "--type=merge", "-p", json.dumps(taken)
    )
    ended = until(
        lambda: cluster.get("pod", name, "-n", NAMESPACE)["status"]["containerStatuses"][0][
            "lastState"
        ]
    )
    assert "The Lease is lost: another holds it" in ended["terminated"]["message"]
    until(lambda: leader(cluster))


def test_upgrade_with_new_images_pools_and_scope_restarts_nothing(cluster):
    before, secret = (
        cluster.pods("chat"),
        cluster.get("secret", f"{RELEASE}-webhook", "-n", NAMESPACE),
    )
    cluster.apply(POD_GROUPS)
    cluster.install(
        operatorImage="ascend-operator:0.2.0",
        runtimeImages={"A2": "ascend-runtime:0.2.0-a2"},
        # The running service would now be refused: its weights no longer fit.
        pools={
            "a2": {"accelerator": "A2", "deviceMemoryGi": 1},
            "gangs": {"accelerator": "A3", "scheduler": "volcano", "queue": "inference"},
        },
        watchNamespaces=["default"],
    )
    cluster.edit("chat", decode={"replicas": 2})
    cluster.settle("chat")
    after = cluster.pods("chat")
    assert uids(before) < uids(after)
    assert {pod["spec"]["containers"][0]["image"] for pod in after} == {
        f"ascend-runtime:{pins.VERSION}-a2"
    }
    assert cluster.get("secret", f"{RELEASE}-webhook", "-n", NAMESPACE)["data"] == secret["data"]
    account = f"--as=system:serviceaccount:{NAMESPACE}:{RELEASE}"
    assert (
        cluster.sandbox.run(
            "kubectl", "auth", "can-i", "create", "pods", "-n", "kube-public", account
        ).stdout
        == "no\n"
    )
    cluster.apply(manifest("new", SERVICE))
    cluster.wait("new", "Accepted", "Refused")


def test_volcano_gets_one_gang_for_each_instance_and_its_refusal_is_lifted(cluster):
    pairs = {"parallelism": {"data": 2}}
    model = {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024}
    cluster.apply(
        manifest(
            "gang",
            {"accelerator": "A3", "pool": "gangs", "model": model, "decode": pairs, "ffn": pairs},
        )
    )
    pods = until(
        lambda: len(found := cluster.pods("gang")) == 2 and found,
        explain=lambda: cluster.describe("gang"),
    )
    (group,) = cluster.get("podgroups")
    assert group["spec"] == {
        "minMember": 2,
        "minResources": {"huawei.com/Ascend910": "4"},
        "queue": "inference",
    }
    for item in (group, *pods):
        assert item["metadata"]["annotations"]["huawei.com/schedule_policy"] == "chip2-node16"
        assert item["metadata"]["labels"]["fault-scheduling"] == "off"
    assert {pod["spec"]["schedulerName"] for pod in pods} == {"volcano"}
    assert {pod["metadata"]["annotations"]["scheduling.k8s.io/group-name"] for pod in pods} == {
        group["metadata"]["name"]
    }
    refusal = {
        "status": {
            "conditions": [{"type": "Unschedulable", "status": "True", "message": "queue is full"}]
        }
    }
    cluster.kubectl(
        "patch", "podgroup", group["metadata"]["name"], "--type=merge", "-p", json.dumps(refusal)
    )
    assert "queue is full" in cluster.wait("gang", "Ready", "Unschedulable")["message"]
    cluster.aisctl("restart", "gang", "decode-0")
    until(lambda: [label(found, "epoch") for found in cluster.get("podgroups")] == ["2"])


def test_kopf_run_leads_in_its_namespace_and_needs_no_crd_of_gateways(cluster):
    def programs():
        return [pod["spec"]["containers"][0]["command"][0] for pod in cluster.operators()]

    # `helm upgrade` installs no new CRD, so an operator can start without this one.
    cluster.kubectl("delete", "crd", "ascendinferencegateways.ascend-inference.dev")
    before, (container,) = uids(cluster.pods("chat")), cluster.operators()[0]["spec"]["containers"]
    # The account has rights in `default` alone, so a watch of all namespaces would be refused.
    flags = [flag for flag in container["args"] if flag != "--namespace=default"]
    under_kopf = {
        "name": "operator",
        "command": ["kopf", "run", "-m", "ascend_operator.controller.handlers", "-n", "default"],
        "args": None,
        "env": [{"name": "AIS_OPERATOR_FLAGS", "value": " ".join(flags)}],
    }
    change = {"spec": {"replicas": 1, "template": {"spec": {"containers": [under_kopf]}}}}
    cluster.kubectl("patch", "deployment", RELEASE, "-n", NAMESPACE, "-p", json.dumps(change))
    until(lambda: programs() == ["kopf"])
    cluster.edit("chat", decode={"replicas": 3})
    assert cluster.settle("chat")["status"]["decode"] == "3/3"
    assert before < uids(cluster.pods("chat"))
    log = cluster.kubectl("logs", "-n", NAMESPACE, f"deployment/{RELEASE}")
    assert "default/ascendinferencegateways until it can be listed" in log
    assert cluster.aisctl("status", "chat").returncode == 0


def test_uninstall_deletes_no_service(cluster):
    before = cluster.pods("chat")
    cluster.sandbox.output("helm", "uninstall", RELEASE, "-n", NAMESPACE, "--wait")
    assert cluster.get("ais", "chat")["status"]["instances"]
    assert uids(cluster.pods("chat")) == uids(before)
