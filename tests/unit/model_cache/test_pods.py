"""What engine pods and download pods get of a model cache."""

import json

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import Instance
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import model_cache, objects, revision
from ascend_operator.render.merge import merge
from tests.unit.plan import services

COMMIT = "c0" * 20
MODEL = {"uri": "hf://org/model", "cache": {"claimName": "cache"}}


def built(patch, site=None, previous=None):
    spec = Spec.model_validate(merge({"accelerator": "A2", "model": MODEL, "decode": {}}, patch))
    running = previous and previous.identity()
    service = ResolvedService.of("chat", spec, site or Site(), ModelFacts(commit=COMMIT), running)
    return revision.build(service, previous)


def pod_of(stored):
    return stored.templates["decode"].load()["pods"][0]


def mounts(stored):
    return {m["mountPath"]: m for m in services.container_of(pod_of(stored))["volumeMounts"]}


def test_the_engine_reads_pinned_folders_and_may_write_only_what_it_compiles():
    adapter = {"name": "sql", "uri": "hf://org/sql@refs/pr/1"}
    stored = built({"model": {"adapters": [adapter]}})
    words = services.container_of(pod_of(stored))["args"]
    assert words[2] == f"/models/cache/hf/org/model/{COMMIT}"
    assert not [word for word in words if word.startswith("--revision")]
    lora = json.loads(words[words.index("--lora-modules") + 1])
    assert lora["path"] == "/models/cache/hf/org/sql/refs%2Fpr%2F1"
    assert stored.templates["decode"].download["uris"] == [
        f"hf://org/model@{COMMIT}",
        adapter["uri"],
    ]
    assert mounts(stored)["/models/cache"]["readOnly"]
    assert mounts(stored)["/var/cache/compiled"]["subPath"].startswith("compiled/")


def test_compile_caches_are_apart_by_image_and_configuration_and_outlast_a_restart():
    def folder(patch):
        return mounts(built(patch))["/var/cache/compiled"]["subPath"]

    restarted = {"podTemplate": {"metadata": {"annotations": {"restartedAt": "now"}}}}
    assert folder({"decode": restarted}) == folder({})
    others = [
        {"runtime": {"image": "registry.example/ascend-runtime:next-a2"}},
        {"decode": {"args": ["--max-num-seqs=4"]}},
        {"decode": {"env": [{"name": "HCCL_OP_EXPANSION_MODE", "value": "AIV"}]}},
    ]
    assert len(set(map(folder, [{}, *others]))) == 4


def test_a_claim_that_also_holds_the_model_is_one_volume():
    stored = built({"model": {"uri": "pvc://cache/mine"}})
    (volume,) = (v for v in pod_of(stored)["spec"]["volumes"] if "persistentVolumeClaim" in v)
    assert mounts(stored)["/models/main"] == {
        "name": volume["name"],
        "mountPath": "/models/main",
        "readOnly": True,
    }
    assert mounts(stored)["/var/cache/compiled"]["name"] == volume["name"]


def test_a_new_default_of_the_pool_replaces_no_instance():
    uncached = {"model": {"cache": None}}
    site = Site.model_validate(
        {"pools": {"a2": {"accelerator": "A2", "modelCache": MODEL["cache"]}}}
    )
    before = built(uncached)
    after = built(uncached | {"router": {"service": {"port": 80}}}, site, before)
    assert after.templates == before.templates
    assert built(uncached, site).templates["decode"].download


def test_a_download_takes_todays_mirror_and_authority_and_the_services_token_and_proxy():
    proxy = {"name": "HTTPS_PROXY", "value": "http://proxy.example"}
    token = {"name": "hub", "key": "token"}
    stored = built({"model": {"tokenSecret": token}, "decode": {"env": [proxy]}})
    stored = revision.Revision.from_data(stored.name, json.loads(json.dumps(stored.data())))
    site = Site.model_validate(
        {"huggingFaceEndpoint": "https://mirror.example", "hubCaBundle": {"configMap": "ca"}}
    )
    pod = model_cache.download_pod("name", stored.templates["decode"].download, None, site)
    (container,) = pod["spec"]["containers"]
    variables = {v["name"]: v.get("value") or v["valueFrom"] for v in container["env"]}
    assert variables["HF_ENDPOINT"] == "https://mirror.example"
    assert variables["HF_TOKEN"] == {"secretKeyRef": token}
    assert variables["HTTPS_PROXY"] == proxy["value"]
    assert any(
        variables["SSL_CERT_FILE"].startswith(m["mountPath"]) for m in container["volumeMounts"]
    )
    assert "huawei.com" not in json.dumps(container["resources"])


def test_each_namespace_has_its_own_compile_cache_and_shares_the_weights():
    stored = built({})
    record = Instance(role="decode", index=0, epoch=1, revision=stored.name)

    def folders(namespace):
        owner, template = objects.Owner("chat", namespace), stored.templates["decode"]
        (pod,) = objects.instance(owner, template, record, Site(), guarded=True)
        found = {
            m["mountPath"]: m.get("subPath") for m in services.container_of(pod)["volumeMounts"]
        }
        entries = pod["metadata"]["annotations"][model_cache.ENTRIES_ANNOTATION].split()
        assert found["/var/cache/compiled"] in entries
        assert entries == model_cache.entries_of(pod_of(stored), namespace)
        return found["/models/cache"], found["/var/cache/compiled"]

    (weights, compiled), (other_weights, other_compiled) = folders("a"), folders("b")
    assert (weights == other_weights, compiled == other_compiled) == (True, False)
