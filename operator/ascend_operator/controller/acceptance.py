"""Takes a spec through the rules and the model's inspection to a stored revision."""

import contextlib
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ascend_operator.admission import edits
from ascend_operator.admission.findings import Finding
from ascend_operator.admission.review import Review, review
from ascend_operator.api.base import SERVICE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Rollout, Spec
from ascend_operator.api.status import Controls
from ascend_operator.controller.kinds import REVISION_KIND
from ascend_operator.controller.queue import Key
from ascend_operator.controller.refusals import RefusedError
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.controller.writer import Writer
from ascend_operator.facts.model import ModelFacts
from ascend_operator.facts.pools import pool_of
from ascend_operator.lifecycle.conditions import Verdict
from ascend_operator.plan import identity, names
from ascend_operator.render import inspection, objects, revision

RETRY_SECONDS = 15
_LONGEST_MESSAGE = 8000


@dataclass(frozen=True)
class Outcome:
    """How far a spec has got toward being in force."""

    verdict: Verdict
    # Set only when the spec is accepted.
    accepted: tuple[revision.Revision, Controls] | None = None
    # The inspection pod that is still needed.
    inspection: str | None = None
    retry: bool = False


def _listed(findings: list[Finding]) -> str:
    return "\n".join(map(str, findings))[:_LONGEST_MESSAGE]


async def _inspect(
    service: ServiceSnapshot, spec: Spec, site: Site, writer: Writer
) -> tuple[ModelFacts, str] | Outcome:
    pool = pool_of(spec, site)
    assert pool is not None
    manifest = service.owner.adopt(inspection.pod(service.owner.name, spec, pool, site))
    # The files may have been corrected since, so each edit gets an inspection of its own.
    attempt = names.digest([manifest["metadata"]["name"], service.generation], 6)
    name = manifest["metadata"]["name"] = names.child(service.owner.name, f"inspect-{attempt}")

    def failed(cause: str) -> Outcome:
        message = f"{spec.model.uri} could not be read, and will be tried again: {cause}"
        return Outcome(Verdict("Unknown", "InspectionFailed", message), inspection=name, retry=True)

    pod = next((pod for pod in service.pods if pod.name == name), None)
    try:
        if pod is None:
            await writer.children.create(service.owner, manifest)
    except RefusedError as error:
        return failed(str(error))
    if pod and pod.succeeded:
        try:
            return inspection.facts_in(pod.message, spec), name
        except ValueError:
            pod = pod._replace(ending=f"its summary is unreadable: {pod.ending}")
    if pod and pod.ending:
        is_due = time.time() >= pod.ended_at + RETRY_SECONDS
        if is_due and service.accepted.reason == "InspectionFailed":
            with contextlib.suppress(RefusedError):
                await writer.children.delete(service.owner, "Pod", name, pod.uid)
        return failed(pod.ending)
    if pod and pod.trouble:
        return failed(pod.trouble)
    if service.is_observed and service.accepted.reason == "InspectionFailed":
        # The cause stays in view while the next try runs.
        return Outcome(service.accepted, inspection=name, retry=True)
    reading = Verdict("Unknown", "Inspecting", f"Reading {spec.model.uri}")
    return Outcome(reading, inspection=name, retry=pod is None)


def _service_names(service: str) -> set[str]:
    """Of a service's objects, only the Services can have the name of another's."""
    return {service, names.peers(service), names.router(service)}


def _name_collision(service: ServiceSnapshot, services: Mapping[Key, Object]) -> str | None:
    namespace, name = service.owner.namespace, service.owner.name
    if service.status.revision or service.engine_pods:
        return None
    # A rival's name is either one of ours, or begins as ours does.
    rivals = [(namespace, other) for other in _service_names(name)]
    if name.endswith(("-pods", "-router")):
        rivals += [key for key in services if key[0] == namespace]
    for key in rivals:
        is_running = key[1] != name and services.get(key, {}).get("status", {}).get("revision")
        if is_running and (shared := _service_names(name) & _service_names(key[1])):
            return (
                f"metadata.name: This service and the {SERVICE_KIND} {key[1]} would both need a "
                f"Service named {min(shared)}. Give this one another name."
            )
    return None


def _controls_meanwhile(service: ServiceSnapshot, controls: Controls, site: Site) -> Controls:
    """Suspending always acts, and so does an edit of nothing but the fields that change no pod.

    Replicas that come with other changes may suit only those, so they wait with them.
    """
    if service.is_observed or (spec := edits.parsed(service.raw["spec"])) is None:
        return controls
    if service.hashed_spec == service.status.unaccepted_spec:
        errors = review(service.owner.name, service.raw["spec"], site, None).errors
        if not any(error.field.startswith(identity.CONTROL_FIELDS) for error in errors):
            return identity.controls(spec)
    return controls.model_copy(update={"suspend": spec.suspend})


