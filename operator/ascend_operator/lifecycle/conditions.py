"""What status says: the conditions, each with its real cause."""

from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from ascend_operator.api.status import Condition, Instance, Status
from ascend_operator.lifecycle import pace, rollout, room
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.lifecycle.scaling import staying

_RIVAL = "No old instance stops for it, since its devices would go to the waiting pod"


class Verdict(NamedTuple):
    """A condition without its type and times."""

    status: Literal["True", "False", "Unknown"]
    reason: str
    message: str = ""


class Routing(NamedTuple):
    """The state of a service's routers, and of the objects that go with them."""

    # The pods of the service's Deployments.
    pods: list[Pod]
    # The Service that clients use exists, and is ours.
    exposed: bool = True
    # An object that is not yet as rendered, or a Deployment whose pods are not all new and ready.
    awaited: str | None = None
    # What the cluster refused the operator, other than an instance's pods.
    refusal: Cause | None = None
    # Why a Deployment cannot create its pods.
    pods_refused: Cause | None = None

    @property
    def routes(self) -> bool:
        """Whether a client's request would reach a router."""
        routers = (pod for pod in self.pods if pod.role == "router" and pod.deadline is None)
        return self.exposed and any(pod.ready for pod in routers)

    @property
    def trouble(self) -> Cause | None:
        """What keeps a router or another object from being as rendered."""
        stuck = (
            Cause(
                "RouterBlocked" if pod.trouble_reason == "PodBlocked" else pod.trouble_reason,
                f"{pod.name}: {pod.trouble}",
            )
            for pod in self.pods
            if pod.trouble and pod.deadline is None
        )
        return self.refusal or self.pods_refused or next(stuck, None)


def _trouble(instances: list[Instance]) -> tuple[str, str] | None:
    """The reason and message of the first instance that is not simply starting."""
    for record in instances:
        if record.phase in ("Ready", "Draining"):
            continue
        # Earlier releases stored no reasons.
        otherwise = "InstanceFailed" if record.failures else "PodBlocked"
        if record.message:
            return record.reason or otherwise, f"{record.name}: {record.message}"
        if record.last_failure and (record.failures or record.delay_seconds):
            return record.last_failure_reason or otherwise, f"{record.name}: {record.last_failure}"
    return None


def count(instances: list[Instance], role: str, *phases: str) -> int:
    """How many of a role's instances are in one of these phases."""
    return sum(record.role == role and record.phase in phases for record in instances)


def ready(
    instances: list[Instance],
    goal: rollout.Goal,
    template_of: rollout.TemplateOf,
    routing: Routing,
    *,
    suspended: bool,
    asleep: bool = False,
) -> Verdict:
    """The Ready condition, which holds while any request can be served."""
    if suspended:
        return Verdict("False", "Suspended", "spec.suspend is set")
    if routing.refusal and not routing.routes:
        return Verdict("False", *routing.refusal)
    trouble, engines_serve = _trouble(instances), rollout.serves(instances, template_of)
    if routing.routes and engines_serve:
        if any(count(instances, role, "Ready") < wanted for role, wanted in goal.replicas.items()):
            message = trouble[1] if trouble else "Some instances are not ready"
            return Verdict("True", "Degraded", message)
        if routing.refusal:
            return Verdict("True", "Degraded", routing.refusal.message)
        warnings = (f"{record.name}: {record.warning}" for record in instances if record.warning)
        return Verdict("True", "Serving", next(warnings, ""))
    if trouble := trouble or (None if routing.routes else routing.trouble):
        return Verdict("False", *trouble)
    if asleep and routing.routes:
        return Verdict("False", "Asleep", "It is idle, and a request wakes it")
    if empty := [role for role, wanted in goal.replicas.items() if not wanted]:
        return Verdict("False", "ScaledToZero", f"The {empty[0]} role has no replicas")
    awaited = "a router" if engines_serve else "the engines"
    return Verdict("False", "Starting", f"Waiting for {awaited} to be ready")


def _awaits_room(record: Instance, instances: list[Instance], goal: rollout.Goal) -> bool:
    """Whether a new instance lacks only the room that the rollout is about to make."""
    if not room.lacks_room(record):
        return False
    is_beside = len(staying(instances, record.role)) > goal.replicas[record.role]
    is_freeing = any(other.phase == "Draining" for other in instances)
    was_made = record.role in goal.trial.in_place
    return is_freeing or was_made or (is_beside and pace.may_go_in_place(goal, record.role))


def _holds_canary(
    instances: list[Instance], goal: rollout.Goal, template_of: rollout.TemplateOf
) -> bool:
    if not any(pace.canary_size(goal, role) for role in goal.replicas):
        return False
    ready = Counter((str(r.role), goal.is_met_by(r, template_of)) for r in instances)
    return all(record.phase == "Ready" for record in instances) and all(
        (ready[role, True], ready[role, False]) == (limits.most_new, limits.fewest_old)
        for role, limits in pace.of(instances, goal, template_of).items()
    )


