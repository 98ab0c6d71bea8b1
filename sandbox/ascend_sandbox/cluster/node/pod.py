"""One pod's life on a node, and its status."""

import asyncio
import contextlib
import logging
import shutil

from ascend_runtime.contract import ROLE_LABEL
from ascend_runtime.kube import (
    STRATEGIC_PATCH,
    TRANSIENT_ERRORS,
    ApiError,
    Object,
    is_ready,
    key_of,
    path_of,
)
from ascend_sandbox.cluster.mindcluster.device_plugin import NPU_RESOURCE, AllocationError
from ascend_sandbox.cluster.mindcluster.install import STAND_IN_LABEL
from ascend_sandbox.cluster.node import support
from ascend_sandbox.cluster.node.container import Container, Deletion
from ascend_sandbox.cluster.node.launch import Surroundings, image_of
from ascend_sandbox.cluster.node.machine import (
    CannotHonourError,
    Machine,
    NotYetError,
    timestamp,
)
from ascend_sandbox.cluster.node.references import References
from ascend_sandbox.cluster.node.volumes import Volumes
from ascend_sandbox.supply.images import is_upstreams

log = logging.getLogger(__name__)


class Pod:
    """Runs one pod that is bound to the node, as kubelet would."""

    def __init__(self, manifest: Object, machine: Machine) -> None:
        self.manifest, self._machine = manifest, machine
        self._spec, self._uid = manifest["spec"], manifest["metadata"]["uid"]
        self._path = path_of("v1", "Pod", *key_of(manifest))
        self._folder = machine.folder / "pods" / self._uid
        self._deletion, self._changed = Deletion(), asyncio.Event()
        self._deleted = asyncio.Event()
        self._init, self._main = (
            [
                Container(spec, self._folder / spec["name"], self._deletion, self._changed.set)
                for spec in self._spec.get(kind, ())
            ]
            for kind in ("initContainers", "containers")
        )
        self.containers = self._init + self._main
        self._address = machine.host.address
        if not self._spec.get("hostNetwork"):
            self._address = machine.network.next_pod_address()
        self._started = timestamp()
        self._failure: dict[str, str] = {}
        self._finished = False
        self._conditions: dict[str, Object] = {}

    def update(self, manifest: Object | None) -> None:
        """The API server's current view; None once the pod is gone from it."""
        grace = manifest["metadata"].get("deletionGracePeriodSeconds") if manifest else 0
        if grace is not None:
            self._deletion.request(grace)
            self._deleted.set()
        elif manifest and is_ready(manifest) != (
            self._conditions.get("Ready", {}).get("status") == "True"
        ):
            # The control plane marks a silent node's pods unready, and leaves it to us to undo
            # that.
            self._changed.set()

    def lose_power(self) -> None:
        if not self._finished:
            self._failure = {"reason": "NodeShutdown", "message": "The node lost power."}
            self._deletion.request(0)

    async def live(self) -> None:
        reporter = asyncio.create_task(self._report_changes())
        try:
            await self._run()
        except* CannotHonourError as errors:
            self._failure = {"reason": "Unsupported", "message": str(errors.exceptions[0])}
        except* AllocationError as errors:
            message = f"Allocate failed due to {errors.exceptions[0]}, which is unexpected"
            self._failure = {
                "reason": "UnexpectedAdmissionError",
                "message": f"Pod was rejected: {message}",
            }
        except* Exception as errors:
            log.exception("Running %s failed", self._path)
            self._failure = {"reason": "NodeError", "message": repr(errors.exceptions[0])}
        self._finished = True
        self._changed.set()
        await reporter
        await self._deleted.wait()
        await self._machine.powered.wait()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)
        while True:
            with contextlib.suppress(*TRANSIENT_ERRORS):
                return await self._machine.kube.delete(self._path, self._uid, gracePeriodSeconds=0)
            await asyncio.sleep(1)

    async def _run(self) -> None:
        machine = self._machine
        await machine.powered.wait()
        labels = self.manifest["metadata"].get("labels", {})
        pretends = STAND_IN_LABEL in labels or (machine.admit_only and ROLE_LABEL in labels)
        support.check(self._spec)
        with contextlib.ExitStack() as held:
            for container in self.containers:
                count = container.spec.get("resources", {}).get("limits", {}).get(NPU_RESOURCE, 0)
                container.devices = await machine.device_plugin.allocate(self.manifest, int(count))
                held.callback(machine.device_plugin.release, container.devices)
            await self._record_devices()
            references = References(
                self.manifest, self._address, machine.host.address, machine.kube
            )
            volumes = Volumes(self._folder / ".volumes", machine, references)
            held.callback(volumes.release)
            if seconds := self._spec.get("activeDeadlineSeconds"):
                held.callback(asyncio.get_running_loop().call_later(seconds, self._expire).cancel)
            if not await self._mount(volumes, only_host_paths=pretends):
                return
            if pretends:
                await self._pretend(pulls_images=STAND_IN_LABEL not in labels)
                return
            host = machine.host
            if not self._spec.get("hostNetwork"):
                host = await machine.network.attach(self._address)
                held.callback(host.release)
            self._changed.set()
            await self._run_containers(Surroundings(machine, host, references, volumes))

    async def _mount(self, volumes: Volumes, *, only_host_paths: bool) -> bool:
        """Retry until the pod is deleted. As under kubelet, only an event tells of a failure."""
        reported = ""
        while not self._deletion.requested.is_set():
            try:
                await volumes.prepare(only_host_paths=only_host_paths)
            except NotYetError as error:
                if str(error) != reported:
                    reported = str(error)
                    self._changed.set()
                    await self._machine.event(self.manifest, "Warning", error.reason, reported)
                await self._deletion.pause(1)
            else:
                return True
        return False

    async def _run_containers(self, around: Surroundings) -> None:
        policy = self._spec["restartPolicy"]
        for container in self._init:
            await container.run(around, "Never" if policy == "Never" else "OnFailure")
            if container.exit_code != 0:
                return
        runs = [asyncio.create_task(container.run(around, policy)) for container in self._main]
        try:
            await asyncio.gather(*runs)
        finally:
            self._deletion.request(0)
            await asyncio.wait(runs)

    async def _pretend(self, *, pulls_images: bool) -> None:
        def ended() -> Object:
            return {"terminated": {"exitCode": 0, "reason": "Completed"}}

        for container in self.containers if pulls_images else ():
            if is_upstreams(container.spec["image"]):
                # Nothing is run, so any release will do.
                continue
            try:
                image_of(container.spec, self._machine)
            except NotYetError as error:
                container.report({"waiting": {"reason": error.reason, "message": str(error)}})
                await self._deletion.requested.wait()
                return
        for container in self._init:
            container.report(ended())
        for container in self._main:
            container.report({"running": {"startedAt": timestamp()}}, ready=True)
        await self._deletion.requested.wait()
        for container in self._main:
            container.report(ended())

    async def _record_devices(self) -> None:
        """As the device plugin does, so that its fault reports can be traced to pods."""
        held = ",".join(
            f"Ascend910-{n}" for container in self.containers for n in container.devices
        )
        if held and self._machine.device_plugin.records_devices_of(self.manifest):
            patch = {"metadata": {"uid": self._uid, "annotations": {"huawei.com/AscendReal": held}}}
            with contextlib.suppress(*TRANSIENT_ERRORS):
                await self._machine.kube.call("PATCH", self._path, patch, STRATEGIC_PATCH)

    def _expire(self) -> None:
        self._failure = {"reason": "DeadlineExceeded", "message": "The pod passed its deadline."}
        self._deletion.request(self._spec["terminationGracePeriodSeconds"])

    def _phase(self) -> str:
        if self._finished:
            passed = not self._failure and all(c.exit_code == 0 for c in self.containers)
            return "Succeeded" if passed else "Failed"
        started = (c.status()["lastState"] or "waiting" not in c.state for c in self._main)
        return "Running" if all(started) else "Pending"

    def _status(self) -> Object:
        ready = all(container.ready for container in self._main)
        initialised = all(container.exit_code == 0 for container in self._init)
        for kind, holds in (
            ("Initialized", initialised),
            ("ContainersReady", ready),
            ("Ready", ready),
        ):
            if self._conditions.get(kind, {}).get("status") != str(holds):
                since = timestamp()
                self._conditions[kind] = {
                    "type": kind,
                    "status": str(holds),
                    "lastTransitionTime": since,
                }
        return {
            "phase": self._phase(),
            "conditions": list(self._conditions.values()),
            "hostIP": self._machine.host.address,
            "podIP": self._address,
            "podIPs": [{"ip": self._address}],
            "startTime": self._started,
            "initContainerStatuses": [container.status() for container in self._init],
            "containerStatuses": [container.status() for container in self._main],
            **self._failure,
        }

    async def _report_changes(self) -> None:
        final = False
        while not final:
            await self._changed.wait()
            await self._machine.powered.wait()
            self._changed.clear()
            final = self._finished
            patch = {"metadata": {"uid": self._uid}, "status": self._status()}
            try:
                await self._machine.kube.call(
                    "PATCH", f"{self._path}/status", patch, STRATEGIC_PATCH
                )
            except TRANSIENT_ERRORS as error:
                if isinstance(error, ApiError) and error.status in (404, 409, 422):
                    log.info("The status of %s was not taken: %s", self._path, error)
                    continue
                final = False
                self._changed.set()
                await asyncio.sleep(1)
