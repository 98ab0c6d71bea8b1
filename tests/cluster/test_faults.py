"""Seeded runs of edits, deletions, node loss, operator kills and an API server restart.

AIS_FAULT_SEEDS="1 2 3" runs others.
"""

import contextlib
import json
import os
import random
import subprocess
import threading
import time
from collections import Counter, defaultdict

import pytest

from ascend_runtime import contract
from ascend_runtime.kube import is_ready
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.cluster.node.agent import POWER_ANNOTATION
from ascend_sandbox.errors import SandboxError
from tests.cluster.cluster import Cluster, label, manifest, until
from tests.support import shapes

NAMES = ("first", "second")
SIZES = {"prefill": 1, "decode": 2}
REPLICAS = 3
SERVICE = {
    "accelerator": "A3",
    "model": {"uri": "pvc://models/Qwen3-8B", "maxLength": 4096},
    "prefill": {"replicas": REPLICAS},
    "decode": {"replicas": REPLICAS},
    "ffn": {},
    "repair": {"unreadySeconds": 2},
    "timeouts": {"drainSeconds": 0},
}
SURGE = {"first": 0, "second": 1}


class Audit:
    """Checks the budgets at every change of a pod, in the order that the API server saw them."""

    def __init__(self, cluster):
        self._cluster, self.harmed, self.problems = cluster, set(), []
        self._pods, self.events = {}, 0
        self._version = json.loads(cluster.kubectl("get", "--raw", "/api/v1/pods?limit=1"))[
            "metadata"
        ]["resourceVersion"]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def _follow(self):
        while not self._done.is_set():
            query = f"labelSelector={contract.INSTANCE_LABEL}&resourceVersion={self._version}"
            path = f"/api/v1/namespaces/default/pods?watch=1&timeoutSeconds=1&{query}"
            for line in self._cluster.sandbox.run(
                "kubectl", "get", "--raw", path
            ).stdout.splitlines():
                self._see(json.loads(line))

    def _see(self, event):
        pod = event["object"]
        if event["type"] == "ERROR":
            return self._start_over()
        self._version, self.events = pod["metadata"]["resourceVersion"], self.events + 1
        before = self._serving(pod)
        if event["type"] == "DELETED":
            self._pods.pop(pod["metadata"]["uid"], None)
        else:
            self._pods[pod["metadata"]["uid"]] = pod
        self._check(pod, before)

    def _start_over(self):
        listing = json.loads(
            self._cluster.kubectl(
                "get", "--raw", f"/api/v1/pods?labelSelector={contract.INSTANCE_LABEL}"
            )
        )
        self._pods = {pod["metadata"]["uid"]: pod for pod in listing["items"]}
        self._version = listing["metadata"]["resourceVersion"]

    def _group(self, like):
        starts = defaultdict(list)
        for pod in self._pods.values():
            if (
                label(pod, "service") == label(like, "service")
                and label(pod, "instance")[0] == label(like, "instance")[0]
            ):
                starts[start_of(pod)].append(pod)
        return starts

    def _serving(self, like):
        size = SIZES[label(like, "instance").split("-")[0]]
        return {
            start for start, pods in self._group(like).items() if sum(map(is_ready, pods)) == size
        }

    def _check(self, pod, served_before):
        name = label(pod, "service")
        live = [
            start
            for start, pods in self._group(pod).items()
            if any("deletionTimestamp" not in p["metadata"] for p in pods)
        ]
        if (
            len(live) > REPLICAS + SURGE[name]
            or max(Counter(start[1] for start in live).values(), default=0) > 1
        ):
            self.problems.append(f"too many instances: {live}")
        serving = self._serving(pod)
        if (lost := served_before - serving - self.harmed) and self._has_partner(pod):
            # What the test itself broke a moment ago may not have reached the operator yet.
            spared = {start for start in self.harmed if start in self._group(pod)} - serving
            if len(serving) + len(spared) < REPLICAS - (1 - SURGE[name]):
                self.problems.append(f"{lost} was stopped, leaving {serving}")

    def _has_partner(self, pod):
        """An instance whose last partner is gone serves nothing, so no budget protects it."""
        return any(
            label(other, "pairing") == label(pod, "pairing")
            and label(other, "instance")[0] != label(pod, "instance")[0]
            and start_of(other) in self._serving(other) - self.harmed
            for other in self._pods.values()
        )

    def finish(self):
        self._done.set()
        self._thread.join()


