"""The little that decisions need of a pod, with the real cause of any trouble lifted out."""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from ascend_operator.api.base import Object
from ascend_operator.lifecycle.causes import Cause, Reason, one_line
from ascend_runtime import contract
from ascend_runtime.router.fleet.traits import TRAITS_ANNOTATION

__all__ = ["Pod", "device_request", "last_warnings", "one_line", "pod"]

_HELD_DEVICES = "huawei.com/AscendReal"
_MOST_DIGITS = 9
_ROUTINE_WAITS = ("ContainerCreating", "PodInitializing")
_IMAGE_WAITS = ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")
# The pod's name says enough of these.
_OWN_CONTAINERS = ("engine", "inspect", "router", contract.MODEL_CACHE_CONTAINER)
# torch_npu's own exception, which is all that an engine says when a device is full.
_DEVICE_IS_FULL = "NPU out of memory"
_NEEDS_VOLCANO = (
    "With volcanoType=true, MindCluster's default, the device plugin gives part of a node only to "
    "pods that Volcano placed. Set the Helm value scheduler=volcano, then run aisctl restart "
    "on the service; or run the plugin with -volcanoType=false."
)


class Pod(NamedTuple):
    """A pod of a service, as the controller caches it."""

    name: str
    uid: str
    role: str = ""
    instance: str = ""
    epoch: int = 0
    node: str = ""
    devices: tuple[str, ...] = ()
    ready: bool = False
    succeeded: bool = False
    # When the pod must be gone, if it is being deleted.
    deadline: float | None = None
    evicted: bool = False
    unschedulable: bool = False
    # Why it is not running yet.
    trouble: str | None = None
    trouble_reason: Reason = "PodBlocked"
    # Why it ended, and when.
    ending: str | None = None
    ending_reason: Reason = "InstanceFailed"
    ended_at: float = 0
    # The termination message, whole.
    message: str = ""
    # When it was created, when it got its node, and when its last container began to run.
    created_at: float = 0
    placed_at: float = 0
    started_at: float = 0
    # It has a node, and no container has been tried. Only events can say what holds it up.
    is_being_set_up: bool = False
    # Since when its init container waits for the model cache, or when it gave up.
    awaits_model_since: float = 0
    missed_model_at: float = 0
    # How long its startup probe allows.
    startup_seconds: int | None = None
    # What it would mean if it were not ready.
    unready_reason: Reason = "InstanceUnready"
    # The device plugin's resource, and how many of it the pod asks for.
    device_request: tuple[str, int] = ("", 0)
    # What its labels and annotations say of the template that it was made from.
    template: str = ""
    pairing: str | None = None
    instance_size: int = 0
    # It asks for its service's key, and keeps its secrets out of its log.
    guarded: bool = False
    # One of its variables comes from a Secret, or holds a URL with a password.
    holds_secrets: bool = False
    # It takes requests, and a release that told the router nothing of its flags started it.
    lacks_traits: bool = False
    address: str = ""
    # What a router has been told of waking its service.
    wake: str = ""


def _seconds(timestamp: str | None) -> float:
    return datetime.fromisoformat(timestamp).timestamp() if timestamp else 0


def _number(text: str) -> int:
    """0 for anything that the operator could not have written."""
    return int(text) if text.isdecimal() and len(text) <= _MOST_DIGITS else 0


def _in_container(container: Object, cause: Cause) -> Cause:
    name = container.get("name", "engine")
    return cause if name in _OWN_CONTAINERS else cause.of(f"container {name}")


def _why_ended(ended: Object) -> Cause:
    if ended.get("reason") == "OOMKilled":
        return Cause("OutOfMemory", "out of host memory (OOMKilled); raise its memory limit")
    message = one_line(ended.get("message") or f"exited with code {ended.get('exitCode')}")
    return Cause("OutOfMemory" if _DEVICE_IS_FULL in message else "InstanceFailed", message)


def _why_waiting(container: Object) -> Cause | None:
    waiting = container.get("state", {}).get("waiting", {})
    word, message = waiting.get("reason"), waiting.get("message", "")
    if not waiting or (word in _ROUTINE_WAITS and not message):
        return None
    reason: Reason = "ImagePullFailed" if word in _IMAGE_WAITS else "PodBlocked"
    if reason == "PodBlocked" and (last := container.get("lastState", {}).get("terminated")):
        before = _why_ended(last)
        message = before.message
        reason = "OutOfMemory" if before.reason == "OutOfMemory" else reason
    return _in_container(container, Cause(reason, one_line(f"{word}: {message}")))


def _why_node_ended_it(status: Object, spec: Object) -> Cause:
    word = status.get("reason", "Failed")
    message = one_line(f"{word}: {status['message']}")
    if word != "UnexpectedAdmissionError":
        return Cause("InstanceFailed", message)
    advice = "" if spec.get("schedulerName") == "volcano" else f". {_NEEDS_VOLCANO}"
    return Cause("DeviceAllocationFailed", message.rstrip(".") + advice)


def _unready_reason(conditions: dict[str, Object], main: list[Object]) -> Reason:
    ready = conditions.get("Ready", {})
    if ready.get("status") == "True" or not (main and all(c.get("ready") for c in main)):
        return "InstanceUnready"
    if conditions.get("ContainersReady", {}).get("status") == "False":
        return "SidecarNotReady"
    # For a silent node, the control plane changes this condition and leaves the containers' alone.
    return "InstanceUnready" if ready.get("reason") == "ReadinessGatesNotReady" else "NodeLost"


def _startup_seconds(spec: Object) -> int | None:
    probes = (c["startupProbe"] for c in spec.get("containers", ()) if "startupProbe" in c)
    allowed = (
        p.get("initialDelaySeconds", 0) + p["periodSeconds"] * p["failureThreshold"] for p in probes
    )
    return max(allowed, default=None)


