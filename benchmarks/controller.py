"""The operator beside Kubernetes' ReplicaSet controller: `python -m benchmarks.controller`.

Both create the same pods on one API server, one after the other, with no nodes.
Each controller is held stopped while its work is put in place, and is then timed
until it has gone quiet. Writes are counted by the API server.
"""

import argparse
import asyncio
import json
import re
import signal
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

from ascend_operator.api.base import API_VERSION, SERVICE_KIND
from ascend_operator.inspector.summary import inspect
from ascend_runtime import contract
from ascend_runtime.kube import MERGE_PATCH, Kube, Object, path_of
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import Sandbox
from tests.support import shapes

PODS_EACH = 5
MODEL = "Qwen3-8B"
SPEC = {
    "accelerator": "A2",
    "model": {"uri": f"hostpath:///models/{MODEL}"},
    "prefill": {"replicas": 2},
    "decode": {"replicas": 3},
}
SERVICES = path_of(API_VERSION, SERVICE_KIND, "default")
PODS = path_of("v1", "Pod", "default")
_WRITE = re.compile(
    r'^apiserver_request_total\{code="20[01]".*resource="(?!leases|nodes|endpoints")\w+".*'
    r'verb="(?:POST|PUT|PATCH|APPLY|DELETE)".*\} (\d+)$',
    re.MULTILINE,
)
_QUIET_SECONDS = 1.5
_RESTING_SECONDS = 20


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    writes: int
    megabytes: float

    def __str__(self) -> str:
        return (
            f"{self.writes} writes, {self.wall:.1f} s, {self.cpu:.2f} CPU s, "
            f"{self.megabytes:.0f} MB"
        )


class Bench:
    def __init__(self, sandbox: Sandbox, kube: Kube) -> None:
        self._sandbox, self.kube = sandbox, kube

    def process(self, word: str) -> psutil.Process:
        everyone = psutil.Process(int(self._sandbox.files.lock.read_text())).children(
            recursive=True
        )
        return next(process for process in everyone if word in " ".join(process.cmdline()[:3]))

    def writes(self) -> int:
        return sum(
            map(int, _WRITE.findall(self._sandbox.output("kubectl", "get", "--raw=/metrics")))
        )

    async def each(
        self, work: Callable[[Object], Awaitable[object]], items: Iterable[Object]
    ) -> None:
        pending = iter(items)

        async def worker() -> None:
            for item in pending:
                await work(item)

        await asyncio.gather(*(worker() for _ in range(8)))

    async def until_quiet(self, process: psutil.Process) -> float:
        """When the process last did real work."""
        busy_at, used = time.monotonic(), sum(process.cpu_times()[:2])
        while time.monotonic() - busy_at < _QUIET_SECONDS:
            await asyncio.sleep(0.1)
            if (now := sum(process.cpu_times()[:2])) - used > 0.025:
                busy_at, used = time.monotonic(), now
        return busy_at

    async def release(self, process: psutil.Process) -> Cost:
        writes, cpu, began = self.writes(), sum(process.cpu_times()[:2]), time.monotonic()
        process.send_signal(signal.SIGCONT)
        wall = await self.until_quiet(process) - began
        megabytes = process.memory_info().rss / 1e6
        return Cost(wall, sum(process.cpu_times()[:2]) - cpu, self.writes() - writes, megabytes)

    async def operator(self, names: list[str], facts: str) -> Cost:
        operator = self.process("ascend_operator.controller")
        documents = (
            {"apiVersion": API_VERSION, "kind": SERVICE_KIND, "metadata": {"name": n}, "spec": SPEC}
            for n in names
        )
        await self.each(lambda document: self.kube.call("POST", SERVICES, document), documents)
        await self.until_quiet(operator)
        # Nothing schedules the inspection pods, so they are given their result here.
        ended = {"name": "inspect", "ready": False, "restartCount": 0, "image": "", "imageID": ""}
        ended["state"] = {"terminated": {"exitCode": 0, "message": facts}}
        result = {"status": {"phase": "Succeeded", "containerStatuses": [ended]}}
        inspections = await self.kube.items(PODS, labelSelector=f"{contract.GROUP}/task")
        assert len(inspections) == len(names)

        async def finish(pod: Object) -> None:
            await self.kube.call(
                "PATCH", f"{PODS}/{pod['metadata']['name']}/status", result, MERGE_PATCH
            )

        # In parts, since an operator that is stopped for long loses its Lease.
        costs = []
        for start in range(0, len(inspections), 200):
            operator.send_signal(signal.SIGSTOP)
            await self.each(finish, inspections[start : start + 200])
            costs.append(await self.release(operator))
        wall, cpu, writes = (
            sum(getattr(cost, part) for cost in costs) for part in ("wall", "cpu", "writes")
        )
        return Cost(wall, cpu, writes, costs[-1].megabytes)

    async def replica_sets(self, count: int, like: Object) -> Cost:
        def replica_set(number: int) -> Object:
            labels = {"set": str(number)}
            metadata = {"labels": labels, "annotations": like["metadata"]["annotations"]}
            template = {"metadata": metadata, "spec": like["spec"] | {"restartPolicy": "Always"}}
            spec = {
                "replicas": PODS_EACH,
                "selector": {"matchLabels": labels},
                "template": template,
            }
            return {"metadata": {"name": f"set-{number}"}, "spec": spec}

        manager = self.process("kube-controller-manager")
        path = path_of("apps/v1", "ReplicaSet", "default")
        await self.each(
            lambda item: self.kube.call("POST", path, item), map(replica_set, range(count))
        )
        return await self.release(manager)

    async def count_pods(self, selector: str) -> int:
        return len(
            self._sandbox.output(
                "kubectl", "get", "pods", "-l", selector, "--no-headers"
            ).splitlines()
        )


