"""What a service should run, from its accepted spec, its roles' counts and its status."""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Self

from ascend_operator.api.base import ROLE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import MAX_REPLICAS
from ascend_operator.api.status import Controls, Instance, Trial
from ascend_operator.controller.queue import Key
from ascend_operator.controller.scaler import Scaler
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.lifecycle import recovery, rollout, scaling
from ascend_operator.plan import names
from ascend_operator.render import kv_pool, objects, trusted_gateways
from ascend_operator.render.revision import Revision


@dataclass(frozen=True)
class Recorded:
    """A service's instances, each with the template that its pods are made from."""

    instances: list[Instance]
    stored: recovery.StoredTemplates
    deleted: dict[str, rollout.DeletedTemplate]

    @classmethod
    def of(cls, service: ServiceSnapshot) -> Self:
        if service.status.revision:
            found = recovery.with_late_pods(
                service.status.instances, service.late_pods, time.time()
            )
        else:
            found = recovery.instances_of(service.engine_pods, time.time())
        stored = {name: revision.templates for name, revision in service.revisions.items()}
        instances, deleted = recovery.with_revisions(found, service.engine_pods, stored)
        return cls(instances, stored, deleted)

    def template_of(self, record: Instance) -> rollout.InstanceTemplate:
        return self.stored.get(record.revision, {}).get(record.role) or self.deleted[record.name]


def _hashes(revision: Revision) -> dict[str, str]:
    return {role: template.hash for role, template in revision.templates.items()}


def _served(service: ServiceSnapshot, recorded: Recorded) -> Revision | None:
    status = service.status
    if served := service.revisions.get(status.served_revision or ""):
        return served
    name = recovery.last_served(recorded.instances, recorded.stored)
    is_from_first_release = status.revision and status.replicas is None
    if is_from_first_release and status.last_epoch and not status.instances:
        # It has run and is now at rest, and that release recorded no more than this.
        name = status.revision
    return service.revisions.get(name or "")


def _restored(service: ServiceSnapshot, roles: Iterable[str]) -> dict[str, int]:
    """The count that each role had at least, of those for which a restore has brought late pods."""
    pods, late = service.engine_pods, service.late_pods
    return {role: count for role in roles if (count := recovery.restored_count(role, pods, late))}


def _asked(
    service: ServiceSnapshot, revision: Revision, controls: Controls, instances: list[Instance]
) -> dict[str, int]:
    scaled = dict(service.status.replicas or {})
    for role in revision.templates:
        if found := service.get(ROLE_KIND, names.scalable_role(service.owner.name, role)):
            scaled[role] = found.detail.replicas
    for role, restored in _restored(service, revision.templates).items():
        scaled[role] = min(MAX_REPLICAS, max(restored, scaled.get(role, 0)))
    return scaling.asked(controls, revision.templates, scaled, instances)


@dataclass(frozen=True)
class Desired:
    """What a service should have, apart from its instances' pods."""

    recorded: Recorded
    revision: Revision
    controls: Controls
    goal: rollout.Goal
    # Each role's count before the bounds.
    asked: dict[str, int]
    # The router objects, and those of them that the cluster does not have as rendered.
    router_objects: list[Object]
    outdated: list[Object]

    @classmethod
    def of(
        cls,
        service: ServiceSnapshot,
        revision: Revision,
        controls: Controls,
        site: Site,
        gateway_keys: Mapping[Key, list[str]],
        scaler: Scaler | None,
    ) -> Self:
        """Routers always follow `revision`, so a return to older engines removes no key."""
        status, recorded = service.status, Recorded.of(service)
        served = _served(service, recorded)
        asked = _asked(service, revision, controls, recorded.instances)
        if scaler:
            # Status is the scaler's memory, and a count on the role's object is not its own.
            counts = {role: (status.replicas or {}).get(role, n) for role, n in asked.items()}
            asked |= scaler.replicas(controls, counts, at_least=_restored(service, asked))
        goal = rollout.Goal(
            work=scaler.work if scaler else {},
            revision=revision.name,
            hashes=_hashes(revision),
            replicas=scaling.wanted(controls, asked),
            pairing=revision.templates["decode"].pairing,
            rollout=controls.rollout,
            trial=status.trial or Trial(),
        )
        if served:
            prefills = (status.replicas or {}).get("prefill", 1)
            pairing = served.templates["decode"].pairing
            known = rollout.Served(served.name, _hashes(served), pairing, prefills)
            goal = replace(goal, served=known)
        in_use = [service.revisions.get(record.revision) for record in recorded.instances]
        master = kv_pool.master_among(r.kv_pool for r in (served, *in_use, revision) if r)
        with_master = replace(revision, kv_pool=master)
        rendered = objects.router(service.owner, with_master, site, controls)
        rendered = trusted_gateways.objects(service.owner, revision, gateway_keys) + rendered
        outdated = list(filter(service.is_outdated, rendered))
        return cls(recorded, revision, controls, goal, asked, rendered, outdated)

    def revisions_in_use(self, instances: list[Instance]) -> set[str]:
        """The names of the revisions from which pods may yet have to be made."""
        served = {self.goal.served.revision} if self.goal.served else set()
        return {self.revision.name, *served, *(record.revision for record in instances)}