def still_in_force(
    service: ServiceSnapshot, site: Site
) -> tuple[revision.Revision, Controls] | None:
    """What goes on being served and repaired while the latest spec is not accepted."""
    running, controls = service.running_revision, service.status.controls
    if running is None:
        return None
    if controls and running.name == service.status.revision:
        return running, _controls_meanwhile(service, controls, site)
    # Status or its revision is lost, so this is a guess, toward which nothing may be replaced.
    spec = edits.parsed(service.raw["spec"])
    controls = controls or Controls(router_replicas=spec.router.replicas if spec else 1)
    # The engines may be older than the routers' keys.
    latest = next(reversed(service.revisions.values()))
    running = replace(running, router_body=latest.router_body, port=latest.port)
    return running, controls.model_copy(update={"rollout": Rollout(paused=True)})


def _basis(service: ServiceSnapshot, spec: Spec | None) -> revision.Revision | None:
    """The stored revision whose facts, image and release a spec goes on from."""
    # Without status, what is stored still spares an inspection, and keeps the default image.
    latest_first = list(reversed(service.revisions.values()))
    current = service.running_revision or next(iter(latest_first), None)
    if spec is None or current is None:
        return current
    same_engines = []
    for stored in (current, *latest_first):
        known = stored.identity()
        asked = known.edited(service.owner.name, spec)
        if names.child(service.owner.name, asked.revision_hash(spec.waive)) == stored.name:
            return stored
        if asked.roles == known.roles:
            same_engines.append(stored)
    served = service.revisions.get(service.status.served_revision or "")
    same_model = (r for r in (current, served) if r and r.identity().has_model_of(spec))
    return next(iter(same_engines), None) or next(same_model, current)


async def _judge(
    service: ServiceSnapshot, basis: revision.Revision | None, site: Site, writer: Writer
) -> tuple[Review, str | None] | Outcome:
    """The rules' verdict with the model's facts, and the pod that read those, if one had to."""
    name, raw_spec = service.owner.name, service.raw["spec"]
    spec, running = edits.parsed(raw_spec), basis.identity() if basis else None
    if running and (current := service.running_revision):
        # Older routers are not running, so today's rules apply to them in full.
        running = replace(running, router=current.identity().router)
    kept: ModelFacts | None = None
    if spec and basis and running and running.has_model_of(spec):
        facts = ModelFacts.model_validate(basis.model_facts)
        found = review(name, raw_spec, site, facts, running)
        if found.accepted and inspection.has_new_adapters(spec, running, facts):
            kept = facts
        # Unlike a hub's commit, a folder may have been corrected since it was read.
        elif found.accepted or facts.commit or review(name, raw_spec, site, None, running).errors:
            return found, None
    # A spec whose inspection is under way has passed the rules that need no facts.
    elif not (spec and pool_of(spec, site) and service.is_inspecting):
        found = review(name, raw_spec, site, None)
        if found.errors:
            return found, None
        spec = found.spec
    assert spec is not None
    inspected = await _inspect(service, spec, site, writer)
    if isinstance(inspected, Outcome):
        return inspected
    facts, pod = inspected
    if kept:
        facts = inspection.with_adapters_of(facts, kept)
    return review(name, raw_spec, site, facts, running), pod


async def decide(
    service: ServiceSnapshot, services: Mapping[Key, Object], site: Site, writer: Writer
) -> Outcome:
    """Judge the latest spec, starting its inspection or storing its revision where that is next."""
    status = service.status
    current = service.revisions.get(status.revision or "")
    if service.is_observed and service.accepted.status == "True" and current and status.controls:
        return Outcome(service.accepted, (current, status.controls))

    if collision := _name_collision(service, services):
        return Outcome(Verdict("False", "Refused", collision), retry=True)

    basis = _basis(service, edits.parsed(service.raw["spec"]))
    judged = await _judge(service, basis, site, writer)
    if isinstance(judged, Outcome):
        return judged
    found, inspected_by = judged
    if found.service is None or found.errors:
        return Outcome(Verdict("False", "Refused", _listed(found.errors)), inspection=inspected_by)

    # Going back to an earlier spec goes back to its pods, as they were.
    name, number = revision.name_for(found.service), service.last_revision_number + 1
    if (REVISION_KIND, name) in service.malformed and name not in service.revisions:
        message = f"Revision {name} is malformed. Delete it, and it is stored again."
        return Outcome(Verdict("Unknown", "RevisionRefused", message), inspection=inspected_by)
    # Of a service's annotations, the cache keeps only the cause of the change.
    cause = service.raw["metadata"].get("annotations", {})
    if name not in service.revisions:
        built = revision.build(found.service, basis, service.revisions.values())
        item = objects.stored_revision(service.owner, built, number)
        item["metadata"]["annotations"] = cause
        waiting = Verdict("Unknown", "Storing", f"Storing revision {name}")
        try:
            # Only what the API server has shown is certain to be the revision that is stored.
            if live := await writer.children.create(service.owner, item):
                service.see_revision(live)
        except RefusedError as error:
            waiting = Verdict("Unknown", "RevisionRefused", str(error))
        if name not in service.revisions:
            return Outcome(waiting, inspection=inspected_by, retry=True)
    if service.stored[name].number < service.last_revision_number:
        # The order of the history is not worth holding up a rollback.
        with contextlib.suppress(RefusedError):
            await writer.children.renumber(service.owner, name, number, cause)
    reason = "AcceptedWithWarnings" if found.warnings else "Accepted"
    in_force = service.revisions[name], identity.controls(found.service.spec)
    return Outcome(Verdict("True", reason, _listed(found.warnings)), in_force)
