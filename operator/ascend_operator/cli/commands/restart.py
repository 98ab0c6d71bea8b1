"""`aisctl restart`: starts an instance, a role, the routers or the whole service afresh."""

import argparse
import copy
from datetime import UTC, datetime

from ascend_operator.api.base import Object
from ascend_operator.api.spec import Spec
from ascend_operator.cli.commands import diff, editing, history, resources
from ascend_operator.cli.errors import CommandError
from ascend_runtime.kube import Kube, path_of


async def _roll(kube: Kube, service: Object, parts: list[str]) -> None:
    """The operator replaces the pods within `spec.rollout`, whether or not aisctl still runs."""
    name, now = service["metadata"]["name"], resources.status_of(service)
    if parts != ["router"]:
        editing.refuse_if_paused(service)
    if not resources.is_accepted(service):
        raise CommandError(
            f"The latest spec of {name} is not accepted, so nothing would restart. "
            f"See aisctl status {name}, or undo the edit with aisctl rollback {name}."
        )
    revisions = [entry.revision for entry in await history.entries(kube, service)]
    spec = copy.deepcopy(service["spec"])
    for part in parts:
        editing.annotations_of(spec, part)[editing.RESTARTED_AT] = datetime.now(UTC).isoformat()
    await editing.replace_spec(kube, service, spec)
    print(f"{name} restarts. Follow it with: aisctl wait {name}")
    for running in (revision for revision in revisions if revision.name == now.revision):
        for effect in diff.changes(name, Spec.model_validate(spec), now, running):
            print(f"  {effect.partition(', for spec.')[0]}")


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """One instance is drained at once. Anything larger becomes a rollout."""
    service, target = await resources.service(kube, namespace, arguments.name), arguments.target
    parts = [part for part in editing.PARTS if part in service["spec"] or part == "router"]
    if target is None or target in parts:
        await _roll(kube, service, [target] if target else parts)
        return 0
    pods = await resources.pods_of(kube, service)
    running = sorted({pod.instance for pod in pods if pod.instance})
    if target not in running:
        raise CommandError(
            f"{arguments.name} has no role, and no pods of an instance, {target!r}. "
            f"It has: {', '.join([*running, *parts])}."
        )
    for pod in pods:
        if pod.instance == target:
            await kube.delete(path_of("v1", "Pod", namespace, pod.name), pod.uid)
    print(f"{target} is draining, and will then start again.")
    return 0
