"""Services that a released operator stored go through an upgrade, and no engine pod is replaced.

The released operator and its chart really run: they come from this repository's history.
"""

import io
import subprocess
import tarfile

import pytest

from ascend_runtime import contract, pins
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import NAMESPACE, RELEASE
from tests.cluster.cluster import Cluster, label, manifest, uids, until
from tests.support import shapes
from tests.support.released import RELEASED, chart_that_runs

DENSE = {"accelerator": "A2", "model": {"uri": "pvc://models/Qwen3-8B"}}
# This flag did not count toward the pairing hash then.
NO_THINKING = '--default-chat-template-kwargs={"enable_thinking": false}'
SERVICES = {
    "plain": DENSE | {"decode": {}},
    "prefill": DENSE
    | {
        "prefill": {"args": [NO_THINKING]},
        "decode": {"args": [NO_THINKING]},
    },
    "ffn": {
        "accelerator": "A2",
        "model": {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024},
        "decode": {"dbo": {"enabled": True}},
        "ffn": {},
        # It has no keys, which is refused today.
        "router": {"service": {"type": "NodePort"}},
    },
    "stock": DENSE | {"runtime": {"image": "vllm-ascend:v0.30.0rc2"}, "decode": {}},
}


# For each release, arguments for decode that it accepted and a later rule refuses.
REFUSED_SINCE = {"68d3dd1": ["--enable-auto-tool-choice", "--tool-call-parser=hermes"]}


def services_of(commit):
    args = [NO_THINKING, *REFUSED_SINCE.get(commit, ())]
    return SERVICES | {"prefill": SERVICES["prefill"] | {"decode": {"args": args}}}


def released_chart(commit, folder):
    archive = ["git", "archive", commit, "operator", "runtime", "charts"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(archive))) as files:
        files.extractall(folder)
    return chart_that_runs(folder, folder / "chart")


def engine_pods(cluster):
    return cluster.labelled(contract.INSTANCE_LABEL)


def without_key(status):
    return next((c["message"] for c in status["conditions"] if c["type"] == "EnginesGuarded"), "")


def settle(cluster):
    return {name: cluster.settle(name, may_fail=False)["status"] for name in SERVICES}


@pytest.fixture(scope="module", params=RELEASED)
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def upgraded(commit, tmp_path_factory):
    """The cluster after the documented upgrade, with the pods and statuses from before it."""
    models = tmp_path_factory.mktemp("models")
    shapes.write_all(models)
    chart = released_chart(commit, tmp_path_factory.mktemp("released"))
    with Cluster.running("upgrade", Settings(nodes=("A2", "A2"), admit_only=True)) as cluster:
        # An admin labelled the nodes, as the first release asked.
        cluster.kubectl("label", "nodes", "--all", "--overwrite", "accelerator-type=module-910b-8")
        install = ["helm", "install", RELEASE, str(chart), "-n", NAMESPACE, "--create-namespace"]
        cluster.sandbox.output(*install, "--set=replicas=1", "--wait", "--timeout=3m")
        cluster.provide_models(models)
        cluster.apply(*(manifest(name, spec) for name, spec in services_of(commit).items()))
        statuses, pods = settle(cluster), engine_pods(cluster)
        (operator,) = cluster.processes("ascend_operator.controller")[-1:]
        assert operator.environ()["PYTHONPATH"].startswith("/released")

        cluster.patch("service", "plain", {"metadata": {"annotations": {"theirs": "1"}}})
        cluster.patch("sa", "plain-router", {"imagePullSecrets": [{"name": "theirs"}]})

        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", "crds/")
        cluster.install(replicas=1)
        yield cluster, pods, statuses


def test_routers_take_the_new_image_and_revisions_stay(upgraded):
    cluster, pods, statuses = upgraded

    def router_images():
        routers = cluster.get("deployments")
        return {found["spec"]["template"]["spec"]["containers"][0]["image"] for found in routers}

    until(lambda: router_images() == {f"ascend-operator:{pins.VERSION}"})
    for name, status in settle(cluster).items():
        assert status["revision"] == statuses[name]["revision"]
        assert "decode-0" in without_key(status)
    # The new routers read an engine's flags from this, and no longer from its arguments.
    for pod in engine_pods(cluster):
        told = "ascend-inference.dev/traits" in pod["metadata"]["annotations"]
        assert told == (label(pod, "role") != "ffn")
    assert uids(engine_pods(cluster)) == uids(pods)


