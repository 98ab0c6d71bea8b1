"""The gateway's controller on a real API server, with nodes that only admit pods.

Requests through a gateway are in test_routes.py, which has real engines.
"""

import json

import pytest

from tests.cluster.cluster import condition, manifest, uids, until
from tests.cluster.gateways import Gateway, tenant

MODEL = {"uri": "pvc://models/Qwen3-8B", "maxLength": 4096, "servedName": "chat"}
SERVICE = {"accelerator": "A2", "model": MODEL, "decode": {"args": ["--max_num_seqs", "8"]}}
KEYED = SERVICE | {"router": {"apiKeySecret": {"name": "keys", "key": "keys"}}}


@pytest.fixture
def gateway(cluster):
    yield Gateway(cluster)
    cluster.kubectl("delete", "aig", "--all")


def trusted(cluster, service):
    found = cluster.get("configmaps", f"--field-selector=metadata.name={service}-gateways")
    return found[0]["data"] if found else None


def test_a_gateway_follows_its_services_and_outlasts_bad_edits_and_restarts(cluster, gateway):
    cluster.apply(manifest("v1", SERVICE), gateway.manifest())
    cluster.settle("v1")
    assert gateway.aisctl("wait").stdout == "llm serves at http://llm.default.svc:8000/v1\n"
    ready = {"host": "v1.default.svc", "port": 8000, "is_ready": True, "capacity": 8}
    ready["is_asleep"] = False
    until(lambda: gateway.config()["services"] == {"default/v1": ready})
    (public_key,) = gateway.get()["status"]["publicKeys"]
    assert until(lambda: trusted(cluster, "v1")) == {"default.llm": public_key}

    cluster.apply(manifest("v2", KEYED))
    assert "v2 and the older v1" in gateway.wait("ModelsResolved", "NameTaken")["message"]
    sides = [{"name": "v1", "weight": 90}, {"name": "v2", "weight": 10}]
    gateway.edit(models=[{"name": "chat", "services": sides}])
    gateway.wait("ModelsResolved", "NeedsTenants")
    assert "default/v2: NeedsTenants, 10%" in gateway.aisctl("status").stdout
    assert list(gateway.config()["services"]) == ["default/v1"]
    refusal = cluster.try_apply(gateway.manifest(service={"type": "NodePort"})).stderr
    assert "[gateway-open]" in refusal

    def diff(**spec):
        edited = gateway.manifest(models=[{"name": "chat", "services": sides}], **spec)
        return cluster.aisctl("diff", "-", stdin=json.dumps(edited))

    assert diff().stdout == "default/llm\n  no change\n"
    assert "restarting nothing: spec.replicas" in diff(replicas=3).stdout
    assert "replaced one by one, with changes to spec.tenants" in diff(tenants=[tenant("a")]).stdout
    assert "[gateway-open]" in diff(service={"type": "NodePort"}).stderr

    # The cluster lacks the Gateway API, which holds up nothing but the route.
    gateway.edit(tenants=[tenant("search")], parentRefs=[{"name": "public"}])
    assert "Install the Gateway API" in gateway.wait("RolledOut", "Stalled")["message"]
    assert condition(gateway.get(), "Ready")["status"] == "True"
    assert list(gateway.config()["services"]) == ["default/v1", "default/v2"]
    gateway.edit(parentRefs=None)
    gateway.wait()
    until(lambda: len(gateway.pods()) == 1)
    pods = uids(gateway.pods())

    # With no operator there is no webhook, so the controller has to refuse this edit itself.
    cluster.settle("v2")
    until(lambda: gateway.config()["services"]["default/v2"]["is_ready"])
    (webhook,) = cluster.get("validatingwebhookconfigurations")
    written = cluster.get("configmap", "llm-gateway")["metadata"]["resourceVersion"]
    cluster.scale_operator(0)
    try:
        cluster.kubectl("delete", "validatingwebhookconfigurations", "--all")
        gateway.edit(tenants=None, service={"type": "NodePort"})
    finally:
        del webhook["metadata"]["resourceVersion"]
        cluster.kubectl("create", "-f", "-", stdin=json.dumps(webhook))
        cluster.scale_operator(2)
    assert "[gateway-open]" in gateway.wait("Accepted", "Refused")["message"]
    assert gateway.aisctl("wait").returncode == 1
    assert cluster.get("configmap", "llm-gateway")["metadata"]["resourceVersion"] == written
    assert cluster.get("service", "llm")["spec"]["type"] == "ClusterIP"
    cluster.delete("v2")
    gateway.wait("ModelsResolved", "Missing")
    until(lambda: list(gateway.config()["services"]) == ["default/v1"])
    assert list(gateway.config()["tenants"]) == ["search"]
    assert (uids(gateway.pods()), gateway.get()["status"]["publicKeys"]) == (pods, [public_key])

    cluster.kubectl("delete", "aig", "llm")
    until(lambda: not trusted(cluster, "v1"))
