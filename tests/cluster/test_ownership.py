"""Sharing objects with people, backups and other controllers, on nodes that only admit pods."""

import copy
import json

from ascend_runtime import contract
from ascend_sandbox.sandbox import NAMESPACE
from tests.cluster.cluster import condition, manifest, uids, until

SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/Qwen3-8B", "maxLength": 4096},
    "decode": {},
}
OWNED = "pods,svc,deploy,sa,roles,rolebindings,netpol,pdb,controllerrevisions,air"
REVISIONS = "/apis/apps/v1/namespaces/default/controllerrevisions"
# What JSON and YAML, or Go and Python, spell differently.
AWKWARD = 'a <b> & "c" \\ é 😀 \u2028 \x7f \x85'


def start(cluster, spec):
    cluster.apply(manifest("chat", spec))
    cluster.wait("chat", "RolledOut", "Complete")
    return cluster.pods("chat")


def children(cluster):
    found = cluster.get(OWNED, "-l", contract.SERVICE_LABEL)
    return [c for c in found if c["metadata"]["labels"].get(contract.ROLE_LABEL) != "router"]


def owners(cluster):
    return {
        tuple(ref["uid"] for ref in child["metadata"].get("ownerReferences", ()))
        for child in children(cluster)
    }


def leader_metrics(cluster):
    for pod in cluster.operators():
        ready = pod["status"].get("containerStatuses", [{}])[0].get("ready")
        if ready and (found := cluster.metrics(pod, 8080, NAMESPACE))["ais_operator_leader"]:
            return found
    return {}


def test_drift_is_repaired_and_what_others_set_is_kept(cluster):
    # The server stores this request as 500m.
    container = {"name": "router", "resources": {"requests": {"cpu": "0.5"}}}
    router = {
        "service": {"type": "LoadBalancer", "annotations": {"ours": AWKWARD, "brief": "1"}},
        "allowAnonymous": True,
        "podTemplate": {"spec": {"containers": [container]}},
    }
    before = start(cluster, SERVICE | {"router": router})
    theirs = {"loadBalancerSourceRanges": ["10.0.0.0/8"], "externalTrafficPolicy": "Local"}
    cluster.patch("service", "chat", {"spec": theirs, "metadata": {"annotations": {"theirs": "1"}}})
    cluster.patch("sa", "chat-router", {"imagePullSecrets": [{"name": "theirs"}]})
    cluster.edit("chat", router={"replicas": 2, "service": {"annotations": {"brief": None}}})
    cluster.wait("chat", "RolledOut", "Complete")

    def specs():
        applied = cluster.get("svc,deploy,netpol,pdb,roles", "-l", contract.SERVICE_LABEL)
        return [item.get("spec") or item["rules"] for item in applied]

    intact = specs()
    cluster.kubectl("scale", "deployment/chat-router", "--replicas=0")
    cluster.patch("service", "chat", {"spec": {"selector": {"app": "other"}}})
    cluster.patch("netpol", "chat-pods", {"spec": {"ingress": [{}]}})
    cluster.patch("pdb", "chat-decode", {"spec": {"minAvailable": None}})
    cluster.kubectl("label", "role", "chat-router", f"{contract.SERVICE_LABEL}-")
    cluster.kubectl("delete", "service", "chat-pods")
    until(lambda: specs() == intact, explain=lambda: (specs(), intact))

    service = cluster.get("service", "chat")
    assert theirs.items() <= service["spec"].items()
    annotations = service["metadata"]["annotations"]
    assert [annotations.get(key) for key in ("ours", "theirs", "brief")] == [AWKWARD, "1", None]
    assert cluster.get("sa", "chat-router")["imagePullSecrets"] == [{"name": "theirs"}]
    assert uids(cluster.pods("chat")) == uids(before)

    # An operator that remembers nothing can tell that all is as it should be.
    cluster.wait("chat", "RolledOut", "Complete")
    cluster.scale_operator(0)
    cluster.scale_operator(2)
    until(lambda: leader_metrics(cluster).get("ais_operator_reconciles_total"))
    assert leader_metrics(cluster)["ais_operator_writes_total"] == 0


def as_backed_up(item):
    kept = {key: item["metadata"].get(key) for key in ("name", "labels", "annotations")}
    item = copy.deepcopy(item) | {"metadata": kept}
    item.pop("status", None)
    if item["kind"] == "Service" and item["spec"]["clusterIP"] != "None":
        del item["spec"]["clusterIP"], item["spec"]["clusterIPs"]
    return item


