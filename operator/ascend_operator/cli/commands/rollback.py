"""`aisctl rollback`: puts an earlier revision's spec back, as `kubectl rollout undo` does."""

import argparse

from ascend_operator.admission import edits
from ascend_operator.api.base import Object
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import Controls, Status
from ascend_operator.cli.commands import diff, editing, history, resources
from ascend_operator.cli.commands.history import Entry
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import stored_spec
from ascend_operator.plan import identity
from ascend_operator.render.revision import Revision
from ascend_runtime.kube import Kube


def _target(found: list[Entry], current: Entry, service: Object, number: int | None) -> Entry:
    if number:
        return history.numbered(found, number)
    if not resources.is_accepted(service):
        # The last step was an edit that never came into force, so that is what is undone.
        return current
    earlier = [entry for entry in found if entry is not current]
    if not earlier:
        raise CommandError(f"{service['metadata']['name']} has no earlier revision.")
    served = resources.status_of(service).served_revision
    return next((entry for entry in earlier if entry.revision.name == served), earlier[-1])


def _released(controls: Controls, target: Revision, found: list[Entry], now: Status) -> Controls:
    """The controls without a pause or a canary that would keep instances from going back."""
    stored = {entry.revision.name: entry.revision for entry in found}

    def is_of_target(revision: str | None, role: str) -> bool:
        holders = (stored.get(revision or ""), target)
        theirs, ours = (each and each.templates.get(role) for each in holders)
        return bool(theirs and ours and theirs.hash == ours.hash)

    lifted: Object = {}
    if not all(is_of_target(now.served_revision, role) for role in target.templates):
        lifted = {"paused": False, "canary": None}
    elif not all(is_of_target(record.revision, record.role) for record in now.instances):
        lifted = {"paused": False}
    return controls.model_copy(update={"rollout": controls.rollout.model_copy(update=lifted)})


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Replicas, the routers' keys and their exposure stay as they are."""
    name = arguments.name
    service = await resources.service(kube, namespace, name)
    found, now = await history.entries(kube, service), resources.status_of(service)
    current = next((entry for entry in found if entry.revision.name == now.revision), found[-1])
    target = _target(found, current, service, arguments.to_revision)
    if resources.is_accepted(service) and target is current:
        print(f"{name} is already at revision {target.number}.")
        return 0

    earlier = stored_spec.of(name, target.revision, service["spec"])
    spec = stored_spec.with_access(earlier, current.revision, service["spec"])
    keeps_access = Spec.model_validate(spec) != Spec.model_validate(earlier)
    if (release := target.revision.identity().image.release) != (
        current.revision.identity().image.release
    ):
        # The webhook would judge the flags by the release in force.
        spec["runtime"] = spec.get("runtime", {}) | {"release": release}
    live = edits.parsed(service["spec"])
    if controls := now.controls or (live and identity.controls(live)):
        if target is not current:
            controls = _released(controls, target.revision, found, now)
        spec = stored_spec.with_controls(spec, controls)
    await editing.replace_spec(kube, service, spec, dry_run=arguments.dry_run)

    stored = {entry.revision.name: entry.revision for entry in found}
    effects = list(diff.going_back(name, Spec.model_validate(spec), now, target.revision, stored))
    effects = effects or ["nothing restarts"]
    if keeps_access:
        effects.append("the routers' keys, exposure and media hosts stay as they are")
    verb = "would go" if arguments.dry_run else "goes"
    print(f"{name} {verb} back to revision {target.number}", *effects, sep="\n  ")
    return 0
