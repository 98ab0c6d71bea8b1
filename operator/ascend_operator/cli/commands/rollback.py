"""`aisctl rollback`: puts an earlier revision's spec back, as `kubectl rollout undo` does."""

import argparse

from ascend_operator.admission import edits
from ascend_operator.api.spec import Spec
from ascend_operator.cli.commands import diff, editing, history, status
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import stored_spec
from ascend_operator.plan import identity
from ascend_runtime.kube import Kube


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Replicas and the other fields that change no pod stay as they are."""
    name = arguments.name
    service, _ = await status.fetch(kube, namespace, name)
    found, now = await history.entries(kube, namespace, name), status.of(service)
    editing.refuse_if_paused(service)
    current = next((entry for entry in found if entry.revision.name == now.revision), found[-1])
    accepted = status.is_accepted(service)
    earlier = [entry for entry in found if entry is not current]
    if arguments.to_revision:
        target = history.numbered(found, arguments.to_revision)
    elif not accepted:
        # The last step was an edit that never came into force, so that is what is undone.
        target = current
    elif earlier:
        target = earlier[-1]
    else:
        raise CommandError(f"{name} has no earlier revision.")
    if accepted and target is current:
        print(f"{name} is already at revision {target.number}.")
        return 0

    live = edits.parsed(service["spec"])
    controls = now.controls or (live and identity.controls(live))
    spec = stored_spec.of(name, target.revision, service["spec"])
    spec = stored_spec.with_controls(spec, controls) if controls else spec
    await editing.replace_spec(kube, service, spec, dry_run=arguments.dry_run)
    effects = list(diff.changes(name, Spec.model_validate(spec), now, current.revision))
    verb = "would go" if arguments.dry_run else "goes"
    heading = f"{name} {verb} back to revision {target.number}"
    print(heading, *effects or ["nothing restarts"], sep="\n  ")
    return 0