async def _measure(sandbox: Sandbox, count: int, facts: str, *, compare: bool) -> float:
    async with await Kube.connect(sandbox.files.kubeconfig) as kube:
        bench = Bench(sandbox, kube)
        manager, operator = (
            bench.process(word)
            for word in ("kube-controller-manager", "ascend_operator.controller")
        )
        bench.process("kube-scheduler").send_signal(signal.SIGSTOP)
        await bench.until_quiet(manager)
        manager.send_signal(signal.SIGSTOP)
        ours = await bench.operator([f"service-{number}" for number in range(count)], facts)
        assert await bench.count_pods(contract.INSTANCE_LABEL) == count * PODS_EACH
        print(f"{count} services of {PODS_EACH} pods\n  operator: {ours}")
        if compare:
            before = bench.writes()
            await asyncio.sleep(_RESTING_SECONDS)
            print(
                f"  writes in {_RESTING_SECONDS} s at rest, its Lease apart: "
                f"{bench.writes() - before}"
            )
            (like,) = await kube.items(PODS, labelSelector=contract.INSTANCE_LABEL, limit="1")
            # The controller manager first catches up with the operator's objects.
            manager.send_signal(signal.SIGCONT)
            await bench.until_quiet(manager)
            await bench.until_quiet(operator)
            manager.send_signal(signal.SIGSTOP)
            theirs = await bench.replica_sets(count, like)
            assert await bench.count_pods("set") == count * PODS_EACH
            share = theirs.writes / ours.writes
            print(f"  ReplicaSet controller: {theirs}")
            print(
                f"  for each write: {ours.wall / theirs.wall * share:.2f}x its time, "
                f"{ours.cpu / theirs.cpu * share:.2f}x its CPU"
            )
        return ours.cpu / (count * PODS_EACH)


def _run(count: int, facts: str, *, compare: bool) -> float:
    sandbox = Sandbox("benchmark")
    try:
        sandbox.start(Settings(nodes=("A3",), admit_only=True), lambda _step: None, attached=True)
        sandbox.install_operator(["--set=replicas=1,webhook.enabled=false"])
        time.sleep(3)
        return asyncio.run(_measure(sandbox, count, facts, compare=compare))
    finally:
        sandbox.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--services", type=int, default=200)
    parser.add_argument("--larger", type=int, default=10, help="times the size; 0 skips that run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        facts = json.dumps(inspect(str(shapes.write(MODEL, Path(folder)))).dump())
    small = _run(arguments.services, facts, compare=True)
    if arguments.larger:
        large = _run(arguments.services * arguments.larger, facts, compare=False)
        print(f"  CPU for each pod: {large / small:.2f}x that of the smaller run")


if __name__ == "__main__":
    main()
