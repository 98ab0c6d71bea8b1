"""Seeded runs of good and bad edits, lost pods and nodes, meddling, and control plane restarts.

One service has a single replica and the default rollout, and is also scaled and suspended. With
devices free, its last working instance is never given up.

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
from functools import partial

import pytest

from ascend_runtime import contract, pins
from ascend_runtime.kube import is_ready
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.cluster.node.agent import POWER_ANNOTATION
from ascend_sandbox.errors import SandboxError
from ascend_sandbox.sandbox import NAMESPACE
from tests.cluster.cluster import Cluster, condition, label, manifest, uids, until
from tests.support import shapes

NAMES = ("first", "second", "lone")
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
SPECS = {
    "first": SERVICE | {"rollout": {"maxSurge": 0, "maxUnavailable": 1}},
    "second": SERVICE | {"rollout": {"maxSurge": 1, "maxUnavailable": 0}},
    "lone": SERVICE | {"prefill": {"replicas": 1}, "decode": {"replicas": 1}},
}
# The bounds on each role's instances: those that exist, and those that serve.
MOST = {"first": REPLICAS, "second": REPLICAS + 1, "lone": REPLICAS + 1}
FEWEST = {"first": REPLICAS - 1, "second": REPLICAS, "lone": 1}
GOOD_IMAGE, BAD_IMAGE = f"ascend-runtime:{pins.VERSION}-a3", "no-such-image:1"


class Audit:
    """Checks the budgets at every change of a pod, in the order that the API server saw them."""

    def __init__(self, cluster):
        self._cluster, self.harmed, self.problems = cluster, set(), []
        self._pods, self.events, self.disowned = {}, 0, set()
        self.suspended = set()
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
        name, metadata = label(pod, "service"), pod["metadata"]
        if "ownerReferences" not in metadata and metadata["uid"] not in self.disowned:
            self.problems.append(f"{metadata['name']} holds an NPU without an owner")
        live = [
            start
            for start, pods in self._group(pod).items()
            if any("deletionTimestamp" not in p["metadata"] for p in pods)
        ]
        if (
            len(live) > MOST[name]
            or max(Counter(start[1] for start in live).values(), default=0) > 1
        ):
            self.problems.append(f"too many instances: {live}")
        serving = self._serving(pod)
        if (lost := served_before - serving - self.harmed) and self._has_partner(pod):
            # What the test itself broke a moment ago may not have reached the operator yet.
            spared = {start for start in self.harmed if start in self._group(pod)} - serving
            if len(serving) + len(spared) < FEWEST[name] and name not in self.suspended:
                self.problems.append(f"{lost} was stopped, leaving {serving}")

    def _has_partner(self, pod):
        """An instance whose last partner is gone serves nothing, so no budget protects it."""
        return any(
            label(other, "pairing") == label(pod, "pairing")
            and label(other, "instance")[0] != label(pod, "instance")[0]
            and start_of(other) in self._serving(other) - self.harmed
            for other in self._pods.values()
        )

    def has_seen_stop(self, name):
        own = (pod for pod in list(self._pods.values()) if label(pod, "service") == name)
        return all("deletionTimestamp" in pod["metadata"] for pod in own)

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


class Faults:
    """Each public method is one fault, on a service that the seed picks."""

    def __init__(self, cluster, audit, pick):
        self._cluster, self._audit, self._pick = cluster, audit, pick

    def _name(self):
        return self._pick.choice(NAMES)

    def _pod(self):
        pods = self._cluster.pods(self._name())
        assert pods
        return self._pick.choice(pods)

    def edit(self):
        role = self._pick.choice(["prefill", "decode", "ffn", "model"])
        value = self._pick.randrange(1000, 4000)
        variables = {"env": [{"name": "N", "value": str(value)}]}
        change = {"maxLength": value} if role == "model" else variables
        self._cluster.edit(self._name(), **{role: change}, runtime={"image": GOOD_IMAGE})

    def bad_edit(self):
        self._cluster.edit(self._name(), runtime={"image": BAD_IMAGE})

    def scale(self):
        replicas = {"replicas": self._pick.randint(1, REPLICAS)}
        self._cluster.edit("lone", prefill=replicas, decode=replicas)

    def pause(self):
        self._cluster.edit(self._name(), rollout={"paused": self._pick.random() < 0.7})

    def suspend_and_resume(self):
        self._audit.suspended.add("lone")
        self._cluster.edit("lone", suspend=True)
        self._cluster.wait("lone", "Ready", "Suspended")
        until(partial(self._audit.has_seen_stop, "lone"))
        self._audit.suspended.remove("lone")
        self._cluster.edit("lone", suspend=False)

    def roll_back(self):
        result = self._cluster.aisctl("rollback", self._name())
        # Another fault may have deleted the history.
        assert result.returncode == 0 or "no earlier revision" in result.stderr

    def delete_pod(self):
        pod = self._pod()
        self._audit.harmed.add(start_of(pod))
        options = ("--wait=false", "--ignore-not-found", *self._pick.choice([(), ("--force",)]))
        self._cluster.kubectl("delete", "pod", pod["metadata"]["name"], *options)

    def crash_pod(self):
        pod = self._pod()
        self._audit.harmed.add(start_of(pod))
        status = {"phase": "Failed"}
        self._cluster.patch(
            "pod", pod["metadata"]["name"], {"status": status}, "--subresource=status"
        )

    def disown_pod(self):
        metadata = self._pod()["metadata"]
        self._audit.disowned.add(metadata["uid"])
        self._cluster.patch("pod", metadata["name"], {"metadata": {"ownerReferences": None}})

    def delete_objects(self):
        kinds = self._pick.sample(["svc", "deploy", "pdb", "netpol", "air", "rolebindings"], 2)
        selector = f"{contract.SERVICE_LABEL}={self._name()}"
        listed = ",".join(["controllerrevisions", *kinds])
        self._cluster.kubectl("delete", listed, "-l", selector, "--wait=false")

    def edit_objects(self):
        name = self._name()
        self._cluster.patch("service", name, {"spec": {"selector": {"app": "other"}}})
        self._cluster.patch("deployment", f"{name}-router", {"spec": {"replicas": 0}})
        self._cluster.patch("air", f"{name}-decode", {"spec": {"replicas": 0}})

    def lose_node(self):
        self._cluster.kubectl("cordon", "a3-3")
        pods = self._cluster.labelled(contract.INSTANCE_LABEL)
        self._audit.harmed.update(start_of(p) for p in pods if p["spec"].get("nodeName") == "a3-3")
        self._cluster.kubectl("annotate", "--overwrite", "node", "a3-3", f"{POWER_ANNOTATION}=off")

    def kill_operator(self):
        self._cluster.kill("ascend_operator.controller")

    def restart_operator(self):
        self._cluster.kubectl("delete", "pods", "--all", "-n", NAMESPACE, "--wait=false")

    def restart_api_server(self):
        self._cluster.kill("kube-apiserver")


def inflict(pick, *faults):
    for fault in pick.sample(faults, len(faults)):
        retrying(fault)
        time.sleep(1.5 * pick.random())


def converges(cluster, name):
    """Whether the service is rolled out, with exactly its recorded pods and all of them its own."""
    service, pods = cluster.get("ais", name), cluster.pods(name)
    records = service["status"]["instances"]
    recorded = {
        (name, f"{r['role']}-{r['index']}", str(r["epoch"])): SIZES[r["role"]] for r in records
    }
    owners = {
        ref["uid"] for pod in pods for ref in pod["metadata"].get("ownerReferences", [{"uid": ""}])
    }
    return (
        condition(service, "RolledOut").get("status") == "True"
        and len(records) == 2 * service["spec"]["decode"]["replicas"]
        and Counter(map(start_of, pods)) == recorded
        and owners == uids([service])
        and "app" not in cluster.get("service", name)["spec"]["selector"]
    )


def has_its_capacity(cluster, name):
    """Whether as many instances are ready as maxUnavailable allows, all faults being repaired."""
    running = (pod for pod in cluster.pods(name) if pod["status"]["phase"] == "Running")
    ready = Counter(start_of(pod) for pod in running if is_ready(pod))
    roles = Counter(
        role for start, count in ready.items() if count == SIZES[role := start[1].split("-")[0]]
    )
    wanted = cluster.get("ais", name)["spec"]["decode"]["replicas"]
    return all(roles[role] >= (wanted if name == "lone" else FEWEST[name]) for role in SIZES)


@pytest.mark.parametrize("seed", os.environ.get("AIS_FAULT_SEEDS", "1").split())
def test_every_run_converges_within_its_budgets(seed, tmp_path):
    pick = random.Random(seed)
    shapes.write_all(tmp_path)
    with Cluster.running("faults", Settings(nodes=("A3",) * 4, admit_only=True)) as cluster:

        def until_each(holds):
            for name in NAMES:
                until(partial(holds, cluster, name), 300, partial(cluster.describe, name))

        # The operator's own pods keep off the node that will be lost.
        cluster.install(nodeSelector={"kubernetes.io/hostname": "a3-0"})
        cluster.provide_models(tmp_path)
        audit = Audit(cluster)
        faults = Faults(cluster, audit, pick)
        for name in NAMES:
            cluster.apply(manifest(name, SPECS[name]))
        for name in NAMES:
            cluster.settle(name)

        # While a rollout is stalled, nothing but the old revision can bring capacity back.
        for name in NAMES:
            cluster.edit(name, runtime={"image": BAD_IMAGE})
        for name in NAMES:
            cluster.wait(name, "Progressing", "Stalled")
        inflict(
            pick,
            *[faults.delete_pod, faults.crash_pod] * 3,
            *[faults.scale, faults.pause] * 2,
            *[faults.suspend_and_resume, faults.restart_operator],
        )
        until_each(has_its_capacity)

        retrying(faults.lose_node)
        inflict(
            pick,
            *[faults.edit] * 7,
            *[faults.bad_edit, faults.delete_pod, faults.crash_pod, faults.disown_pod] * 2,
            *[faults.delete_objects, faults.edit_objects, faults.kill_operator] * 2,
            *[faults.scale, faults.pause, faults.roll_back] * 2,
            faults.restart_api_server,
        )
        # A fault may have hit a good revision on trial, so the last one is new.
        last = {"runtime": {"image": GOOD_IMAGE}, "model": {"maxLength": 4000}}
        for name in NAMES:
            retrying(partial(cluster.edit, name, **last, rollout={"paused": False}))
        for name in NAMES:
            cluster.settle(name, 300)
        cluster.kubectl("annotate", "node", "a3-3", f"{POWER_ANNOTATION}-")
        until_each(converges)
        audit.finish()
        assert audit.problems == []
        assert audit.events > 100