def test_a_scale_up_and_a_router_edit_replace_no_engine_pod(upgraded):
    cluster, pods, statuses = upgraded
    for name in SERVICES:
        cluster.edit(name, decode={"replicas": 2})
    for name, status in settle(cluster).items():
        assert (status["decode"], status["revision"]) == ("2/2", statuses[name]["revision"])
        assert "decode-1" not in without_key(status)
    scaled = engine_pods(cluster)
    assert uids(pods) < uids(scaled)
    for hashed in ("template", "pairing"):
        assert {label(pod, hashed) for pod in scaled} == {label(pod, hashed) for pod in pods}

    for name, spec in SERVICES.items():
        is_exposed = "router" in spec
        cluster.edit(name, router={"service": {"port": 80}, "allowAnonymous": is_exposed})
    for name, status in settle(cluster).items():
        assert status["revision"] != statuses[name]["revision"]
        until(lambda name=name: cluster.get("service", name)["spec"]["ports"][0]["port"] == 80)
    assert uids(engine_pods(cluster)) == uids(scaled)


def test_a_service_that_new_rules_refuse_is_still_repaired(upgraded, commit):
    cluster, _, _ = upgraded
    if commit in REFUSED_SINCE:
        anew = manifest("new", services_of(commit)["prefill"])
        assert "denied the request" in cluster.try_apply(anew).stderr
    (lost,) = cluster.role("prefill", "prefill")
    cluster.kubectl("delete", "pod", lost["metadata"]["name"])
    (back,) = until(lambda: cluster.role("prefill", "prefill"))
    cluster.settle("prefill")
    assert uids([back]) != uids([lost])
    assert label(back, "template") == label(lost, "template")
    assert "prefill-0" not in without_key(cluster.get("ais", "prefill")["status"])


def test_its_objects_are_repaired_and_keep_what_others_set(upgraded):
    cluster, _, _ = upgraded
    cluster.patch("service", "plain", {"spec": {"selector": {"app": "other"}}})
    until(lambda: "app" not in cluster.get("service", "plain")["spec"]["selector"])
    assert cluster.get("service", "plain")["metadata"]["annotations"]["theirs"] == "1"
    assert cluster.get("sa", "plain-router")["imagePullSecrets"] == [{"name": "theirs"}]


def test_its_revisions_can_be_rolled_back_to_orphaned_and_adopted(upgraded):
    cluster, _, statuses = upgraded
    pods = uids(cluster.pods("plain"))
    assert cluster.aisctl("rollback", "plain").returncode == 0
    assert cluster.settle("plain")["status"]["revision"] == statuses["plain"]["revision"]
    cluster.kubectl("delete", "ais", "plain", "--cascade=orphan", "--timeout=90s")
    cluster.apply(manifest("plain", SERVICES["plain"]))
    status = cluster.settle("plain")["status"]
    assert (status["decode"], status["revision"]) == ("2/2", statuses["plain"]["revision"])
    assert uids(cluster.pods("plain")) == pods


def test_a_bad_edit_leaves_its_only_instance_serving_and_a_rollback_keeps_new_keys(upgraded):
    cluster, _, _ = upgraded
    cluster.kubectl("create", "secret", "generic", "keys", "--from-literal=keys=one")
    keys = {"name": "keys", "key": "keys"}
    assert cluster.get("ais", "stock")["spec"]["rollout"]["maxSurge"] == 0
    cluster.edit("stock", decode={"replicas": 1})
    until(lambda: len(cluster.pods("stock")) == 1)
    only = uids(cluster.pods("stock"))
    cluster.edit("stock", runtime={"image": "no-such-image:1"}, router={"apiKeySecret": keys})
    cluster.wait("stock", "RolledOut", "Stalled")
    assert cluster.aisctl("rollback", "stock", "--to-revision=1").returncode == 0
    assert cluster.settle("stock")["spec"]["router"]["apiKeySecret"] == keys
    assert uids(cluster.pods("stock")) == only
