"""`aisctl history`: a service's stored revisions, and what each one changed."""

import argparse
import time
from dataclasses import dataclass
from datetime import datetime

from ascend_operator.api.base import Object
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import resources
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import drafts, stored_spec
from ascend_operator.controller.cache import CHANGE_CAUSE, Child
from ascend_operator.controller.kinds import REVISION_KIND
from ascend_operator.plan import identity
from ascend_operator.render.revision import Revision, UnknownFormatError
from ascend_runtime import contract
from ascend_runtime.kube import Kube, path_of

_MOST_FIELDS = 4


@dataclass(frozen=True)
class Entry:
    """One ControllerRevision. A higher number came into force later."""

    number: int
    revision: Revision
    created: str
    cause: str | None


async def entries(kube: Kube, service: Object) -> list[Entry]:
    """List a service's revisions, oldest first. Other controllers' may carry its label too."""
    name, uid = service["metadata"]["name"], service["metadata"]["uid"]
    path = path_of("apps/v1", "ControllerRevision", service["metadata"]["namespace"])
    found = []
    for item in await kube.items(path, labelSelector=f"{contract.SERVICE_LABEL}={name}"):
        metadata = item["metadata"]
        child = Child.of(REVISION_KIND, item)
        if child.problem or not (child.owner == uid or child.adoptable):
            continue
        if isinstance(revision := child.detail.revision, UnknownFormatError):
            raise CommandError(str(revision))
        cause = metadata.get("annotations", {}).get(CHANGE_CAUSE)
        found.append(Entry(item["revision"], revision, metadata["creationTimestamp"], cause))
    if not found:
        raise CommandError(f"No spec of {name} was accepted yet. See: aisctl status {name}")
    return sorted(found, key=lambda entry: entry.number)


def numbered(found: list[Entry], number: int) -> Entry:
    """Pick a revision by its number, or say which there are."""
    for entry in found:
        if entry.number == number:
            return entry
    kept = ", ".join(str(entry.number) for entry in found)
    raise CommandError(f"There is no revision {number}. These are kept: {kept}.")


def _changes(earlier: Revision, later: Revision) -> list[str]:
    def flat(revision: Revision) -> Object:
        stored = revision.identity()
        engines = stored.roles.get("prefill", {}) | stored.roles["decode"]
        model = engines["model"] | stored.router.get("model", {})
        return engines | {
            "model": model,
            "router": stored.router["router"],
            "waive": revision.waive,
        }

    return identity.differences(flat(earlier), flat(later))


def _row(entry: Object) -> tuple[object, ...]:
    age = time.time() - datetime.fromisoformat(entry["created"]).timestamp()
    fields, more = entry["changes"][:_MOST_FIELDS], len(entry["changes"]) - _MOST_FIELDS
    changes = ", ".join(fields) + (f" and {more} more" if more > 0 else "")
    mark = " (in force)" if entry["inForce"] else " (last served)" if entry["lastServed"] else ""
    number = f"{entry['revision']}{mark}"
    cause = entry["changeCause"] or "-"
    return number, entry["name"], terminal.duration(age), entry["instances"], changes or "-", cause


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Print the list, or one revision's manifest."""
    service = await resources.service(kube, namespace, arguments.name)
    found, now = await entries(kube, service), resources.status_of(service)
    if arguments.revision:
        revision = numbered(found, arguments.revision).revision
        spec = stored_spec.of(arguments.name, revision, service["spec"])
        spec = stored_spec.with_controls(spec, now.controls) if now.controls else spec
        if arguments.output == "json":
            terminal.print_json(drafts.manifest(arguments.name, spec))
        else:
            drafts.print_manifest(arguments.name, spec)
        return 0
    listed = [
        {
            "revision": entry.number,
            "name": entry.revision.name,
            "inForce": entry.revision.name == now.revision,
            "lastServed": entry.revision.name == now.served_revision,
            "templates": {role: found.hash for role, found in entry.revision.templates.items()},
            "created": entry.created,
            "instances": sum(record.revision == entry.revision.name for record in now.instances),
            "changes": _changes(before.revision, entry.revision),
            "changeCause": entry.cause,
        }
        for before, entry in zip([found[0], *found], found, strict=False)
    ]
    if arguments.output == "json":
        terminal.print_json({"revisions": listed})
    else:
        header = ("REVISION", "NAME", "AGE", "INSTANCES", "CHANGES", "CHANGE-CAUSE")
        print(terminal.table(header, map(_row, listed)))
    return 0
