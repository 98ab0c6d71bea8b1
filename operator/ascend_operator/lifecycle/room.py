"""Tells an instance that waits for what others hold from one that could never start."""

import re

from ascend_operator.api.status import Instance

_KUBE_SCHEDULER = re.compile(r"0/\d+ nodes are available")
_HELD_BY_A_POD = re.compile(
    r"Insufficient|Too many pods|free ports|pod (anti-)?affinity|topology spread|ReadWriteOncePod"
    r"|Multi-Attach"
)


def _obstacle(record: Instance) -> tuple[str | None, str]:
    """The reason and message of what holds an instance up, or made it let go of its devices."""
    if record.phase in ("Restarting", "Waiting", "Failed"):
        return record.last_failure_reason, record.last_failure or ""
    return (record.reason, record.message or "") if record.phase == "Starting" else (None, "")


def lacks_room(record: Instance) -> bool:
    """Whether stopping another instance could let this one start."""
    reason, message = _obstacle(record)
    if reason == "Unschedulable" and not _KUBE_SCHEDULER.search(message):
        # Other schedulers do not say in fixed words what is short.
        return True
    is_held = reason in ("Unschedulable", "PodBlocked") and _HELD_BY_A_POD.search(message)
    return reason == "QuotaExceeded" or bool(is_held)
