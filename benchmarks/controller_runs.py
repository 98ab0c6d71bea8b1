"""Puts a controller's work in place while it is held back, then times it until it goes quiet."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import psutil
from prometheus_client.parser import text_string_to_metric_families

from ascend_operator.api.base import API_VERSION, SERVICE_KIND
from ascend_operator.plan import ports
from ascend_runtime import contract
from ascend_runtime.kube import MERGE_PATCH, Kube, Object, is_ready, path_of
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import NAMESPACE, RELEASE, Sandbox
from tests.support import shapes
from tests.support.released import chart_that_runs

_REPLICAS = {"prefill": 2, "decode": 3}
PODS_EACH = sum(_REPLICAS.values())
MODEL = "Qwen3-8B"
RESTING_SECONDS = 20
ROOT = Path(__file__).resolve().parent.parent
_SPEC = {
    "accelerator": "A2",
    "model": {"uri": f"hostpath:///models/{MODEL}"},
    **{role: {"replicas": count} for role, count in _REPLICAS.items()},
    # Otherwise status would say, while it should be at rest, that no scheduler runs.
    "repair": {"placementSeconds": 86400},
}
_SERVICES = path_of(API_VERSION, SERVICE_KIND, "default")
_PODS = path_of("v1", "Pod", "default")
_LEASE = path_of("coordination.k8s.io/v1", "Lease", NAMESPACE, RELEASE)
_MANAGER = "kube-controller-manager"
_WRITING_VERBS = ("POST", "PUT", "PATCH", "APPLY", "DELETE")
# The Lease, the nodes and the API server itself use these all the time.
_BACKGROUND = ("", "leases", "nodes", "endpoints")
_QUIET_SECONDS = 2.5
# Less than this, in a tenth of a second, is a Lease renewal or a probe.
_WORKING_CPU_SECONDS = 0.015
# On a busy machine work can stay below that, and still adds up to this within the quiet time.
_QUIET_CPU_SECONDS = 0.06


class Request(NamedTuple):
    """One kind of request, as the API server counts them."""

    resource: str
    verb: str
    code: str

    @property
    def is_write(self) -> bool:
        return self.verb in _WRITING_VERBS and self.code in ("200", "201")


@dataclass(frozen=True)
class Program:
    """An operator: the checkout that holds it, and the module that starts it."""

    checkout: Path = ROOT
    module: str = "ascend_operator.controller"

    def facts(self) -> str:
        """What its own inspector says of the model."""
        code = os.pathsep.join(str(self.checkout / part) for part in ("operator", "runtime"))
        with tempfile.TemporaryDirectory() as folder:
            model, output = shapes.write(MODEL, Path(folder)), Path(folder, "facts")
            inspector = [sys.executable, "-m", "ascend_operator.inspector"]
            subprocess.run(
                [*inspector, f"--model={model}", f"--output={output}"],
                env=os.environ | {"PYTHONPATH": code},
                stdout=subprocess.DEVNULL,
                check=True,
            )
            return output.read_text()


@dataclass(frozen=True)
class Rest:
    writes: int
    cpu: float


@dataclass(frozen=True)
class Cost:
    writes: int
    wall: float
    cpu: float
    server_cpu: float
    peak_megabytes: float


def _say(step: str) -> None:
    print(f"{time.strftime('%X')} {step}", file=sys.stderr, flush=True)


def _count_writes(requests: Counter[Request]) -> int:
    return sum(count for request, count in requests.items() if request.is_write)


def _cpu(*processes: psutil.Process) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in processes))


def _peak_megabytes(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


async def each(work: Callable[[Object], Awaitable[object]], items: Iterable[Object]) -> None:
    """Do the work for every item, a few at a time."""
    pending = iter(items)

    async def worker() -> None:
        for item in pending:
            await work(item)

    await asyncio.gather(*(worker() for _ in range(8)))


async def _until_quiet(process: psutil.Process) -> float:
    """When the process last did real work."""
    busy_at, used = time.monotonic(), _cpu(process)
    used_when_busy = used
    while time.monotonic() - busy_at < _QUIET_SECONDS:
        await asyncio.sleep(0.1)
        before, used = used, _cpu(process)
        if used - before > _WORKING_CPU_SECONDS or used - used_when_busy > _QUIET_CPU_SECONDS:
            busy_at, used_when_busy = time.monotonic(), used
    return busy_at


class Bench:
    def __init__(self, sandbox: Sandbox, kube: Kube, program: Program) -> None:
        self._sandbox, self._kube, self._program = sandbox, kube, program
        # What the API server answered while the last controller was timed.
        self.requests: Counter[Request] = Counter()

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, program: Program) -> AsyncIterator["Bench"]:
        """A fresh control plane, in which only the operator acts."""
        sandbox = Sandbox(f"{os.environ.get('AIS_SANDBOX', 'controller')}-benchmark")
        try:
            settings = Settings(nodes=("A3",), admit_only=True)
            await asyncio.to_thread(sandbox.start, settings, lambda _step: None, attached=True)
            chart = chart_that_runs(
                program.checkout, sandbox.files.folder / "chart", program.module
            )
            sandbox.output(
                *("helm", "install", RELEASE, str(chart), "-n", NAMESPACE, "--create-namespace"),
                *("--set=replicas=1,webhook.enabled=false", "--wait", "--timeout=3m"),
            )
            async with await Kube.connect(sandbox.files.kubeconfig) as kube:
                bench = cls(sandbox, kube, program)
                for other in ("kube-scheduler", _MANAGER):
                    await bench._hold(await bench._process(other))
                yield bench
        finally:
            sandbox.stop()

    async def _process(self, word: str) -> psutil.Process:
        supervisor = psutil.Process(int(self._sandbox.files.lock.read_text()))
        while True:
            self._sandbox.check_alive()
            for process in supervisor.children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    if word in " ".join(process.cmdline()[:3]):
                        return process
            await asyncio.sleep(0.2)

    @staticmethod
    async def _hold(process: psutil.Process) -> None:
        await _until_quiet(process)
        process.send_signal(signal.SIGSTOP)

    def _requests(self) -> Counter[Request]:
        metrics = self._sandbox.output("kubectl", "get", "--raw=/metrics").splitlines()
        totals = "\n".join(line for line in metrics if line.startswith("apiserver_request_total"))
        found: Counter[Request] = Counter()
        for family in text_string_to_metric_families(totals):
            for _, labels, count, *_ in family.samples:
                if labels["resource"] not in _BACKGROUND:
                    resource = f"{labels['resource']}/{labels['subresource']}".rstrip("/")
                    found[Request(resource, labels["verb"], labels["code"])] += int(count)
        return found

    def _count_pods(self, selector: str) -> int:
        names = self._sandbox.output("kubectl", "get", "pods", "-l", selector, "--no-headers")
        return len(names.splitlines())

    async def _release(self, process: psutil.Process, selector: str, pods: int) -> Cost:
        servers = [await self._process(program) for program in ("kube-apiserver", "etcd")]
        before, cpu, server_cpu = self._requests(), _cpu(process), _cpu(*servers)
        began = time.monotonic()
        process.send_signal(signal.SIGCONT)
        wall = await _until_quiet(process) - began
        spent = _cpu(process) - cpu, _cpu(*servers) - server_cpu
        self.requests = self._requests() - before
        cost = Cost(_count_writes(self.requests), wall, *spent, _peak_megabytes(process))
        if (made := self._count_pods(selector)) != pods:
            raise RuntimeError(f"The controller went quiet with {made} of {pods} pods.")
        return cost

    async def _give_lease(self, holder: str) -> None:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = {"holderIdentity": holder, "renewTime": now}
        await self._kube.call("PATCH", _LEASE, {"spec": spec}, MERGE_PATCH)

    async def _keep_lease(self) -> None:
        while True:
            await self._give_lease("benchmark")
            await asyncio.sleep(2)

    async def _finish_inspections(self, count: int, facts: str) -> None:
        """Nothing schedules the inspection pods, so they are given their result here."""
        ended = {"name": "inspect", "ready": False, "restartCount": 0, "image": "", "imageID": ""}
        ended["state"] = {"terminated": {"exitCode": 0, "message": facts}}
        result = {"status": {"phase": "Succeeded", "containerStatuses": [ended]}}
        inspections = await self._kube.items(_PODS, labelSelector=f"{contract.GROUP}/task")
        if len(inspections) != count:
            raise RuntimeError(f"The operator went quiet with {len(inspections)} inspections.")

        async def finish(pod: Object) -> None:
            path = f"{_PODS}/{pod['metadata']['name']}/status"
            await self._kube.call("PATCH", path, result, MERGE_PATCH)

        await each(finish, inspections)

    async def operator(self, count: int) -> Cost:
        """A replica takes over the Lease, and finds every service waiting with its facts known."""
        _say(f"Creating {count} services")
        facts, leader = self._program.facts(), await self._process(self._program.module)
        service = {"apiVersion": API_VERSION, "kind": SERVICE_KIND, "spec": _SPEC}
        await each(
            lambda item: self._kube.call("POST", _SERVICES, item),
            (service | {"metadata": {"name": f"service-{number}"}} for number in range(count)),
        )
        await _until_quiet(leader)
        # A leader that is merely stopped would lose its Lease, and exit once it ran again.
        keeping = asyncio.create_task(self._keep_lease())
        await asyncio.to_thread(leader.wait)
        await self._finish_inspections(count, facts)
        standby = await self._process(self._program.module)
        await self._hold(standby)
        keeping.cancel()
        await asyncio.sleep(_QUIET_SECONDS)
        await self._give_lease("")
        _say("Timing the operator")
        return await self._release(standby, contract.INSTANCE_LABEL, count * PODS_EACH)

    async def rest(self, seconds: float = RESTING_SECONDS) -> Rest:
        """What the operator costs while nothing changes."""
        operator = await self._process(self._program.module)
        await _until_quiet(operator)
        before, cpu = self._requests(), _cpu(operator)
        await asyncio.sleep(seconds)
        spent = _cpu(operator) - cpu
        return Rest(_count_writes(self._requests() - before), spent)

    async def give_routers(self) -> None:
        """Give each service a ready router pod. One real router answers at all their addresses."""
        _say("Starting a router")
        (node,) = await self._kube.items("/api/v1/nodes")
        deployments = await self._kube.items(path_of("apps/v1", "Deployment", "default"))
        # These nodes only pretend to run a pod that has a role's label, so this one has none.
        spec = deployments[0]["spec"]["template"]["spec"] | {"nodeName": node["metadata"]["name"]}
        await self._kube.call("POST", _PODS, {"metadata": {"name": "router"}, "spec": spec})
        async with asyncio.timeout(120):
            while not is_ready(real := await self._kube.call("GET", f"{_PODS}/router")):
                await asyncio.sleep(0.5)

        async def stand_in(deployment: Object) -> None:
            pod, name = deployment["spec"]["template"], deployment["metadata"]["name"]
            pod["metadata"]["name"] = name
            await self._kube.call("POST", _PODS, pod)
            status = {"status": real["status"]}
            await self._kube.call("PATCH", f"{_PODS}/{name}/status", status, MERGE_PATCH)

        await each(stand_in, deployments)

    async def autoscale(self) -> None:
        """Hand every role to the scaler, with today's count as its least."""
        _say("Autoscaling every service")
        spec = {
            role: {"replicas": None, "autoscale": {"min": count, "max": 2 * count}}
            for role, count in _REPLICAS.items()
        }

        async def edit(service: Object) -> None:
            path = f"{_SERVICES}/{service['metadata']['name']}"
            await self._kube.call("PATCH", path, {"spec": spec}, MERGE_PATCH)

        await each(edit, await self._kube.items(_SERVICES))

    async def check_scalers(self) -> None:
        """A scaler that has no router, or gets no report, would rest for the wrong reason."""
        services = await self._kube.items(_SERVICES)
        conditions = (found for service in services for found in service["status"]["conditions"])
        sizing = sum((c["type"], c["reason"]) == ("Autoscaled", "Sizing") for c in conditions)
        operator = await self._process(self._program.module)
        sockets = Path(f"/proc/{operator.pid}/net/tcp").read_text().splitlines()[1:]
        # The third column is the peer, and state 01 is an established connection.
        peers = [fields[2] for fields in map(str.split, sockets) if fields[3] == "01"]
        waiting = sum(peer.endswith(f":{ports.ROUTER_ADMIN:04X}") for peer in peers)
        if min(sizing, waiting) < len(services):
            raise RuntimeError(f"Only {sizing} scalers size, and {waiting} wait for a request.")

    async def replica_sets(self, count: int) -> Cost:
        """Of pods like those that the operator has made."""
        (like,) = await self._kube.items(_PODS, labelSelector=contract.INSTANCE_LABEL, limit="1")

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

        # The controller manager first catches up with the operator's objects.
        manager = await self._process(_MANAGER)
        manager.send_signal(signal.SIGCONT)
        await self._hold(manager)
        await _until_quiet(await self._process(self._program.module))
        path = path_of("apps/v1", "ReplicaSet", "default")
        await each(lambda item: self._kube.call("POST", path, item), map(replica_set, range(count)))
        _say("Timing the ReplicaSet controller")
        return await self._release(manager, "set", count * PODS_EACH)
