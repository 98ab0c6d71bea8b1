"""Finds a waiting pod that would take the devices which a rollout frees for its own instance.

Kubernetes reserves nothing, and among pods of one priority it places the oldest first.
"""

from collections.abc import Iterable, Mapping

from ascend_operator.api.base import Object
from ascend_operator.api.status import Status
from ascend_operator.controller.queue import Key
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import capacity, conditions, observed
from ascend_runtime import contract


def _service_of(pod: Object) -> Key:
    metadata = pod["metadata"]
    return metadata["namespace"], metadata.get("labels", {}).get(contract.SERVICE_LABEL, "")


def _priority(pod: Object) -> int:
    return int(pod["spec"].get("priority", 0))


def among(
    unplaced: Iterable[Object],
    service: ServiceSnapshot,
    nodes: Mapping[str, capacity.Node] | None,
    services: Mapping[Key, Object],
) -> str | None:
    """The namespace and name of the first such pod. Without `nodes`, any node may suit it."""
    own, pods = (service.owner.namespace, service.owner.name), list(unplaced)
    priority = max((_priority(pod) for pod in pods if _service_of(pod) == own), default=0)
    holders = [pod for pod in service.engine_pods if pod.node]
    resources = {pod.device_request[0] for pod in holders}
    held = nodes and [nodes[name] for name in {pod.node for pod in holders} & nodes.keys()]
    for pod in pods:
        seen, key = observed.pod(pod), _service_of(pod)
        is_waiting = seen.unschedulable and seen.device_request[0] in resources
        if key == own or not is_waiting or _priority(pod) < priority:
            continue
        if held and capacity.why_no_node_fits(pod["spec"], held):
            continue
        # Two rollouts would otherwise wait for each other.
        status = Status.model_validate(services.get(key, {}).get("status", {}))
        if not conditions.will_make_room(status):
            return f"{key[0]}/{seen.name}"
    return None
