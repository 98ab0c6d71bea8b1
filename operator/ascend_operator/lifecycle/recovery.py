"""Rebuilds from running pods what is lost with a status or a revision."""

import re
from collections.abc import Mapping

from ascend_operator.api.status import Instance
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.lifecycle.rollout import DeletedTemplate, InstanceTemplate
from ascend_operator.lifecycle.step import pods_by_start

_INSTANCE = re.compile(r"(prefill|decode)-(0|[1-9][0-9]{0,5})")

# By revision, then role. Where several revisions hold one template, the last is used.
StoredTemplates = Mapping[str, Mapping[str, InstanceTemplate]]


def instances_of(pods: list[Pod], now: float) -> list[Instance]:
    """A record of each instance's latest start, for a service that was restored without status.

    The records name no revision yet; `with_revisions` finds it.
    """
    found = {}
    for (name, epoch), own in sorted(pods_by_start(pods).items()):
        if (parts := _INSTANCE.fullmatch(name)) and any(pod.deadline is None for pod in own):
            fields = {"role": parts[1], "index": parts[2], "epoch": epoch, "revision": ""}
            # A missing pod may be one that the restore has yet to reach, so it is not lost.
            found[name] = Instance.model_validate({**fields, "since": int(now)})
    return list(found.values())


def with_late_pods(records: list[Instance], late: list[Pod], now: float) -> list[Instance]:
    """Add the instances of pods that a restore brought after status was rebuilt.

    Such an instance also takes the place of one that was started in its stead and has not served.
    """
    found, restored = {record.name: record for record in records}, pods_by_start(late)
    for record in instances_of(late, now):
        known = found.get(record.name)
        if known is None or not (known.has_served or restored[known.name, known.epoch]):
            found[record.name] = record
    return list(found.values())


def restored_count(role: str, pods: list[Pod], late: list[Pod]) -> int:
    """How many instances a role had at least, going by those that are like its late ones."""
    templates = {pod.template for pod in late if pod.role == role}
    return len({p.instance for p in pods if p.template in templates and p.deadline is None})


def last_served(records: list[Instance], stored: StoredTemplates) -> str | None:
    """The latest revision whose every template has served, where status names none."""
    served = {
        template.hash
        for record in records
        if (record.has_served or record.phase in ("Ready", "Unready"))
        and (template := stored.get(record.revision, {}).get(record.role))
    }
    whole = [name for name, held in stored.items() if {t.hash for t in held.values()} <= served]
    return whole[-1] if whole else None


def with_revisions(
    records: list[Instance], pods: list[Pod], stored: StoredTemplates
) -> tuple[list[Instance], dict[str, DeletedTemplate]]:
    """Point each record whose revision is gone at another that holds the same template.

    Also gives, by instance, the templates that no revision holds any more.
    """
    by_start, found, deleted = pods_by_start(pods), [], {}
    for record in records:
        if record.role not in stored.get(record.revision, ()):
            own = by_start[record.name, record.epoch]
            seen = DeletedTemplate("", None, 1)
            if own:
                seen = DeletedTemplate(own[0].template, own[0].pairing, own[0].instance_size)
            holders = [
                name
                for name, templates in stored.items()
                if (held := templates.get(record.role))
                and (held.hash, held.size) == (seen.hash, seen.size)
            ]
            if holders:
                record = record.model_copy(update={"revision": holders[-1]})
            else:
                deleted[record.name] = seen
        found.append(record)
    return found, deleted
