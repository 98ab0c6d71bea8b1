"""Which downloads a service's model cache needs, how far they are, and what must wait for them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Final, NamedTuple

from ascend_operator.api.status import Download, Instance
from ascend_operator.lifecycle import rollout
from ascend_operator.lifecycle.conditions import Verdict
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.plan import names

RETRY_SECONDS: Final = 15
# An engine pod finds a whole copy at once, so one that still waits after this has found none.
_CHECK_SECONDS = 15


class Weights(NamedTuple):
    """What the pods of one template need in their cache."""

    key: str
    per_node: bool


@dataclass(frozen=True)
class Observed:
    """What is known of a service's downloads, apart from their records."""

    service: str
    now: float
    # All the service's pods.
    pods: list[Pod]
    # By template hash, for the templates in use that have a download.
    weights: Mapping[str, Weights]
    # By the name of a download's pod: its last line of progress, and why it cannot be created.
    progress: Mapping[str, str]
    problems: Mapping[str, str]


def pod_name(service: str, record: Download) -> str:
    """The pod of the record's present attempt."""
    return names.download(service, record.key, record.node, record.attempt)


def _is_before_rollout(
    instances: list[Instance], goal: rollout.Goal, template_of: rollout.TemplateOf
) -> bool:
    changing = {record.role for record in instances if not goal.is_met_by(record, template_of)}
    begun = any(r.role in changing and goal.is_met_by(r, template_of) for r in instances)
    return bool(changing) and not begun


def _needed(
    goal: rollout.Goal, seen: Observed, *, before_rollout: bool
) -> set[tuple[str, str | None]]:
    """Each download's key, with its node."""
    found: set[tuple[str, str | None]]
    found = {(each.key, None) for each in seen.weights.values() if not each.per_node}
    for pod in (pod for pod in seen.pods if pod.instance and pod.node):
        templates = [pod.template]
        # New instances mostly take the nodes that the old ones free.
        if before_rollout and pod.ready:
            templates += goal.hashes.values()
        for template in templates:
            if (weights := seen.weights.get(template)) and weights.per_node:
                found.add((weights.key, pod.node))
    return found


def _is_missed(record: Download, seen: Observed) -> bool:
    """Whether an engine pod has since found the copy missing or damaged."""
    for pod in seen.pods:
        weights = seen.weights.get(pod.template)
        if weights and weights.key == record.key and record.node in (None, pod.node):
            waited = seen.now - max(pod.awaits_model_since, record.since)
            still_waits = pod.awaits_model_since and waited > _CHECK_SECONDS
            if still_waits or pod.missed_model_at > record.since:
                return True
    return False


def _entered(record: Download, phase: str, now: float, **changes: object) -> Download:
    since = record.since if phase == record.phase else int(now)
    return record.model_copy(update={"phase": phase, "since": since, "message": None} | changes)


def _counts(line: str) -> dict[str, int]:
    """Read a line of the download's progress."""
    found = re.fullmatch(r"(\d+) of (\d+) bytes\s*", line)
    return {"bytes_done": int(found[1]), "bytes_total": int(found[2])} if found else {}


def _advanced(record: Download, seen: Observed) -> Download:
    now, name, again = seen.now, pod_name(seen.service, record), {"attempt": record.attempt + 1}
    if record.phase == "Complete":
        return _entered(record, "Pending", now, **again) if _is_missed(record, seen) else record
    pod = next((pod for pod in seen.pods if pod.name == name), None)
    if pod is None:
        problem = seen.problems.get(name)
        return _entered(record, "Failed", now, message=problem) if problem else record
    if pod.succeeded:
        return _entered(record, "Complete", now, **_counts(pod.message))
    # Nothing ends a pod whose node is silent, and another node can write to a claim.
    is_stranded = pod.unready_reason == "NodeLost"
    if pod.deadline is not None or (is_stranded and record.node is None):
        return record.model_copy(update=again)
    if is_stranded:
        return _entered(record, "Failed", now, message="Its node does not answer.")
    if cause := pod.ending or pod.trouble:
        # A pod that its node rejected has no time of ending.
        is_due = pod.ending and now >= max(pod.ended_at, pod.created_at) + RETRY_SECONDS
        return _entered(record, "Failed", now, message=cause, **(again if is_due else {}))
    # The last failure stays in view until the next attempt gets somewhere.
    counts = _counts(seen.progress.get(name, ""))
    return _entered(record, "Downloading", now, **counts) if counts else record


def advance(
    records: list[Download],
    instances: list[Instance],
    goal: rollout.Goal,
    template_of: rollout.TemplateOf,
    seen: Observed,
) -> tuple[list[Download], rollout.Goal]:
    """The downloads after what their pods show, and the goal that can be pursued meanwhile."""
    before_rollout = _is_before_rollout(instances, goal, template_of)
    needed = _needed(goal, seen, before_rollout=before_rollout)
    in_use = {weights.key for weights in seen.weights.values()}
    known = {
        (record.key, record.node): record
        for record in records
        if (record.key, record.node) in needed
        or (record.phase == "Complete" and record.key in in_use)
    }
    for key, node in sorted(needed - known.keys(), key=str):
        known[key, node] = Download(key=key, node=node, since=int(seen.now))
    records = [_advanced(record, seen) for record in known.values()]

    unfinished = {record.key for record in records if record.phase != "Complete"}
    lacking = {template for template, each in seen.weights.items() if each.key in unfinished}
    goal = replace(goal, uncached=frozenset(t for t in lacking if not seen.weights[t].per_node))
    if before_rollout and lacking.intersection(goal.hashes.values()):
        goal = replace(goal, rollout=goal.rollout.model_copy(update={"paused": True}))
    return records, goal


def _described(record: Download) -> str:
    where = f" on node {record.node}" if record.node else ""
    if record.phase == "Failed":
        return f"The download{where} failed, and will be tried again: {record.message}"
    if record.phase == "Pending" or not record.bytes_total:
        return f"Starting the download{where}"
    done, total = (f"{count / 10**9:.2f}" for count in (record.bytes_done, record.bytes_total))
    return f"Downloaded {done} of {total} GB{where}"


def verdicts(records: list[Download], ready: Verdict, progress: Verdict) -> dict[str, Verdict]:
    """The ModelCached condition, and Ready and Progressing where a download is what they await."""
    unfinished = [record for record in records if record.phase != "Complete"]
    if not unfinished:
        return {"ModelCached": Verdict("True", "Complete")}
    worst = min(unfinished, key=lambda record: (record.phase != "Failed", record.bytes_done))
    has_failed, message = worst.phase == "Failed", _described(worst)
    cached = Verdict("False", "DownloadFailed" if has_failed else "Downloading", message)
    found = {"ModelCached": cached}
    if ready.reason == "Starting":
        found["Ready"] = cached
    if progress.status == "True":
        stalled = Verdict("False", "Stalled", message)
        found["Progressing"] = stalled if has_failed else cached._replace(status="True")
    return found