def device_request(spec: Object) -> tuple[str, int]:
    """The device plugin's resource that a pod asks for, and how many of it."""
    requests = (
        (resource, _number(count))
        for container in spec.get("containers", ())
        for resource, count in container.get("resources", {}).get("limits", {}).items()
        if resource.startswith("huawei.com/")
    )
    return next(requests, ("", 0))


def _holds_secrets(spec: Object) -> bool:
    containers = spec.get("containers", ())
    variables = [variable for c in containers for variable in c.get("env", ())]
    return any("secretRef" in source for c in containers for source in c.get("envFrom", ())) or any(
        "secretKeyRef" in variable.get("valueFrom", {}) or "@" in variable.get("value", "")
        for variable in variables
    )


def pod(raw: Object) -> Pod:
    """Reduce a pod, as the API server gives it."""
    metadata, spec, status = raw["metadata"], raw["spec"], raw.get("status", {})
    labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
    initial, main = status.get("initContainerStatuses", []), status.get("containerStatuses", [])
    scheduled = conditions.get("PodScheduled", {})
    unschedulable = scheduled.get("status") == "False"
    trouble = next(filter(None, map(_why_waiting, initial + main)), None)
    if unschedulable:
        trouble = Cause("Unschedulable", one_line(f"Unschedulable: {scheduled.get('message', '')}"))

    # The kubelet starts a native sidecar again, whatever the pod's own restart policy.
    sidecars = {c["name"] for c in spec.get("initContainers", ()) if c.get("restartPolicy")}
    # A sidecar keeps the pod running after its engine has ended.
    ended = [
        (container, state)
        for container in initial + main
        if (state := container.get("state", {}).get("terminated"))
        and container.get("name") not in sidecars
        and (state.get("exitCode") or container in main)
    ]
    container, first = ended[0] if ended else ({}, {})
    ending = _in_container(container, _why_ended(first)) if ended else None
    if status.get("phase") in ("Failed", "Succeeded"):
        ending = ending or Cause("InstanceFailed", "it ended")
        ending = _why_node_ended_it(status, spec) if status.get("message") else ending
    disruption = conditions.get("DisruptionTarget", {})
    if disruption.get("reason") == "DeletionByPodGC" and spec.get("nodeName") and not ended:
        ending = Cause("NodeLost", f"its node {spec['nodeName']} was deleted or is out of service")
    starts = [_seconds(c.get("state", {}).get("running", {}).get("startedAt")) for c in main]
    gates = (c.get("state", {}) for c in initial if c.get("name") == contract.AWAIT_MODEL_CONTAINER)
    gate: Object = next(gates, {})
    gave_up = gate.get("terminated", {})
    held = annotations.get(_HELD_DEVICES)
    return Pod(
        name=metadata["name"],
        uid=metadata["uid"],
        address=status.get("podIP", ""),
        wake=annotations.get(contract.WAKE_ANNOTATION, ""),
        role=labels.get(contract.ROLE_LABEL, ""),
        instance=labels.get(contract.INSTANCE_LABEL, ""),
        epoch=_number(labels.get(contract.EPOCH_LABEL, "")),
        node=spec.get("nodeName", ""),
        devices=tuple(held.split(",")) if held else (),
        ready=conditions.get("Ready", {}).get("status") == "True",
        succeeded=bool(ended) and not any(state.get("exitCode") for _, state in ended),
        deadline=_seconds(metadata.get("deletionTimestamp")) or None,
        evicted=disruption.get("status") == "True",
        unschedulable=unschedulable,
        trouble=trouble.message if trouble else None,
        trouble_reason=trouble.reason if trouble else "PodBlocked",
        ending=ending.message if ending else None,
        ending_reason=ending.reason if ending else "InstanceFailed",
        ended_at=_seconds(first.get("finishedAt")),
        message=first.get("message", ""),
        created_at=_seconds(metadata.get("creationTimestamp")),
        placed_at=0 if unschedulable else _seconds(scheduled.get("lastTransitionTime")),
        started_at=max(starts) if starts and all(starts) else 0,
        is_being_set_up=bool(spec.get("nodeName"))
        and not (trouble or ending)
        and all("waiting" in c.get("state", {}) for c in initial + main),
        awaits_model_since=_seconds(gate.get("running", {}).get("startedAt")),
        missed_model_at=_seconds(gave_up.get("finishedAt")) if gave_up.get("exitCode") else 0,
        startup_seconds=_startup_seconds(spec),
        unready_reason=_unready_reason(conditions, main),
        device_request=device_request(spec),
        template=labels.get(contract.TEMPLATE_LABEL, ""),
        pairing=labels.get(contract.PAIRING_LABEL),
        instance_size=_number(annotations.get(contract.INSTANCE_SIZE_ANNOTATION, "")),
        guarded=contract.GUARDED_ANNOTATION in annotations,
        holds_secrets=_holds_secrets(spec),
        lacks_traits=contract.HTTP_PORTS_ANNOTATION in annotations
        and TRAITS_ANNOTATION not in annotations,
    )


def last_warnings(events: Iterable[Object]) -> dict[str, str]:
    """By pod UID, the kubelet's last warning, unless the pod has since reached a further step."""

    def order(event: Object) -> tuple[float, bool]:
        return _seconds(event.get("lastTimestamp")), event.get("type") != "Warning"

    last = {event["involvedObject"].get("uid"): event for event in sorted(events, key=order)}
    return {
        uid: one_line(f"{event.get('reason')}: {event.get('message', '')}")
        for uid, event in last.items()
        # A pod that has a node is past what the scheduler said.
        if event.get("type") == "Warning" and event.get("reason") != "FailedScheduling"
    }
