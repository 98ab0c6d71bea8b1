"""The events that a change of status calls for."""

from collections.abc import Iterator
from typing import NamedTuple

from ascend_operator.api.gateway import GatewayStatus
from ascend_operator.api.status import Condition, Instance, Status

_REFUSALS = ("Refused", "InspectionFailed", "RevisionRefused")


class Event(NamedTuple):
    """An event on a service."""

    reason: str
    message: str
    warning: bool = False


def _of_condition(old: Condition | None, new: Condition, url: str | None) -> Iterator[Event]:
    was, said = (old.reason, old.message) if old else ("", "")
    if new.type == "Accepted" and new.reason in _REFUSALS:
        if (was, said) != (new.reason, new.message):
            yield Event(new.reason, new.message, warning=True)
    elif new.type == "Ready":
        served = old is not None and old.status == "True"
        if new.status == "True" and not served:
            yield Event("Ready", f"Serving at {url}")
        elif new.status == "False" and served and new.reason != "Asleep":
            yield Event("NotReady", new.message, warning=True)
    elif new.type == "ModelCached" and new.reason != was and old is not None:
        failed = new.reason == "DownloadFailed"
        if failed or new.status == "True":
            reason = new.reason if failed else "Downloaded"
            yield Event(reason, new.message or "The model cache is complete", warning=failed)
    elif new.type == "Autoscaled" and new.status == "False" and new.reason != was:
        yield Event(new.reason, new.message, warning=True)
    elif new.type == "RolledOut" and new.reason == "Stalled" != was:
        yield Event("Stalled", new.message, warning=True)


def _of_instance(old: Instance, new: Instance) -> Iterator[Event]:
    if new.restarts > old.restarts or new.phase == "Failed" != old.phase:
        yield Event(new.phase, f"{new.name}: {new.last_failure}", warning=True)
    elif new.phase == "Draining" != old.phase:
        yield Event(new.phase, f"{new.name} is draining")
    if new.warning and new.warning != old.warning:
        yield Event("DeviceDegraded", f"{new.name} goes on serving: {new.warning}", warning=True)


def _of_scaler(before: Status, after: Status) -> Iterator[Event]:
    if not (after.autoscaling and after.controls and before.replicas and after.replicas):
        return
    old, new = before.replicas, after.replicas
    scaled = (role for role in after.controls.autoscale or () if role in old and role in new)
    if changes := [f"{r} from {old[r]} to {new[r]}" for r in scaled if old[r] != new[r]]:
        figures = after.autoscaling.load, after.autoscaling.next_step
        why = ". ".join(filter(None, figures)) if before.controls == after.controls else ""
        yield Event("Scaled", f"{', '.join(changes)}: {why or 'the bounds have changed'}")


def between(before: Status, after: Status) -> Iterator[Event]:
    """What has happened from one status to the next."""
    if after.revision != before.revision:
        yield Event("Accepted", f"Revision {after.revision} is in force")
    if after.trial and after.trial.reverted_at and not (before.trial and before.trial.reverted_at):
        why = "; ".join(after.trial.failures.values())
        yield Event("RolledBack", f"Back on revision {after.served_revision}: {why}", warning=True)
    yield from _of_scaler(before, after)
    for condition in after.conditions:
        yield from _of_condition(before.condition(condition.type), condition, after.url)
    earlier = {record.name: record for record in before.instances}
    for record in after.instances:
        if record.name in earlier:
            yield from _of_instance(earlier[record.name], record)


def of_gateway(before: GatewayStatus, after: GatewayStatus) -> Iterator[Event]:
    """A gateway tells only of new trouble."""
    told = {(condition.reason, condition.message) for condition in before.conditions}
    for new in after.conditions:
        is_trouble = new.type in ("Accepted", "ModelsResolved", "Routed") and new.status == "False"
        if is_trouble and (new.reason, new.message) not in told:
            yield Event(new.reason, new.message, warning=True)
