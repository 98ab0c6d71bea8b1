"""One instance's next phase, from its pods. An instance starts, fails and restarts as a whole."""

from dataclasses import dataclass
from typing import Any

from ascend_operator.api.spec import Repair
from ascend_operator.api.status import AvoidedNode, Instance, Phase
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.lifecycle.devices import Fault, Faults
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.lifecycle.rollout import InstanceTemplate
from ascend_operator.plan import names
from ascend_runtime.contract import PEER_VANISHED, PEER_VANISHED_BEFORE

# A failed instance has nothing left to drain.
FAILURE_GRACE_SECONDS = 15
# A pod that outstays its deadline by this is on a lost node, and is no longer waited for.
_OVERDUE_SECONDS = 15
_WITNESS_SECONDS = 20
_LONGEST_DELAY_SECONDS = 300
# An instance that served for this long starts its back-off afresh.
_STABLE_SECONDS = 600
# A failed startup probe ends the pod with the engine's own last words, so it gets to go first.
_PROBE_MARGIN_SECONDS = 90
_MOST_AVOIDED_NODES = 16
# Long enough for a scheduler to give freed devices to the pods that already wait.
_ROOM_SECONDS = 60
_NO_SCHEDULER = Cause(
    "SchedulerMissing",
    "no scheduler has placed or refused its pods; check the pool's scheduler and its queue",
)


@dataclass(frozen=True)
class RepairContext:
    """What decides an instance's next phase, apart from the instance and its pods."""

    now: float
    repair: Repair
    faults: Faults
    # Tells instances of different services apart, so that they back off differently.
    service: str


def enter(
    record: Instance, phase: Phase, now: float, cause: Cause | None = None, **changes: Any
) -> Instance:
    """The instance at the start of a new phase, with what keeps it from being ready there."""
    fresh = {"phase": phase, "since": int(now), "warning": None, **_said(cause)}
    return record.model_copy(update=fresh | changes)


def _said(cause: Cause | None) -> dict[str, Any]:
    return {"reason": cause and cause.reason, "message": cause and cause.message}


def _with(record: Instance, **values: Any) -> Instance:
    unchanged = all(getattr(record, field) == value for field, value in values.items())
    return record if unchanged else record.model_copy(update=values)


def pods_still_terminating(pods: list[Pod], now: float) -> bool:
    """Whether any of these pods may still be running, and so still hold its devices."""
    return any(pod.deadline is None or now < pod.deadline + _OVERDUE_SECONDS for pod in pods)


def start_again(record: Instance, epoch: int, context: RepairContext) -> Instance:
    """The instance at a new start, no longer barred from nodes whose fault has cleared."""
    avoided = [n for n in record.avoided_nodes or () if not _has_cleared(n, context.faults)]
    return enter(
        record, "Starting", context.now, epoch=epoch, complete=False, avoided_nodes=avoided or None
    )


def _has_cleared(node: AvoidedNode, faults: Faults) -> bool:
    down = (fault.network and not fault.still_works for fault in faults.get(node.name, ()))
    return node.required and not any(down)


def _avoiding(record: Instance, node: str, *, required: bool = False) -> Instance:
    others = [known for known in record.avoided_nodes or () if known.name != node]
    avoided = [*others, AvoidedNode(name=node, required=required)]
    return _with(record, avoided_nodes=avoided[-_MOST_AVOIDED_NODES:])


def _restart(record: Instance, cause: Cause | None, now: float, **changes: int) -> Instance:
    """Without a cause, the last one stands."""
    if cause:
        record = _with(record, last_failure=cause.message, last_failure_reason=cause.reason)
    values = {"restarts": record.restarts + 1, "delay_seconds": 0}
    return enter(record, "Restarting", now, None, **(values | changes))


def _failures_in_a_row(record: Instance, now: float) -> int:
    stable = record.phase == "Ready" and now - record.since >= _STABLE_SECONDS
    return 0 if stable else record.failures


def _fail(record: Instance, cause: Cause, context: RepairContext) -> Instance:
    failures, cap = _failures_in_a_row(record, context.now) + 1, context.repair.max_restarts
    if cap is not None and failures > cap:
        record = _with(record, last_failure=cause.message, last_failure_reason=cause.reason)
        kept = cause.of(f"kept for inspection after {cap} restarts")
        return enter(record, "Failed", context.now, kept, failures=failures)
    delay = 1 if failures == 1 else min(5 * 2 ** min(failures - 1, 10), _LONGEST_DELAY_SECONDS)
    return _restart(record, cause, context.now, failures=failures, delay_seconds=delay)


def _placement_deadline(record: Instance, pods: list[Pod], context: RepairContext) -> float:
    """From the first pod placed: pods are bound one by one, however long they have waited."""
    placed = [max(record.since, pod.placed_at) for pod in pods if pod.node]
    created = max([record.since, *(pod.created_at for pod in pods)])
    return min(placed, default=created) + context.repair.placement_seconds


