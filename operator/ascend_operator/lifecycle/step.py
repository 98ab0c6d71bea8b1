"""Desired and observed state in, the next step out. Nothing here touches a cluster."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ascend_operator.api.status import Instance, Trial
from ascend_operator.lifecycle import pace, repair, rollout, room, trial
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.lifecycle.observed import Pod


@dataclass(frozen=True)
class Step:
    """What to do next. The instances must be recorded in status before any of the rest is done."""

    instances: list[Instance]
    last_epoch: int
    trial: Trial
    served_revision: str | None
    # Instances that still lack pods.
    to_start: list[Instance]
    # With a grace period, where it is not the pod's own.
    to_delete: list[tuple[Pod, int | None]]
    # Instances that have just failed, with the pods whose logs may say why.
    failed: list[tuple[Instance, list[Pod]]]
    look_again_at: float | None


def pods_by_start(pods: list[Pod]) -> dict[tuple[str, int], list[Pod]]:
    """Pods by their instance's name and epoch. A start that has none gives an empty list."""
    found = defaultdict(list)
    for pod in pods:
        found[pod.instance, pod.epoch].append(pod)
    return found


def next_step(
    records: list[Instance],
    last_epoch: int,
    pods: list[Pod],
    goal: rollout.Goal,
    template_of: rollout.TemplateOf,
    blockers: Mapping[str, Cause],
    context: repair.RepairContext,
) -> Step:
    """Repair each recorded instance, then drain and add instances toward the goal."""
    now, by_start = context.now, pods_by_start(pods)

    def own(record: Instance) -> list[Pod]:
        return by_start[record.name, record.epoch]

    def lacks_pods(record: Instance) -> bool:
        return record.phase == "Starting" and len(own(record)) < template_of(record).size

    def is_on_trial(record: Instance) -> bool:
        return pace.is_new(record, goal, template_of)

    def drained(records: list[Instance], victims: list[Instance]) -> list[Instance]:
        names = {record.name for record in victims}
        return [
            repair.enter(record, "Draining", now) if record.name in names else record
            for record in records
            if record.name not in names or repair.pods_still_terminating(own(record), now)
        ]

    instances, failed = [], []
    for old in records:
        if new := repair.advance(old, own(old), template_of(old), blockers.get(old.name), context):
            instances.append(new)
            stopped = new.phase in ("Restarting", "Failed") and old.phase != new.phase
            if stopped and new.failures and new.last_failure_reason != "PodDeleted":
                failed.append((new, repair.in_order_of_blame(own(old)) or own(old)))
    # A surge that waits for devices takes those that an old instance frees when it restarts.
    served = [record for record in instances if record.has_served]
    if crowded_out := next((r for r in served if r.reason == "Unschedulable"), None):
        works = {template_of(record).hash for record in served}
        instances = [
            record
            if template_of(record).hash in works
            else repair.make_room(record, own(record), crowded_out.name, context)
            for record in instances
        ]
    cannot_return = [
        record
        for record in instances
        if isinstance(template_of(record), rollout.DeletedTemplate)
        and (record.phase in ("Restarting", "Waiting") or lacks_pods(record))
    ]
    instances = drained(instances, cannot_return)
    if len(instances) < len(records):
        # The scheduler has yet to hand on the devices that have just been freed.
        instances = [
            record.model_copy(update={"since": int(now)})
            if record.phase == "Starting" and room.lacks_room(record)
            else record
            for record in instances
        ]
    goal = replace(goal, trial=(before := trial.continued(goal)))
    goal = replace(goal, trial=trial.advance(instances, goal, template_of, context))
    # An instance that found no room must hold no part of it while an old one drains.
    withdrawn = [
        record
        for record in instances
        if record.role in goal.trial.in_place.keys() - before.in_place.keys()
        and goal.is_met_by(record, template_of)
        and room.lacks_room(record)
    ]
    instances = drained(instances, withdrawn)
    paces = pace.of(instances, goal, template_of)
    instances = drained(instances, rollout.to_drain(instances, goal, paces, template_of))
    for index, record in enumerate(instances):
        is_due = record.phase == "Waiting" and now >= record.since + record.delay_seconds
        if is_due and template_of(record).hash not in goal.uncached:
            last_epoch += 1
            instances[index] = repair.start_again(record, last_epoch, context)
    for role, index, revision in rollout.to_add(instances, goal, paces, template_of):
        last_epoch += 1
        fields = {"role": role, "index": index, "epoch": last_epoch, "revision": revision}
        instances.append(Instance.model_validate({**fields, "since": int(now)}))
    instances.sort(key=lambda record: (rollout.ROLES.index(record.role), record.index))

    owners = {(record.name, record.epoch): record for record in instances}
    to_delete: list[tuple[Pod, int | None]] = []
    for pod in pods:
        owner = owners.get((pod.instance, pod.epoch))
        if pod.deadline is None and (
            owner is None or owner.phase in ("Restarting", "Draining", "Waiting")
        ):
            broken = owner is not None and owner.phase == "Restarting" and owner.delay_seconds > 0
            # An engine that is still starting has nothing to drain, and may ignore SIGTERM.
            is_idle = owner and not owner.has_served and not all(p.ready for p in own(owner))
            to_delete.append((pod, repair.FAILURE_GRACE_SECONDS if broken or is_idle else None))
    moments = [at for record in instances for at in repair.deadlines(record, own(record), context)]
    moments += trial.deadlines(instances, goal, context)
    served_revision = goal.served.revision if goal.served else None
    if trial.is_complete(instances, goal, template_of):
        served_revision = goal.revision
        if all(goal.is_met_by(record, template_of) for record in instances):
            goal = replace(goal, trial=Trial())
    return Step(
        instances=instances,
        last_epoch=last_epoch,
        trial=goal.trial,
        served_revision=served_revision,
        # Schedulers place older pods first.
        to_start=sorted(filter(lacks_pods, instances), key=is_on_trial),
        to_delete=to_delete,
        failed=failed,
        look_again_at=min((at for at in moments if at > now), default=None),
    )