def start_of(pod):
    return label(pod, "service"), label(pod, "instance"), label(pod, "epoch")


def retrying(action):
    def attempt():
        with contextlib.suppress(SandboxError, AssertionError, subprocess.SubprocessError):
            action()
            return True

    until(attempt)


@pytest.mark.parametrize("seed", os.environ.get("AIS_FAULT_SEEDS", "1").split())
def test_every_run_converges_within_its_budgets(seed, tmp_path):
    pick = random.Random(seed)
    shapes.write_all(tmp_path)
    with Cluster.running("faults", Settings(nodes=("A3",) * 4, admit_only=True)) as cluster:
        # The operator's own pods keep off the node that will be lost.
        cluster.install(nodeSelector={"kubernetes.io/hostname": "a3-0"})
        cluster.provide_models(tmp_path)
        audit = Audit(cluster)
        for name in NAMES:
            rollout = {"maxSurge": SURGE[name], "maxUnavailable": 1 - SURGE[name]}
            cluster.apply(manifest(name, SERVICE | {"rollout": rollout}))
        for name in NAMES:
            cluster.settle(name)

        def edit():
            role = pick.choice(["prefill", "decode", "ffn", "model"])
            value = pick.randrange(1000, 4000)
            change = (
                {"maxLength": value}
                if role == "model"
                else {"env": [{"name": "N", "value": str(value)}]}
            )
            cluster.edit(pick.choice(NAMES), **{role: change})

        def delete_pod():
            pod = pick.choice(cluster.pods(pick.choice(NAMES)))
            audit.harmed.add(start_of(pod))
            force = pick.choice([(), ("--force",)])
            cluster.kubectl(
                "delete",
                "pod",
                pod["metadata"]["name"],
                "--wait=false",
                "--ignore-not-found",
                *force,
            )

        def lose_node():
            cluster.kubectl("cordon", "a3-3")
            on_it = [
                p
                for name in NAMES
                for p in cluster.pods(name)
                if p["spec"].get("nodeName") == "a3-3"
            ]
            audit.harmed.update(map(start_of, on_it))
            cluster.kubectl("annotate", "--overwrite", "node", "a3-3", f"{POWER_ANNOTATION}=off")

        def kill_operator():
            cluster.kill("ascend_operator.controller")

        def restart_api_server():
            cluster.kill("kube-apiserver")

        script = [edit] * 10 + [delete_pod] * 6 + [kill_operator] * 2 + [restart_api_server]
        pick.shuffle(script)
        for fault in (lose_node, *script):
            retrying(fault)
            time.sleep(2 * pick.random())

        retrying(lambda: cluster.get("ais"))
        for name in NAMES:
            cluster.settle(name, 300)
        cluster.kubectl("annotate", "node", "a3-3", f"{POWER_ANNOTATION}-")

        def exactly_the_recorded_pods(name):
            records = cluster.settle(name, 300)["status"]["instances"]
            recorded = {
                (name, f"{r['role']}-{r['index']}", str(r["epoch"])): SIZES[r["role"]]
                for r in records
            }
            return (
                len(records) == 2 * REPLICAS
                and Counter(map(start_of, cluster.pods(name))) == recorded
            )

        for name in NAMES:
            until(lambda: exactly_the_recorded_pods(name), explain=lambda: cluster.describe(name))  # noqa: B023
        audit.finish()
        assert audit.problems == []
        assert audit.events > 100