def _startup_deadline(record: Instance, pods: list[Pod]) -> float | None:
    """The kubelet runs no probe while a mount or a pull fails, so the limit is kept here too."""
    allowed = [pod.startup_seconds for pod in pods if pod.startup_seconds]
    if not allowed or not all(pod.node for pod in pods):
        return None
    began = max(record.since, *(pod.placed_at for pod in pods))
    if all(pod.started_at for pod in pods):
        began = max(began, *(pod.started_at for pod in pods)) + _PROBE_MARGIN_SECONDS
    return began + max(allowed)


def _unready_limit(pods: list[Pod], context: RepairContext) -> int:
    """Loading the weights again would not mend a sidecar, so it gets as long as a start does."""
    unready, usual = [pod for pod in pods if not pod.ready], context.repair.unready_seconds
    if any(pod.unready_reason != "SidecarNotReady" for pod in unready):
        return usual
    return max([usual, *(pod.startup_seconds or 0 for pod in unready)])


def _release_partial_placement(record: Instance, cause: Cause, context: RepairContext) -> Instance:
    """Rivals that let go together must not return together."""
    spread = int(names.digest([context.service, record.name, record.epoch]), 16)
    delay = 1 + spread % max(8, min(context.repair.placement_seconds, _LONGEST_DELAY_SECONDS))
    released = cause.of("gave its devices back, as not all its pods were placed")
    return _restart(record, released, context.now, delay_seconds=delay)


def make_room(record: Instance, pods: list[Pod], waiting: str, context: RepairContext) -> Instance:
    """Free the devices of an instance that is stuck before its start, for one that has served."""
    stuck = next((pod for pod in pods if pod.node and pod.trouble and not pod.started_at), None)
    if record.phase != "Starting" or stuck is None:
        return record
    cause = Cause(stuck.trouble_reason, f"{stuck.name}: {stuck.trouble}")
    released = cause.of(f"gave its devices back for {waiting}")
    return _restart(record, released, context.now, delay_seconds=_ROOM_SECONDS)


def _is_witness(pod: Pod) -> bool:
    return any(words in (pod.ending or "") for words in (PEER_VANISHED, PEER_VANISHED_BEFORE))


def in_order_of_blame(pods: list[Pod]) -> list[Pod]:
    """The pods that have ended, with the one that best knows the cause first."""
    return sorted((p for p in pods if p.ending), key=lambda pod: (_is_witness(pod), pod.ended_at))


def _culprit(pods: list[Pod], now: float) -> Pod | None:
    """A pod that only saw its peer vanish often ends before that peer does, so wait a little."""
    ended = in_order_of_blame(pods)
    if not ended:
        return None
    peer_may_follow = len(ended) < len(pods) and now < ended[0].ended_at + _WITNESS_SECONDS
    return None if _is_witness(ended[0]) and peer_may_follow else ended[0]


def _device_faults(pods: list[Pod], faults: Faults) -> list[tuple[Pod, Fault]]:
    return [(p, f) for p in pods for f in faults.get(p.node, ()) if f.device in p.devices]


def _described(pod: Pod, fault: Fault) -> str:
    part = "the network port of device" if fault.network else "device"
    return f"{pod.name}: {part} {fault.device} of node {pod.node} reports {fault.description}"


def _after_device_fault(
    record: Instance, pod: Pod, fault: Fault, context: RepairContext
) -> Instance:
    # The plugin withdraws a broken chip, but goes on offering one whose link is down.
    record = _avoiding(record, pod.node, required=fault.network)
    cause = Cause("DeviceFault", _described(pod, fault))
    can_drain = fault.network and record.phase == "Ready"
    return _restart(record, cause, context.now) if can_drain else _fail(record, cause, context)


def _lost_pod(record: Instance, pods: list[Pod], size: int) -> Cause | None:
    if orphaned := next((pod for pod in pods if pod.ending_reason == "NodeLost"), None):
        return Cause("NodeLost", f"{orphaned.name}: {orphaned.ending}")
    if leaving := next((pod for pod in pods if pod.deadline is not None), None):
        how = "evicted" if leaving.evicted else "deleted"
        return Cause("PodDeleted", f"pod {leaving.name} was {how}")
    missing = record.complete and len(pods) < size
    return Cause("PodDeleted", "one of its pods was deleted") if missing else None


def _unready(record: Instance, pods: list[Pod], context: RepairContext) -> Instance:
    unready = [pod for pod in pods if pod.ending or not pod.ready]
    pod = min(unready, key=lambda pod: pod.unready_reason == "SidecarNotReady")
    part = "a sidecar of " if pod.unready_reason == "SidecarNotReady" else ""
    lapse = f"{part}{pod.name} on node {pod.node} is not ready"
    detail = f": {pod.trouble}" if pod.trouble else ""
    cause, now = Cause(pod.unready_reason, lapse + detail), context.now
    if record.phase == "Ready":
        return enter(record, "Unready", now, cause, failures=_failures_in_a_row(record, now))
    if now < record.since + (limit := _unready_limit(pods, context)):
        return _with(record, **_said(cause))
    return _fail(record, Cause(cause.reason, f"{lapse} after {limit} s{detail}"), context)


