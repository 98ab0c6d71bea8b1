"""`aisctl diff`: what applying a manifest would restart, and which fields cause it."""

import argparse
import contextlib
import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from ascend_operator.admission import edits
from ascend_operator.api.base import API_VERSION, GATEWAY_KIND, Object
from ascend_operator.api.gateway import GatewaySpec
from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import Status
from ascend_operator.cli.commands import editing
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import reading
from ascend_operator.lifecycle import scaling
from ascend_operator.plan import identity
from ascend_operator.plan.identity import Identity
from ascend_operator.render import gateway
from ascend_operator.render.objects import Owner
from ascend_operator.render.revision import Revision
from ascend_runtime.kube import ApiError, Kube, path_of


def _fields(old: Object, new: Object) -> str:
    return ", ".join(identity.differences(old, new))


def _gap_warning(roles: list[str]) -> str:
    """Say that replacing the only instance of these roles may interrupt the service."""
    return (
        f"if no devices are free for a second {' and '.join(roles)} instance, the service stops "
        "until the new pods are ready; spec.rollout.maxSurge: 1 waits for devices instead"
    )


def changes(name: str, spec: Spec, status: Status, revision: Revision) -> Iterator[str]:
    """Say, part by part, what going from the revision in force to this spec does."""
    running = revision.identity()
    counts = Counter(record.role for record in status.instances)
    return _changes(spec, status, running, running.edited(name, spec), counts)


def going_back(
    name: str, spec: Spec, status: Status, target: Revision, stored: dict[str, Revision]
) -> Iterator[str]:
    """The same for a spec with the engines of `target`, which some instances may still run."""
    running = stored.get(status.revision or "", target).identity()
    wanted = {template.hash for template in target.templates.values()}
    counts = Counter(
        record.role
        for record in status.instances
        if record.revision not in stored
        or stored[record.revision].templates[record.role].hash not in wanted
    )
    return _changes(spec, status, running, target.identity().edited(name, spec), counts)


def _changes(
    spec: Spec, status: Status, running: Identity, asked: Identity, replaced: Mapping[Any, int]
) -> Iterator[str]:
    replicas, alone = scaling.pinned(identity.controls(spec)), []
    for role in running.roles | asked.roles:
        count = replaced[role]
        if role not in asked.roles:
            yield f"{role}: removed, draining {count} instances"
        elif role not in running.roles:
            yield f"{role}: added"
        elif fields := _fields(running.roles[role], asked.roles[role]):
            yield f"{role}: {count} instances replaced, for {fields}"
        elif running.kv_layout != asked.kv_layout:
            yield f"{role}: {count} instances replaced, as the other role's KV cache changes"
        else:
            continue
        is_only = count == 1 == sum(record.role == role for record in status.instances)
        if is_only and role in asked.roles and replicas[role] in (None, 1):
            alone.append(role)
    rollout = spec.rollout
    keeps_serving = rollout.max_surge or rollout.canary or not rollout.max_unavailable
    if alone and not (keeps_serving or rollout.paused or spec.suspend):
        yield _gap_warning(alone)
    if fields := _fields(running.router, asked.router):
        yield f"router: updated, for {fields}"
    if status.controls:
        before, after = (_as_written(c.dump()) for c in (status.controls, identity.controls(spec)))
        if fields := _fields(before, after):
            yield f"in place, restarting nothing: {fields}"
        if spec.suspend and not status.controls.suspend:
            yield f"suspended: all {len(status.instances)} instances drain"


def _as_written(controls: Object) -> Object:
    for role in (*INSTANCE_ROLES, "router"):
        controls[role] = {"replicas": controls.pop(f"{role}Replicas", None)}
    for role, bounds in controls.pop("autoscale", {}).items():
        controls[role]["autoscale"] = bounds
    return controls


def _keep_restarts(live: Object, spec: Object) -> None:
    """`kubectl apply` leaves the annotation of `aisctl restart` in place."""
    for part in (part for part in editing.PARTS if part in live):
        stamp = editing.annotations_of(copy.deepcopy(live), part).get(editing.RESTARTED_AT)
        if stamp and (part in spec or part == "router"):
            editing.annotations_of(spec, part).setdefault(editing.RESTARTED_AT, stamp)


def _gateway_changes(owner: Owner, live: Object, asked: Object) -> list[str]:
    specs = [GatewaySpec.model_validate(spec, extra="ignore") for spec in (live, asked)]
    if not (fields := _fields(*(spec.dump() for spec in specs))):
        return ["no change"]
    # The site and the key are the same on both sides, so any will do.
    before, after = (gateway.pod(owner, spec, Site(), public_key="") for spec in specs)
    if before == after:
        return [f"in place, restarting nothing: {fields}"]
    return [f"gateway: pods replaced one by one, with changes to {fields}"]


async def _describe(kube: Kube, namespace: str, document: Object) -> list[str]:
    name, kind = document["metadata"]["name"], document["kind"]
    collection = path_of(API_VERSION, kind, namespace)
    live = await kube.find(f"{collection}/{name}")
    if live and edits.parsed(document.get("spec")):
        # The pod templates are free-form, and the cluster says what is wrong with a malformed one.
        with contextlib.suppress(TypeError, AttributeError):
            _keep_restarts(live["spec"], document["spec"])
    # The cluster judges it, so that its own pools and rules apply.
    proposed = {"apiVersion": API_VERSION, "kind": kind, "spec": document.get("spec")}
    proposed["metadata"] = live["metadata"] if live else {"name": name}
    method, path = ("PUT", f"{collection}/{name}") if live else ("POST", collection)
    try:
        checked = await kube.call(method, path, proposed, dryRun="All", fieldValidation="Strict")
    except ApiError as error:
        raise CommandError(
            f"{name} would be refused, and nothing would restart: {error}"
        ) from error
    if live and kind == GATEWAY_KIND:
        return _gateway_changes(Owner(name, namespace), live["spec"], checked["spec"])
    spec, status = (
        edits.parsed(checked["spec"]),
        Status.model_validate((live or {}).get("status", {})),
    )
    stored = status.revision and await kube.find(
        path_of("apps/v1", "ControllerRevision", namespace, status.revision)
    )
    if not stored or spec is None:
        return ["nothing runs yet, so nothing restarts"]
    revision = Revision.from_data(stored["metadata"]["name"], stored["data"])
    return list(changes(name, spec, status, revision)) or ["no change"]


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Print what would happen to each service and gateway of the file."""
    for document in reading.load(arguments.file):
        metadata = document.get("metadata") or {}
        if not isinstance(metadata.get("name"), str):
            raise CommandError(f"{arguments.file}: a manifest lacks metadata.name.")
        where = arguments.namespace or metadata.get("namespace") or namespace
        lines = await _describe(kube, where, document)
        print(f"{where}/{metadata['name']}", *lines, sep="\n  ")
    return 0
