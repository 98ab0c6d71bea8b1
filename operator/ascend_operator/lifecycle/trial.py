"""What a rollout learns from its new instances: that they find no room, fail or serve."""

from collections.abc import Iterator

from ascend_operator.api.status import Instance, Trial
from ascend_operator.lifecycle import pace
from ascend_operator.lifecycle.repair import RepairContext
from ascend_operator.lifecycle.rollout import Goal, TemplateOf
from ascend_operator.lifecycle.room import lacks_room
from ascend_operator.plan import names

# A scheduler gets this long to place a new instance before an old one stops for it.
_ROOM_SECONDS = 10
# Causes that seldom pass by themselves get this long, and others repair.placementSeconds.
_LASTING_SECONDS = 30
_LASTING = ("ImagePullFailed", "NoNodeFits")
# These say nothing of a revision, unless they repeat.
_OF_THE_NODE = ("DeviceAllocationFailed", "DeviceFault", "NodeLost", "PodDeleted")
_REPEATS = 3
# If the revision that served no longer starts either, the two take turns of this length.
_TURN_SECONDS = 300


def _patience(record: Instance, context: RepairContext) -> int:
    usual = context.repair.placement_seconds
    return min(usual, _LASTING_SECONDS) if record.reason in _LASTING else usual


def _failure(record: Instance, context: RepairContext) -> str | None:
    """Why an instance cannot start, once that is more than bad luck."""
    if record.phase == "Ready":
        return None
    has_failed = record.failures and record.last_failure_reason not in _OF_THE_NODE
    let_go = record.phase in ("Restarting", "Waiting") and record.delay_seconds > 0
    let_go = let_go and not record.failures
    if has_failed or let_go or record.failures >= _REPEATS or record.phase == "Failed":
        return f"{record.name}: {record.last_failure}"
    is_late = context.now >= record.since + _patience(record, context)
    is_stuck = record.phase == "Starting" and record.message and is_late
    return f"{record.name}: {record.message}" if is_stuck else None


def _has_waited_for_room(record: Instance, context: RepairContext) -> bool:
    is_due = context.now >= record.since + min(_ROOM_SECONDS, context.repair.placement_seconds)
    return lacks_room(record) and (is_due or record.phase != "Starting")


def continued(goal: Goal) -> Trial:
    """What still holds of the stored trial. Other templates, or another count, start afresh."""
    trial, templates = goal.trial, names.digest(goal.hashes)
    if trial.templates != templates:
        return Trial(templates=templates)
    in_place = {r: count for r, count in trial.in_place.items() if goal.replicas.get(r) == count}
    return trial.model_copy(update={"in_place": in_place})


def _is_no_better(old: list[Instance], context: RepairContext) -> bool:
    """Whether some role's old instances all failed to come back."""
    return any(
        all(not r.has_served and _failure(r, context) for r in old if r.role == role)
        for role in {record.role for record in old}
    )


def advance(
    records: list[Instance], goal: Goal, template_of: TemplateOf, context: RepairContext
) -> Trial:
    """The goal's trial, after what the instances show."""
    trial, now = goal.trial, context.now
    alive = [record for record in records if record.phase != "Draining"]
    new = [record for record in alive if goal.is_met_by(record, template_of)]
    old = [record for record in alive if not goal.is_met_by(record, template_of)]
    if trial.reverted_at is not None:
        is_due = now >= trial.reverted_at + _TURN_SECONDS and _is_no_better(old, context)
        return Trial(templates=trial.templates) if is_due or goal.served is None else trial

    paces, untried = (
        pace.of(records, goal, template_of),
        pace.untried_roles(records, goal, template_of),
    )
    is_freeing = len(alive) < len(records)
    on_trial = [r for r in new if r.role in untried and pace.can_go_back(goal, r.role)]
    failures = {role: why for role, why in trial.failures.items() if role in untried}
    for record in sorted(on_trial, key=lambda record: record.phase == "Ready"):
        may_find_room = lacks_room(record) and (is_freeing or paces[record.role].surge > 0)
        if record.phase == "Ready":
            failures.pop(record.role, None)
        elif not may_find_room and (why := _failure(record, context)):
            failures[record.role] = why
    if failures:
        took_a_place = any(goal.replicas[role] and not paces[role].surge for role in untried)
        crowds_out = any(_has_waited_for_room(r, context) for r in alive if r not in on_trial)
        reverted_at = int(now) if took_a_place or crowds_out else None
        return trial.model_copy(update={"failures": failures, "reverted_at": reverted_at})

    # What can be tried beside the old instances is tried before any of them stops.
    is_trying = any(r.phase != "Ready" and not lacks_room(r) for r in on_trial)
    in_place = dict(trial.in_place)
    if not (is_freeing or is_trying or goal.rollout.paused):
        for role in {record.role for record in new if _has_waited_for_room(record, context)}:
            if any(record.role == role for record in old) and pace.may_go_in_place(goal, role):
                in_place[role] = goal.replicas[role]
    return trial.model_copy(update={"failures": {}, "in_place": in_place})


def is_complete(records: list[Instance], goal: Goal, template_of: TemplateOf) -> bool:
    """Whether the goal's revision has served, and no instance of another stays."""
    if goal.served and goal.served.hashes == goal.hashes:
        return True
    is_alone = all(r.phase == "Draining" or goal.is_met_by(r, template_of) for r in records)
    return is_alone and not pace.untried_roles(records, goal, template_of)


def deadlines(records: list[Instance], goal: Goal, context: RepairContext) -> Iterator[float]:
    """The moments at which time alone could change the trial."""
    if goal.trial.reverted_at is not None:
        yield goal.trial.reverted_at + _TURN_SECONDS
    for record in records:
        if record.phase == "Starting" and record.message:
            yield record.since + min(_ROOM_SECONDS, context.repair.placement_seconds)
            yield record.since + _patience(record, context)