def test_a_restored_or_orphaned_service_adopts_its_objects(cluster):
    spec = SERVICE | {"prefill": {}, "ffn": {"env": [{"name": "A", "value": AWKWARD}]}}
    start(cluster, spec)
    cluster.kubectl("scale", "air/chat-decode", "--replicas=2")
    until(lambda: cluster.get("ais", "chat")["status"]["decode"] == "2/2")
    backup = [as_backed_up(item) for item in (*children(cluster), cluster.get("ais", "chat"))]
    (revision,) = (item for item in backup if item["kind"] == "ControllerRevision")
    backup.remove(revision)
    cluster.delete("chat")
    until(lambda: not cluster.get(OWNED, "-l", contract.SERVICE_LABEL))

    # Spelt as earlier releases stored it, which no patch leaves unchanged.
    cluster.kubectl("create", "--raw", REVISIONS, "-f", "-", stdin=json.dumps(revision))
    name = f"controllerrevision/{revision['metadata']['name']}"
    assert "immutable" in cluster.sandbox.run("kubectl", "label", name, "a=b").stderr

    def create(items):
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        cluster.kubectl("create", "-f", "-", stdin=json.dumps(listed))

    create(backup[:-1])
    restored = cluster.pods("chat")

    def comes_back():
        create(backup[-1:])
        cluster.wait("chat", "RolledOut", "Complete")
        service = cluster.get("ais", "chat")
        assert service["status"]["decode"] == "2/2"
        assert uids(cluster.pods("chat")) == uids(restored)
        assert owners(cluster) == {(service["metadata"]["uid"],)}

    comes_back()
    cluster.kubectl("delete", "ais", "chat", "--cascade=orphan", "--timeout=90s")
    assert owners(cluster) == {()}
    comes_back()

    # The restore's own claim on the old port must not keep it beside the new one.
    cluster.edit("chat", router={"service": {"port": 80}})
    cluster.wait("chat", "RolledOut", "Complete")
    assert [port["port"] for port in cluster.get("service", "chat")["spec"]["ports"]] == [80]
    latest = cluster.get("ais", "chat")["status"]["revision"]
    cluster.kubectl("label", "controllerrevision", latest, "a=b")
    changed = manifest("chat", spec | {"router": {"service": {"port": 80}}})
    assert cluster.aisctl("diff", "-", stdin=json.dumps(changed)).stdout.endswith("no change\n")

    cluster.kubectl("annotate", "ais", "chat", "kubernetes.io/change-cause=back to 8000")
    cluster.edit("chat", router={"service": {"port": 8000}})
    cluster.wait("chat", "RolledOut", "Complete")
    again = cluster.get(name)
    assert again["revision"] == 3
    assert again["metadata"]["annotations"] == {"kubernetes.io/change-cause": "back to 8000"}


def test_deleted_revisions_drain_nothing(cluster):
    before = start(cluster, SERVICE | {"decode": {"replicas": 3}})
    cluster.edit("chat", router={"service": {"annotations": {"a": "b"}}})
    cluster.wait("chat", "RolledOut", "Complete")
    stored = {item["metadata"]["name"] for item in cluster.get("controllerrevisions")}
    cluster.kubectl("delete", "controllerrevisions", *stored)
    until(lambda: {i["metadata"]["name"] for i in cluster.get("controllerrevisions")} == stored)

    # Now no operator can remember them.
    cluster.scale_operator(0)
    cluster.kubectl("delete", "controllerrevisions", *stored)
    cluster.scale_operator(2)
    until(lambda: cluster.get("controllerrevisions"))
    status = cluster.settle("chat")["status"]
    until(
        lambda: {r["revision"] for r in cluster.instances("chat").values()} == {status["revision"]}
    )
    assert uids(cluster.pods("chat")) == uids(before)


def test_a_name_that_collides_takes_no_device(cluster):
    start(cluster, SERVICE)
    for name in ("chat-router", "chat-pods"):
        cluster.apply(manifest(name, SERVICE))
        refusal = cluster.wait(name, "Accepted", "Refused")["message"]
        assert f"AscendInferenceService chat would both need a Service named {name}." in refusal
        assert cluster.pods(name) == []
    assert condition(cluster.get("ais", "chat"), "Ready")["reason"] == "Serving"
