"""The model cache under the controller. Downloads run; engines are in test_kv_pool.py."""

import json

import pytest

from tests.cluster.cluster import condition, manifest, uids, until
from tests.support import mock_hub, shapes

WEIGHTS = "model.safetensors"
CONFIG = json.dumps(shapes.SHAPES["Qwen3-8B"]).encode()


@pytest.fixture
def hub(cluster):
    with mock_hub.in_sandbox(cluster.sandbox) as running:
        for name in ("org/old", "org/new"):
            running.repositories[name] = {"config.json": CONFIG, WEIGHTS: name.encode() * 1000}
        yield running


def spec(repository, cache, **more):
    model = {"uri": f"hf://{repository}", "cache": cache}
    return {"accelerator": "A2", "model": model, "decode": {}, **more}


def listed(cluster, *arguments):
    result = cluster.aisctl("cache", *arguments, "-o", "json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def assert_the_rollout_downloads_first(cluster, hub, name):
    serving = uids(cluster.pods(name))
    hub.hold(WEIGHTS)
    cluster.edit(name, model={"uri": "hf://org/new"})
    until(lambda: hub.fetched["org/new", WEIGHTS])
    until(lambda: "Downloaded" in cluster.wait(name, "RolledOut", "Downloading")["message"])
    service = cluster.get("ais", name)
    *_, download = service["status"]["downloads"]
    assert download["bytesTotal"] == len(CONFIG) + 7000 > download["bytesDone"]
    assert condition(service, "Ready")["reason"] == "Serving"
    assert (
        uids(pod for pod in cluster.pods(name) if not pod["metadata"].get("deletionTimestamp"))
        == serving
    )
    hub.release.set()
    cluster.settle(name)
    assert not uids(cluster.pods(name)) & serving


def assert_a_rollback_frees_what_never_finished(cluster, hub, name):
    hub.repositories["org/broken"], hub.corrupt = hub.repositories["org/new"], {WEIGHTS}
    cluster.edit(name, model={"uri": "hf://org/broken"})
    cluster.wait(name, "ModelCached", "DownloadFailed")
    cluster.edit(name, model={"uri": "hf://org/old"})
    cluster.settle(name)
    (removed,) = listed(cluster, "prune", "--claim=weights")
    assert (removed["name"], removed["complete"]) == (f"hf://org/broken@{mock_hub.COMMIT}", False)


def test_a_claim_is_filled_once_for_all_and_pruned_only_when_asked(cluster, hub, tmp_path):
    cache = {"claimName": "weights"}
    cluster.apply(*(manifest(name, spec("org/old", cache)) for name in ("one", "two")))
    assert "no claim weights" in cluster.wait("one", "Ready", "DownloadFailed")["message"]
    assert cluster.pods("one") == []
    cluster.provide_claim("weights", tmp_path, "ReadWriteMany")
    for name in ("one", "two"):
        cluster.wait(name, "ModelCached", "Complete")
        cluster.settle(name)
    hub.is_down, first = True, uids(cluster.pods("one"))
    cluster.edit("one", decode={"replicas": 2})
    assert cluster.aisctl("restart", "one", "decode").returncode == 0
    cluster.settle("one")
    assert len(uids(cluster.pods("one")) - first) == 2
    # Each service's inspection reads the configuration too.
    assert hub.fetched == {("org/old", WEIGHTS): 1, ("org/old", "config.json"): 3}

    hub.is_down = False
    assert_the_rollout_downloads_first(cluster, hub, "one")
    old, new = (f"hf://org/{name}@{mock_hub.COMMIT}" for name in ("old", "new"))
    users = {entry["name"]: entry["usedBy"] for entry in listed(cluster, "list", "--claim=weights")}
    assert users == {old: ["default/one", "default/two"], new: ["default/one"]}
    assert listed(cluster, "prune", "--claim=weights") == []
    assert_a_rollback_frees_what_never_finished(cluster, hub, "one")
    assert [
        entry["name"] for entry in listed(cluster, "prune", "--claim=weights", "--history")
    ] == [new]
    cluster.kubectl("delete", "ais", "one", "--cascade=foreground")
    table = cluster.aisctl("cache", "list", "--claim=weights").stdout
    assert table.splitlines()[1].split() == [old, "0.00", "complete", "default/two"]


def test_a_claim_of_one_node_is_refused_before_the_download(cluster, hub, tmp_path):
    cluster.provide_claim("local", tmp_path, "ReadWriteOnce")
    cluster.apply(manifest("rwo", spec("org/old", {"claimName": "local"}, decode={"replicas": 2})))
    result = cluster.aisctl("wait", "rwo")
    assert (result.returncode, "name a ReadWriteMany claim" in result.stderr) == (1, True)
    assert (cluster.pods("rwo"), hub.fetched["org/old", WEIGHTS]) == ([], 0)


def test_a_host_path_is_filled_once_on_each_node_that_needs_it(cluster, hub):
    whole_nodes = {"replicas": 2, "parallelism": {"tensor": 4, "pipeline": 2}}
    cache = {"hostPath": "/var/cache/test-models"}
    cluster.apply(manifest("nodes", spec("org/old", cache, decode=whole_nodes)))
    cluster.settle("nodes")
    until(lambda: hub.fetched["org/old", WEIGHTS] == 2)
    cluster.wait("nodes", "ModelCached", "Complete")
    assert_the_rollout_downloads_first(cluster, hub, "nodes")
    assert [hub.fetched[name, WEIGHTS] for name in ("org/old", "org/new")] == [2, 2]
    entries = listed(cluster, "list", f"--host-path={cache['hostPath']}", "--node", "a2-0", "a3-0")
    assert [(entry["node"], entry["complete"]) for entry in entries] == [("a2-0", True)] * 2


def test_a_new_adapter_is_pinned_and_the_model_stays_at_its_commit(cluster, hub):
    def fetched():
        (pod,) = cluster.role("lora", "decode")
        (download,) = (c for c in pod["spec"]["initContainers"] if c["name"] == "download-model")
        return download["args"][1:]

    cluster.apply(manifest("lora", spec("org/old", None)))
    cluster.settle("lora")
    for repository in ("org/old", "org/new"):
        hub.push(repository, "d1" * 20, hub.repositories[repository])
    cluster.edit("lora", model={"adapters": [{"name": "sql", "uri": "hf://org/new"}]})
    cluster.settle("lora")
    until(lambda: len(cluster.role("lora", "decode")) == 1)
    assert fetched() == [f"hf://org/new@{'d1' * 20}"]
    (engine,) = cluster.role("lora", "decode")[0]["spec"]["containers"]
    assert f"--revision={mock_hub.COMMIT}" in engine["args"]
