"""What a KV pool's master and engines need on real nodes."""

import dataclasses
import json
import os
import subprocess

import pytest

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import Instance
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import kv_pool, objects, revision
from ascend_runtime.guard.kv_pool import WEIGHTS_VARIABLE
from tests.unit.controller.rig import SPEC, Rig
from tests.unit.plan import services

POOLED = SPEC | {"kvPool": {"memoryGiPerDevice": 1}}
FIRST_IMAGE = {"runtime": {"image": "ascend-runtime:0.1.0-a2"}}


def stored(changes=None, site=None, facts=None):
    spec = Spec.model_validate(POOLED | (changes or {}))
    return revision.build(ResolvedService.of("chat", spec, site or Site(), facts))


def engine_of(made):
    pod = made.templates["decode"].load()["pods"][0]
    (config,) = (text for key, text in pod["metadata"]["annotations"].items() if "mooncake" in key)
    variables = {each["name"]: each.get("value") for each in services.container_of(pod)["env"]}
    return variables, json.loads(config)["master_server_address"].partition(":")[0]


def rendered(pod, kind, site=None):
    found = kv_pool.objects("chat", pod, site or Site(), "a2")
    return {item["metadata"]["name"]: item["spec"] for item in found if item["kind"] == kind}


def master_of(pod):
    return rendered(pod, "Deployment")["chat-kv-pool"]["template"]["spec"]["containers"][0]


def test_the_first_images_master_gets_cann_and_the_drivers_stubs(tmp_path):
    pod = stored(FIRST_IMAGE).kv_pool
    # This is how 0.1.0 stored it.
    del pod["spec"]["containers"][0]["args"][2:]
    master = master_of(pod)
    (tmp_path / "set_env.sh").write_text("export LD_LIBRARY_PATH=/cann/lib64")
    (program := tmp_path / "mooncake_master").write_text('#!/bin/sh\necho $LD_LIBRARY_PATH "$@"')
    program.chmod(0o755)
    words = [word.replace("$$", "$") for word in (*master["command"], *master["args"])]
    words = [word.replace("/usr/local/Ascend/ascend-toolkit", str(tmp_path)) for word in words]
    variables = {"PATH": f"{tmp_path}:{os.defpath}"}
    libraries, *flags = subprocess.check_output(words, env=variables, text=True).split()
    stubs = f"{tmp_path}/latest/{os.uname().machine}-linux/devlib"
    assert libraries.split(":") == ["/cann/lib64", "/usr/local/lib", stubs]
    assert flags == ["--rpc_port=50088", "--metrics_port=9003", "--default_kv_lease_ttl=21000"]


def test_the_lease_outlasts_the_manifests_own_timeouts():
    slow = {"decode": {"env": [{"name": "ASCEND_TRANSFER_TIMEOUT", "value": "60000"}]}}
    assert master_of(stored(slow).kv_pool)["args"][2:] == ["--default_kv_lease_ttl=71000"]


@pytest.mark.parametrize(("chip", "value"), [("A2", "1"), ("A3", None)])
def test_a2_takes_roce_within_a_server(chip, value):
    assert engine_of(stored({"accelerator": chip}))[0].get("HCCL_INTRA_ROCE_ENABLE") == value


def test_engines_on_the_nodes_network_reach_the_master():
    pool = {"accelerator": "A2", "hostNetwork": True, "nodeAddresses": ["10.0.0.0/24"]}
    site = Site.model_validate({"pools": {"a2": pool}})
    found = stored(site=site).router_objects("chat", site)
    (policy,) = (
        item
        for item in found
        if item["metadata"]["name"] == "chat-kv-pool" and item["kind"] == "NetworkPolicy"
    )
    rule = {"ports": [{"port": 50088}], "from": [{"ipBlock": {"cidr": "10.0.0.0/24"}}]}
    assert rule in policy["spec"]["ingress"]


def test_the_launcher_is_told_which_weights_no_commit_pins():
    adapters = [{"name": "a", "uri": "hf://org/a"}, {"name": "b", "uri": "hostpath:///b"}]
    facts = ModelFacts(adapter_commits={"hf://org/a": "c0" * 20})
    variables, _ = engine_of(stored({"model": SPEC["model"] | {"adapters": adapters}}, None, facts))
    folders = json.loads(variables[WEIGHTS_VARIABLE])
    assert folders == ["/models/main/Qwen3-8B", "/models/ais-adapter-1"]


@pytest.mark.parametrize("routers_send_key", [False, True])
def test_a_pod_that_the_first_release_stored_gets_the_guard_and_its_weights(routers_send_key):
    uris = {"z": "pvc://loras/z", "a": "hf://org/a", "b": "hostpath:///b"}
    model = SPEC["model"] | {
        "draftUri": f"hf://org/draft@{'c0' * 20}",
        "adapters": [{"name": name, "uri": uri} for name, uri in uris.items()],
        "cache": {"claimName": "cache"},
    }
    template = stored(FIRST_IMAGE | {"model": model}).templates["decode"]
    body = template.load()
    engine = services.container_of(body["pods"][0])
    engine["env"] = [variable for variable in engine["env"] if variable["name"] != WEIGHTS_VARIABLE]
    template = dataclasses.replace(template, body=json.dumps(body).encode())
    record = Instance(role="decode", index=0, epoch=1, revision="first")
    owner = objects.Owner("chat", "default")
    (pod,) = objects.instance(owner, template, record, Site(), guarded=routers_send_key)
    engine = services.container_of(pod)
    assert engine["command"][1] == "/opt/ais-guard"
    (told,) = (each["value"] for each in engine["env"] if each["name"] == WEIGHTS_VARIABLE)
    assert json.loads(told) == [
        "/models/main/Qwen3-8B",
        "/models/ais-adapter-1",
        "/models/ais-adapter-2/z",
        "/models/cache/hf/org/a/main",
    ]


def test_engines_reach_only_a_master_of_their_own_image():
    one, other = stored(), stored({"runtime": {"image": "mine:1"}})
    for made in (one, other, stored(FIRST_IMAGE)):
        selector = rendered(made.kv_pool, "Service")[engine_of(made)[1]]["selector"]
        assert selector == made.kv_pool["metadata"]["labels"]
    assert engine_of(other)[1] not in rendered(one.kv_pool, "Service")
    # The first image's engines would meet any master.
    first = stored(FIRST_IMAGE).kv_pool
    assert kv_pool.master_among([one.kv_pool, None, first]) == first


@pytest.mark.asyncio
async def test_an_untried_image_does_not_replace_the_master():
    rig = Rig(POOLED)
    await rig.settle()

    def image():
        (master,) = (d for path, d in rig.of_kind("Deployment").items() if "kv-pool" in path)
        return master["spec"]["template"]["spec"]["containers"][0]["image"]

    serving = image()
    rig.edit(runtime={"image": "mistyped:1"})
    await rig.reconcile(4)
    assert rig.status.condition("Accepted").status == "True"
    assert image() == serving
    for _ in range(3):
        await rig.settle()
    assert image() == "mistyped:1"