def _starting(
    record: Instance, pods: list[Pod], size: int, blocker: Cause | None, context: RepairContext
) -> Instance:
    now, unplaced = context.now, [pod for pod in pods if not pod.node]
    troubles = (Cause(p.trouble_reason, p.trouble).of(p.name) for p in pods if p.trouble)
    cause = blocker or next(troubles, None)
    if unplaced and any(_has_cleared(n, context.faults) for n in record.avoided_nodes or ()):
        # A pod's affinity cannot be changed, so only new pods can use that node again.
        return enter(record, "Restarting", now, delay_seconds=0)
    if now >= _placement_deadline(record, pods, context) and (unplaced or blocker):
        cause = cause or _NO_SCHEDULER
        if len(unplaced) < len(pods):
            return _release_partial_placement(record, cause, context)
    if (deadline := _startup_deadline(record, pods)) and now >= deadline and len(pods) == size:
        slowest = min(pods, key=lambda pod: (not pod.trouble, pod.started_at > 0, pod.ready))
        cause = cause or Cause("StartupTimeout", f"{slowest.name} is not ready")
        late = cause.of(f"did not start in {slowest.startup_seconds} s")
        return _fail(_avoiding(record, slowest.node), late, context)
    barred = [node.name for node in record.avoided_nodes or () if node.required]
    if cause and unplaced and barred:
        cause = cause.of(f"kept off {', '.join(barred)} while a device's network port is down")
    # A lone pod has no peer that could have met it, so until it serves it is simply made again.
    return _with(record, complete=1 < size == len(pods), **_said(cause))


def _running(
    record: Instance,
    pods: list[Pod],
    template: InstanceTemplate,
    blocker: Cause | None,
    context: RepairContext,
) -> Instance:
    now, size = context.now, template.size
    if lost := _lost_pod(record, pods, size):
        failures = 0 if record.phase == "Failed" else _failures_in_a_row(record, now)
        return _restart(record, lost, now, failures=failures)
    if record.phase == "Failed":
        cap = context.repair.max_restarts
        return _restart(record, None, now) if cap is None or record.failures <= cap else record
    faults = _device_faults(pods, context.faults)
    for pod, fault in faults:
        if fault.stops(uses_network=size > 1 or template.pairing is not None):
            whole = _with(record, complete=len(pods) == size)
            return _after_device_fault(whole, pod, fault, context)
    if first := _culprit(pods, now):
        record = _with(record, complete=len(pods) == size)
        if first.ending_reason == "DeviceAllocationFailed":
            record = _avoiding(record, first.node)
        return _fail(record, Cause(first.ending_reason, f"{first.name}: {first.ending}"), context)

    if len(pods) >= size and all(pod.ready and not pod.ending for pod in pods):
        if record.phase != "Ready":
            record = enter(record, "Ready", now, complete=True, has_served=True, avoided_nodes=None)
        return _with(record, warning=_described(*faults[0]) if faults else None)
    if record.phase == "Starting":
        return _starting(record, pods, size, blocker, context)
    return _unready(record, pods, context)


def advance(
    record: Instance,
    pods: list[Pod],
    template: InstanceTemplate,
    blocker: Cause | None,
    context: RepairContext,
) -> Instance | None:
    """The instance after what its pods show, or None once a draining one is gone.

    `blocker` is why its pods cannot be created, placed or deleted, where they do not say.
    """
    if record.phase in ("Ready", "Unready"):
        # Earlier releases did not record this.
        record = _with(record, has_served=True)
    if record.phase in ("Draining", "Restarting"):
        if pods_still_terminating(pods, context.now):
            return _with(record, **_said(blocker))
        return None if record.phase == "Draining" else enter(record, "Waiting", context.now)
    if record.phase == "Waiting":
        return record
    return _running(record, pods, template, blocker, context)


def deadlines(record: Instance, pods: list[Pod], context: RepairContext) -> list[float]:
    """The moments at which time alone could change the instance."""
    if record.phase in ("Restarting", "Draining"):
        return [pod.deadline + _OVERDUE_SECONDS for pod in pods if pod.deadline]
    if record.phase == "Waiting":
        return [record.since + record.delay_seconds]
    found = [pod.ended_at + _WITNESS_SECONDS for pod in pods if _is_witness(pod)]
    if record.phase == "Unready":
        return [*found, record.since + _unready_limit(pods, context)]
    if record.phase == "Starting":
        placing = record.message or not all(pod.node for pod in pods)
        found += [_placement_deadline(record, pods, context)] if placing else []
        return [*found, *filter(None, [_startup_deadline(record, pods)])]
    return []
