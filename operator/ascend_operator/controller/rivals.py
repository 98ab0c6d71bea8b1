"""Finds a waiting pod that would take the devices which a rollout frees for its own instance.

Kubernetes reserves nothing, and among pods of one priority it places the oldest first.
"""

from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

from ascend_operator.api.base import Object
from ascend_operator.api.status import Status
from ascend_operator.controller.queue import Key
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import capacity, conditions, observed
from ascend_runtime import contract


class Unplaced(NamedTuple):
    """A pod that asks for devices, and has no node."""

    # Its namespace, and its service if it has one.
    service: Key
    pod: observed.Pod
    spec: Object

    @property
    def priority(self) -> int:
        return int(self.spec.get("priority", 0))


async def unplaced_among(pods: AsyncIterator[Object]) -> list[Unplaced]:
    """Thousands may wait, so the first of a role's like pods stands for the others."""
    found: dict[object, Unplaced] = {}
    async for raw in pods:
        if (pod := observed.pod(raw)).device_request[0]:
            labels = raw["metadata"].get("labels", {})
            service = raw["metadata"]["namespace"], labels.get(contract.SERVICE_LABEL, "")
            likeness = service, pod.template or pod.name, pod.role, pod.unschedulable
            found.setdefault(likeness, Unplaced(service, pod, raw["spec"]))
    return list(found.values())


def among(
    unplaced: list[Unplaced],
    service: ServiceSnapshot,
    nodes: Mapping[str, capacity.Node] | None,
    services: Mapping[Key, Object],
) -> str | None:
    """The namespace and name of the first such pod. Without `nodes`, any node may suit it."""
    own = service.owner.namespace, service.owner.name
    priority = max((other.priority for other in unplaced if other.service == own), default=0)
    holders = [pod for pod in service.engine_pods if pod.node]
    resources = {pod.device_request[0] for pod in holders}
    held = nodes and [nodes[name] for name in {pod.node for pod in holders} & nodes.keys()]
    for other in unplaced:
        is_waiting = other.pod.unschedulable and other.pod.device_request[0] in resources
        if other.service == own or not is_waiting or other.priority < priority:
            continue
        if held and capacity.why_no_node_fits(other.spec, held):
            continue
        # Two rollouts would otherwise wait for each other.
        status = Status.model_validate(services.get(other.service, {}).get("status", {}))
        if not conditions.will_make_room(status):
            return f"{other.service[0]}/{other.pod.name}"
    return None
