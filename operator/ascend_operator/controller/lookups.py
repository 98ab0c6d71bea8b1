"""What is read only while something is wrong or under way, and so is not watched."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from ascend_operator.api.base import Object
from ascend_operator.controller import rivals, superpods
from ascend_operator.controller.kinds import KINDS
from ascend_operator.controller.queue import Key
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import capacity, observed
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.lifecycle.devices import Faults
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.plan import names
from ascend_operator.render import engine_pod, limits
from ascend_operator.render.revision import Template
from ascend_runtime.kube import TRANSIENT_ERRORS, ApiError, Kube, path_of

T = TypeVar("T")

_NODE_LIST_SECONDS = 10
# A pod is given this long before its events are read, and a list of them is kept as long.
_EVENT_SECONDS = 3
_LONGEST_EVENT_POLL_SECONDS = 20
_LOG_LINES, _LOG_CHARACTERS, _LOG_PODS, _LOG_SECONDS = 200, 32768, 4, 3
_LOG_BYTES_READ = 1 << 20
_PROGRESS_SECONDS = 2
# The operator reads no Secret, so only a pod can take their values out of its log.
_NOT_KEPT = "This log was not kept: the pod had secrets, and no guard to take them out of it.\n"

log = logging.getLogger(__name__)


def next_event_poll(pods: list[Pod], now: float) -> float | None:
    """In how many seconds to read events again, if any pod could be waiting in silence."""
    ages = [now - pod.placed_at for pod in pods if pod.is_being_set_up and not pod.deadline]
    return min(max(min(ages), _EVENT_SECONDS), _LONGEST_EVENT_POLL_SECONDS) if ages else None


class Lookups:
    """Reads on demand. Services share each list for a few seconds."""

    def __init__(self, kube: Kube, *, reads_nodes: bool) -> None:
        self._kube, self._reads_nodes = kube, reads_nodes
        self._recent: dict[str, asyncio.Future[Any]] = {}

    async def _shared(self, key: str, seconds: float, read: Callable[[], Awaitable[T]]) -> T | None:
        """None if it cannot be read: an explanation is never worth holding up a repair."""

        async def attempt() -> T | None:
            try:
                return await read()
            except TRANSIENT_ERRORS as error:
                log.warning("The %s could not be read: %r", key, error)
                return None
            finally:
                asyncio.get_running_loop().call_later(seconds, self._recent.pop, key)

        if key not in self._recent:
            self._recent[key] = asyncio.ensure_future(attempt())
        found: T | None = await self._recent[key]
        return found

    async def _nodes(self) -> dict[str, capacity.Node] | None:
        async def read() -> dict[str, capacity.Node]:
            nodes = self._kube.each("/api/v1/nodes")
            return {raw["metadata"]["name"]: capacity.Node.of(raw) async for raw in nodes}

        return await self._shared("nodes", _NODE_LIST_SECONDS, read) if self._reads_nodes else None

    async def _warnings(self, namespace: str) -> dict[str, str]:
        async def read() -> dict[str, str]:
            path, events = path_of("v1", "Event", namespace), []
            # A pull can take minutes, and shows that the pod is past its mounts.
            for which in ("type=Warning", "reason=Pulling"):
                selector = f"involvedObject.kind=Pod,{which}"
                events += [event async for event in self._kube.each(path, fieldSelector=selector)]
            return observed.last_warnings(events)

        return await self._shared(f"events of {namespace}", _EVENT_SECONDS, read) or {}

    async def completed(self, namespace: str, pods: list[Pod], faults: Faults) -> list[Pod]:
        """The pods, with what only their events or their nodes can tell."""
        now, found = time.time(), []
        for pod in pods:
            if pod.is_being_set_up and now >= pod.placed_at + _EVENT_SECONDS:
                pod = pod._replace(trouble=(await self._warnings(namespace)).get(pod.uid))
            resource, count = pod.device_request
            if count and not pod.devices and faults.get(pod.node):
                # The plugin does not always name the devices of a pod that has them all.
                node = (await self._nodes() or {}).get(pod.node)
                if node and node.capacity.get(resource) == str(count):
                    pod = pod._replace(devices=tuple(fault.device for fault in faults[pod.node]))
            found.append(pod)
        return found

    async def placement_problems(self, service: ServiceSnapshot) -> dict[str, Cause]:
        """By instance, causes that say more than the scheduler's own message does."""
        problems, gangs = {}, service.details("PodGroup")
        waiting = {p.instance for p in service.pods if p.unschedulable or (gangs and not p.node)}
        misfits: dict[tuple[str, str], Cause | None] = {}
        for record in service.status.instances:
            if record.name not in waiting or record.phase != "Starting":
                continue
            template = record.revision, record.role
            if template not in misfits and (revision := service.revisions.get(record.revision)):
                misfits[template] = await self._misfit(revision.templates[record.role])
            gang = names.pod_group(service.owner.name, record.role, record.index, record.epoch)
            if misfit := misfits.get(template):
                problems[record.name] = misfit
            elif refusal := gangs.get(gang):
                problems[record.name] = Cause("Unschedulable", f"Unschedulable: {refusal}")
        return problems

    async def rival(self, service: ServiceSnapshot, services: Mapping[Key, Object]) -> str | None:
        """Another party's waiting pod that would take devices which the service freed."""
        namespace = service.owner.namespace

        async def read_from(scope: str | None) -> list[rivals.Unplaced]:
            pods = self._kube.each(KINDS["Pod"].path(scope), fieldSelector="spec.nodeName=")
            return await rivals.unplaced_among(pods)

        async def read() -> list[rivals.Unplaced]:
            try:
                return await read_from(None)
            except ApiError as error:
                if error.status != 403:
                    raise
            # The operator is confined to some namespaces.
            return await read_from(namespace)

        unplaced = await self._shared(f"unplaced pods beside {namespace}", _EVENT_SECONDS, read)
        if unplaced is None:
            return "(if there is one: pods cannot be listed)"
        return rivals.among(unplaced, service, await self._nodes(), services)

    async def _misfit(self, template: Template) -> Cause | None:
        if (nodes := await self._nodes()) is None:
            return None
        pods = template.load()["pods"]
        for pod in pods:
            if why := capacity.why_no_node_fits(pod["spec"], list(nodes.values())):
                return Cause("NoNodeFits", f"no node could ever hold it: {why}")
            # An instance can have hundreds of pods, and a cluster thousands of nodes.
            await asyncio.sleep(0)
        group = superpods.group_of(pods)
        why = superpods.why_none_fits(group, nodes.values()) if group else None
        return Cause("NoNodeFits", why) if why else None

    async def keep_in_one_superpod(self, items: list[Object]) -> bool:
        """Complete an instance's new pods. False if they must wait until the nodes can be read."""
        group = superpods.group_of([item for item in items if item["kind"] == "Pod"])
        if group and self._reads_nodes:
            if (nodes := await self._nodes()) is None:
                return False
            superpods.confine(group, nodes.values())
        return True

    async def required_limits(self, namespace: str) -> set[str]:
        """The resources on which a quota of the namespace wants every container limited."""
        quotas = await self._kube.items(path_of("v1", "ResourceQuota", namespace))
        return limits.required_by(quotas)

    async def claim(self, namespace: str, name: str) -> Object | None:
        """A PersistentVolumeClaim, if the namespace has it."""
        return await self._kube.find(path_of("v1", "PersistentVolumeClaim", namespace, name))

    async def last_log_line(self, namespace: str, pod: str, container: str) -> str:
        """Empty if it cannot be read. It is kept for a while, so that status changes slowly."""
        path = f"{KINDS['Pod'].path(namespace, pod)}/log"

        async def read() -> str:
            query = {"container": container, "tailLines": "1"}
            return await self._kube.text(path, None, _LOG_SECONDS, **query)

        return await self._shared(f"log of {namespace}/{pod}", _PROGRESS_SECONDS, read) or ""

    async def log_tails(self, namespace: str, pods: list[Pod]) -> dict[str, str]:
        """The end of the engine's log in the first few of these pods, where a node still has it."""

        async def tail(pod: Pod) -> str:
            if pod.holds_secrets and not pod.guarded:
                return _NOT_KEPT
            path = f"{KINDS['Pod'].path(namespace, pod.name)}/log"
            bounds = {"tailLines": str(_LOG_LINES), "limitBytes": str(_LOG_BYTES_READ)}
            try:
                text = await self._kube.text(
                    path, None, _LOG_SECONDS, container=engine_pod.CONTAINER, **bounds
                )
            except TRANSIENT_ERRORS as error:
                log.info("The log of %s/%s is lost: %r", namespace, pod.name, error)
                return ""
            # limitBytes would cut off the end, which is the part that matters.
            return text[-_LOG_CHARACTERS:]

        ran = [pod for pod in pods if pod.started_at or pod.ending][:_LOG_PODS]
        tails = await asyncio.gather(*map(tail, ran))
        return {pod.name: text for pod, text in zip(ran, tails, strict=True) if text}
