"""How long the operator holds its event loop: `python -m benchmarks.controller_loop`.

The operator runs in this process, with 256 instances of 4 pods that none of 250 nodes will take.
Time is the loop thread's CPU time, since the control plane shares the cores. It exits with 1 if
the goal is missed.
"""

import asyncio
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop
from kubernetes.config import kube_config

from ascend_operator.controller import __main__ as operator
from ascend_operator.controller import options
from ascend_sandbox.cluster.layout import Settings
from tests.cluster.cluster import Cluster, manifest, until
from tests.support import shapes

INSTANCES, NODES, MOST_SECONDS = 256, 250, 0.1
_SPEC = {
    "accelerator": "A3",
    "model": {"uri": "pvc://models/DeepSeek-V2-Lite", "maxLength": 1024},
    "decode": {"replicas": INSTANCES, "parallelism": {"data": 64, "expert": True}},
}


def node(number: int) -> dict[str, object]:
    """It could hold a pod, and so must be judged, but has a taint."""
    room = {"cpu": "320", "memory": "2000Gi", "pods": "110", "huawei.com/Ascend910": "16"}
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": f"node-{number}", "labels": {"accelerator-type": "module-a3-16"}},
        "spec": {"taints": [{"key": "reserved", "effect": "NoSchedule"}]},
        "status": {"capacity": room, "allocatable": room},
    }


def load(cluster: Cluster) -> None:
    """Create the service, wait until status explains every instance, and then replace them all."""

    def are_explained(above_epoch: int) -> bool:
        time.sleep(2)
        each = "{range .status.instances[*]}{.epoch}={.reason} {end}"
        found = cluster.kubectl("get", "ais/wide", "-o", f"jsonpath={each}").split()
        records = (record.split("=") for record in found)
        explained = [why for epoch, why in records if int(epoch) > above_epoch]
        return explained == ["Unschedulable"] * INSTANCES

    cluster.apply(manifest("wide", _SPEC))
    until(lambda: are_explained(0), 900)
    cluster.edit("wide", model={"maxLength": 512})
    until(lambda: are_explained(INSTANCES), 900)


async def measure(cluster: Cluster) -> list[float]:
    """The CPU time of each turn of the loop."""
    site = cluster.sandbox.files.folder / "site.json"
    site.write_text("{}")
    flags = [f"--site={site}", "--read-nodes", "--metrics-address=127.0.0.1", "--metrics-port=0"]
    running = asyncio.create_task(operator.run(options.of_command_line(flags)))
    # kopf's own start imports much, and comes before any service is reconciled.
    await asyncio.sleep(5)
    loading, turns = asyncio.create_task(asyncio.to_thread(load, cluster)), []
    while not (loading.done() or running.done()):
        before = time.thread_time()
        await asyncio.sleep(0.001)
        turns.append(time.thread_time() - before)
    signal.raise_signal(signal.SIGTERM)
    await asyncio.gather(running, loading)
    return turns


def main() -> int:
    settings = Settings(nodes=("A2",), admit_only=True)
    with tempfile.TemporaryDirectory() as models, Cluster.running("loop", settings) as cluster:
        shapes.write_all(Path(models))
        cluster.provide_models(models)
        cluster.kubectl("apply", "--server-side", "-f", "crds/")
        cluster.apply(*map(node, range(NODES)))
        os.environ["KUBECONFIG"] = str(cluster.sandbox.files.kubeconfig)
        # kopf logs in with this client, which read the variable when it was imported.
        kube_config.KUBE_CONFIG_DEFAULT_LOCATION = os.environ["KUBECONFIG"]
        turns = sorted(uvloop.run(measure(cluster)), reverse=True)
    longest = ", ".join(f"{1000 * turn:.0f}" for turn in turns[:5])
    print(f"The longest of {len(turns):,} turns of the event loop took {longest} ms")
    return int(turns[0] > MOST_SECONDS)


if __name__ == "__main__":
    sys.exit(main())