def progressing(
    instances: list[Instance], goal: rollout.Goal, template_of: rollout.TemplateOf
) -> Verdict:
    """The Progressing condition, which holds while instances are changing without trouble."""
    current = [record for record in instances if goal.is_met_by(record, template_of)]
    outdated = len(instances) - len(current)
    # Once the rollout has made room, only a lasting lack of it is trouble, and reverts it.
    is_changing = outdated or any(pace.can_go_back(goal, role) for role in goal.replicas)
    trouble = _trouble(
        [r for r in current if not (is_changing and _awaits_room(r, instances, goal))]
    )
    undeletable = (
        f"{r.name}: {r.message}" for r in instances if r.phase == "Draining" and r.message
    )
    if stuck := next(undeletable, None):
        return Verdict("False", "Stalled", stuck)
    if goal.served and goal.trial.reverted_at is not None:
        why = "; ".join(goal.trial.failures.values())
        back = f"Revision {goal.revision} failed, so {goal.served.revision} was brought back"
        return Verdict("False", "Stalled", f"{back}: {why}")
    if outdated:
        left = f"{outdated} instances still run an earlier revision"
        if goal.rollout.paused:
            return Verdict("False", "Paused", left)
        if trouble:
            message = f"{left}, held up by the new instance {trouble[1]}"
            unrivalled = replace(goal, rival=None)
            if goal.rival and any(_awaits_room(r, instances, unrivalled) for r in current):
                message = f"{message.rstrip('.')}. {_RIVAL} {goal.rival}"
            return Verdict("False", "Stalled", message)
        if _holds_canary(instances, goal, template_of):
            return Verdict("False", "Canary", f"{left}, until spec.rollout.canary is removed")
        return Verdict("True", "RollingOut", left)
    wanted = sum(goal.replicas.values())
    if len(instances) == wanted and all(record.phase == "Ready" for record in instances):
        return Verdict("False", "Complete")
    if trouble:
        return Verdict("False", "Stalled", trouble[1])
    return Verdict("True", "Starting", "Instances are starting or draining")


def will_make_room(status: Status) -> bool:
    """Whether a service's rollout will stop its own instances for those that find no devices."""
    progress = status.condition("Progressing")
    return progress is not None and (progress.reason == "RollingOut" or _RIVAL in progress.message)


def not_accepted(accepted: Verdict) -> Verdict:
    """What another condition says while the spec is not accepted."""
    return Verdict("False", accepted.reason, accepted.message.partition("\n")[0])


def rolled_out(accepted: Verdict, progress: Verdict, routing: Routing) -> Verdict:
    """The RolledOut condition, which holds once the latest spec runs everywhere and is ready."""
    if accepted.status != "True":
        return not_accepted(accepted)
    routers_done = routing.routes and not routing.awaited
    trouble = routing.refusal if routers_done else routing.trouble
    if trouble and progress.reason != "Stalled":
        return Verdict("False", "Stalled", trouble.message)
    if progress.reason != "Complete":
        return Verdict("False", progress.reason, progress.message)
    if not routers_done:
        return Verdict("False", "RollingOut", f"Waiting for {routing.awaited or 'a router'}")
    return Verdict("True", "Complete")


def kv_pool_ready(*, master_is_ready: bool) -> Verdict:
    """The KvPoolReady condition. Engines serve without their pool, so Ready does not follow it."""
    if master_is_ready:
        return Verdict("True", "MasterReady")
    return Verdict("False", "MasterNotReady", "The KV pool's master is not ready")


def engines_guarded(pods: list[Pod]) -> dict[str, Verdict]:
    """The EnginesGuarded condition, which is present only while some engine asks for no key."""
    lacking = sorted({pod.instance for pod in pods if not pod.guarded})
    if not lacking:
        return {}
    message = (
        f"These instances ask for no key: {', '.join(lacking)}. They gain it when they are next "
        "replaced, as by `aisctl restart`, unless `aisctl validate` names an obstacle"
    )
    return {"EnginesGuarded": Verdict("False", "KeyMissing", message)}


def stamped(
    verdicts: dict[str, Verdict], before: list[Condition], generation: int, now: float
) -> list[Condition]:
    """The verdicts as conditions. One whose status is unchanged keeps its transition time."""
    since = {(old.type, old.status): old.last_transition_time for old in before}
    stamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return [
        Condition(
            type=kind,
            status=verdict.status,
            reason=verdict.reason,
            message=verdict.message,
            observed_generation=generation,
            last_transition_time=since.get((kind, verdict.status), stamp),
        )
        for kind, verdict in verdicts.items()
    ]
