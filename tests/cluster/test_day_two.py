"""wait, history, rollback, restart and diff on a real API server, with nodes that only admit pods.

The tutorial's test has `logs` and `bench`, which need an engine that really runs.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import yaml

from ascend_runtime import contract
from tests.cluster.cluster import label, manifest, uids, until

SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/Qwen3-8B", "maxLength": 4096},
    "prefill": {"args": ["--max_num_seqs", "8"]},
    "decode": {"replicas": 2},
}


def succeeds(cluster, *words, stdin=""):
    result = cluster.aisctl(*words, stdin=stdin)
    assert result.returncode == 0, result.stderr
    return result.stdout


def fails(cluster, *words):
    result = cluster.aisctl(*words)
    assert result.returncode == 1, result.stdout
    return result.stderr


def wait(cluster):
    assert succeeds(cluster, "wait", "chat", "--timeout=5m").startswith("chat serves at http://")
    assert {record["phase"] for record in cluster.instances("chat").values()} == {"Ready"}


def history(cluster):
    return json.loads(succeeds(cluster, "history", "chat", "-o", "json"))["revisions"]


def test_a_stalled_change_and_a_refused_edit_are_reported_and_rolled_back(cluster):
    cluster.apply(manifest("chat", SERVICE))
    wait(cluster)
    # A StatefulSet that has the service's label gives it to its own revisions.
    theirs = {"name": "theirs", "labels": {contract.SERVICE_LABEL: "chat"}}
    kind = {"apiVersion": "apps/v1", "kind": "ControllerRevision"}
    cluster.apply(kind | {"metadata": theirs, "revision": 9, "data": {"spec": {}}})
    first, decodes = history(cluster)[0], uids(cluster.role("chat", "decode"))
    template = label(cluster.role("chat", "prefill")[0], "template")
    assert "no earlier revision" in fails(cluster, "rollback", "chat")
    cluster.kubectl("delete", "controllerrevision", "theirs")

    nowhere = {"podTemplate": {"spec": {"nodeSelector": {"no": "node"}}}}
    changed = manifest("chat", SERVICE | {"prefill": SERVICE["prefill"] | nowhere})
    changed["metadata"]["annotations"] = {"kubernetes.io/change-cause": "move prefill"}
    assert "the service stops" in succeeds(cluster, "diff", "-", stdin=json.dumps(changed))
    cluster.apply(changed)
    said = fails(cluster, "wait", "chat", "--timeout=5m")
    assert "(Stalled)" in said
    assert "prefill-1: Starting for " in said
    second = history(cluster)[1]
    assert (second["revision"], second["inForce"]) == (2, True)
    assert (second["changes"], second["changeCause"]) == (
        ["spec.prefill.podTemplate"],
        "move prefill",
    )
    assert "2 (in force)" in succeeds(cluster, "history", "chat")
    earlier = yaml.safe_load(succeeds(cluster, "history", "chat", "--revision=1"))
    # A revision names its connector, since the default depends on what a service runs.
    assert earlier == manifest(
        "chat", SERVICE | {"kvTransfer": {"connector": "MooncakeConnectorV2"}}
    )

    assert "These are kept: 1, 2" in fails(cluster, "rollback", "chat", "--to-revision=7")
    assert "would go back to revision 1" in succeeds(cluster, "rollback", "chat", "--dry-run")
    assert cluster.get("ais", "chat")["spec"]["prefill"]["podTemplate"]
    assert "prefill: 1 instances replaced" in succeeds(cluster, "rollback", "chat")
    wait(cluster)
    assert label(cluster.role("chat", "prefill")[0], "template") == template
    assert [(entry["revision"], entry["name"]) for entry in history(cluster)] == [
        (2, second["name"]),
        (3, first["name"]),
    ]

    # Only the controller knows the model, so the webhook lets this through.
    pods = uids(cluster.pods("chat"))
    cluster.edit("chat", model={"maxLength": 10**6})
    assert "spec.model.maxLength" in fails(cluster, "wait", "chat", "--timeout=5m")
    assert "is not accepted" in fails(cluster, "restart", "chat", "decode")
    assert "nothing restarts" in succeeds(cluster, "rollback", "chat")
    wait(cluster)
    assert uids(cluster.pods("chat")) == pods > decodes


def test_a_paused_canary_is_rolled_back_and_the_keys_stay(cluster):
    def revisions():
        return sorted(label(pod, "revision") for pod in cluster.role("chat", "decode"))

    cluster.apply(manifest("chat", SERVICE))
    first = cluster.settle("chat")["status"]["revision"]
    cluster.kubectl("create", "secret", "generic", "canary-keys", "--from-literal=keys=one")
    keys, canary = {"name": "canary-keys", "key": "keys"}, {"instances": 1}
    seeded = {"args": ["--seed=1"]}
    cluster.edit("chat", decode=seeded, router={"apiKeySecret": keys}, rollout={"canary": canary})
    wait(cluster)
    second = cluster.get("ais", "chat")["status"]["revision"]
    assert revisions() == sorted([first, second])

    cluster.edit("chat", rollout={"paused": True})
    cluster.wait("chat", "RolledOut", "Paused")
    assert "keys, exposure and media hosts stay" in succeeds(cluster, "rollback", "chat")
    spec = cluster.settle("chat")["spec"]
    assert (spec["router"]["apiKeySecret"], spec["rollout"]["canary"]) == (keys, canary)
    assert first in revisions() and second not in revisions()


def test_restart_replaces_only_what_it_names_and_keeps_a_role_serving(cluster):
    def running():
        return {role: uids(cluster.role("chat", role)) for role in ("prefill", "decode", "router")}

    def replaced_by(*target):
        before = running()
        succeeds(cluster, "restart", "chat", *target)
        wait(cluster)
        live = uids(
            pod
            for pod in cluster.pods("chat", contract.ROLE_LABEL)
            if "deletionTimestamp" not in pod["metadata"]
        )
        return {role: len(earlier - live) for role, earlier in before.items() if earlier - live}

    cluster.apply(manifest("chat", SERVICE))
    wait(cluster)
    assert replaced_by("decode-1") == {"decode": 1}
    with ThreadPoolExecutor(1) as beside:
        restarting, counts = beside.submit(replaced_by, "decode"), set()
        until(
            lambda: counts.add(cluster.get("ais", "chat")["status"]["decode"]) or restarting.done(),
            400,
        )
    assert restarting.result() == {"decode": 2}
    assert counts <= {"1/2", "2/2", "3/2"}
    assert replaced_by("router") == {"router": 1}
    assert replaced_by() == {"prefill": 1, "decode": 2, "router": 1}

    unchanged = json.dumps(manifest("chat", SERVICE))
    assert succeeds(cluster, "diff", "-", stdin=unchanged).endswith("no change\n")
    known = ", ".join(sorted(cluster.instances("chat")))
    assert f"It has: {known}, prefill" in fails(cluster, "restart", "chat", "ffn")
    assert "It has: prefill, decode, router" in fails(cluster, "logs", "chat", "ffn")
    assert "No log is kept" in fails(cluster, "logs", "chat", "--previous")
    shown = json.loads(succeeds(cluster, "status", "chat", "-o", "json"))
    assert (shown["decode"], len([pod for pod in shown["pods"] if pod["instance"]])) == ("2/2", 3)
    cluster.edit("chat", rollout={"paused": True})
    assert "is paused" in fails(cluster, "restart", "chat")
    cluster.edit("chat", suspend=True, rollout={"paused": False})
    assert "Suspended" in fails(cluster, "wait", "chat", "--timeout=5m")
    assert "does not serve" in fails(cluster, "bench", "chat")
