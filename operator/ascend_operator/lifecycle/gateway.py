"""What a gateway's status says."""

from ascend_operator.api.gateway import ModelStatus
from ascend_operator.lifecycle.conditions import Routing, Verdict

_MOST_LINES = 10


def ready_pods(routing: Routing) -> int:
    return sum(pod.ready and pod.deadline is None for pod in routing.pods)


def ready(routing: Routing) -> Verdict:
    """The Ready condition, which holds while a client's request would reach a pod."""
    trouble = routing.trouble
    if routing.exposed and ready_pods(routing):
        return (
            Verdict("True", "Degraded", trouble.message) if trouble else Verdict("True", "Serving")
        )
    if trouble:
        return Verdict("False", *trouble)
    return Verdict("False", "Starting", "Waiting for a pod to be ready")


def rolled_out(accepted: Verdict, routing: Routing) -> Verdict:
    """The RolledOut condition, which holds once the latest spec runs in every pod."""
    if accepted.status != "True":
        return Verdict("False", accepted.reason, accepted.message.partition("\n")[0])
    if trouble := routing.trouble:
        return Verdict("False", "Stalled", trouble.message)
    if routing.awaited:
        return Verdict("False", "RollingOut", f"Waiting for {routing.awaited}")
    return Verdict("True", "Complete")


def models_resolved(models: list[ModelStatus]) -> Verdict:
    """The ModelsResolved condition. A service that is merely not ready is not left out."""
    left_out = [(model.name, side) for model in models for side in model.services if side.message]
    if not left_out:
        return Verdict("True", "Resolved")
    lines = [f"{name}: {side.message}" for name, side in left_out[:_MOST_LINES]]
    if len(left_out) > _MOST_LINES:
        lines.append(f"status.models has {len(left_out) - _MOST_LINES} more.")
    return Verdict("False", left_out[0][1].state, "\n".join(lines))
