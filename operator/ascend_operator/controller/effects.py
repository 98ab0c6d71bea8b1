"""Carries out a step that status has already recorded."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import filterfalse
from typing import Final

from ascend_operator.api.base import ROLE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.api.status import Instance, RoleStatus
from ascend_operator.controller.desired import Desired
from ascend_operator.controller.kinds import REVISION_KIND
from ascend_operator.controller.lookups import Lookups
from ascend_operator.controller.refusals import NameTakenError, RefusedError
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.controller.writer import Writer
from ascend_operator.lifecycle import conditions, scaling
from ascend_operator.lifecycle.causes import Cause, Reason
from ascend_operator.lifecycle.events import Event
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.lifecycle.step import Step
from ascend_operator.plan import names
from ascend_operator.render import common, guard, limits, objects, router, traits
from ascend_runtime import contract

# Among refusals, which are kept by instance, this stands for the rest of the service.
WHOLE_SERVICE: Final = ""
_SPARE_REVISIONS = 5
# After this many pods have been created or deleted, the latest spec is read again.
_BATCH_PODS = 32


@dataclass
class Effects:
    """The writes of one reconciliation. A refusal is noted, and the other writes go on."""

    service: ServiceSnapshot
    writer: Writer
    lookups: Lookups
    site: Site
    refused: dict[str, Cause] = field(default_factory=dict)
    _pods_written: int = 0

    @property
    def is_batch_full(self) -> bool:
        """Whether pods may be left for the next reconciliation to create or delete."""
        return self._pods_written >= _BATCH_PODS

    @contextlib.contextmanager
    def _noting(self, otherwise: Reason, instance: str = WHOLE_SERVICE) -> Iterator[None]:
        try:
            yield
        except RefusedError as error:
            self.refused.setdefault(instance, error.cause(otherwise))

    async def adopt(self) -> None:
        """Own what an operator once made for a service of this name, as after a restore."""
        late = {pod.uid for pod in self.service.late_pods}
        for (kind, name), child in self.service.children.items():
            if child.adoptable and child.uid not in late:
                with self._noting("WriteRefused"):
                    await self.writer.ownership.adopt(self.service.owner, kind, name)

    async def _adopt_late_pods(self, desired: Desired) -> None:
        """Only its lack of an owner marks a late pod, until status and its role count it."""
        service = self.service
        for role, asked in desired.asked.items():
            known = service.get(ROLE_KIND, names.scalable_role(service.owner.name, role))
            if known and known.detail.replicas < asked:
                return
        for pod in service.late_pods:
            with self._noting("WriteRefused"):
                await self.writer.ownership.adopt(service.owner, "Pod", pod.name)

    async def delete_pod(self, pod: Pod, grace: int | None = None) -> None:
        """Delete one of the service's pods."""
        with self._noting("WriteRefused", pod.instance):
            owner = self.service.owner
            if await self.writer.children.delete(owner, "Pod", pod.name, pod.uid, grace):
                self._pods_written += 1

    async def tell_routers(self, wake: str) -> None:
        """Say how the service wakes, or with an empty text that it does not."""
        for pod in self.service.deployment_pods:
            if pod.role == "router" and pod.deadline is None and pod.wake != wake:
                await self._annotate(pod, {contract.WAKE_ANNOTATION: wake})

    async def _annotate(self, pod: Pod, annotations: Object) -> None:
        change = {"metadata": {"annotations": annotations}}
        with self._noting("WriteRefused"):
            await self.writer.children.patch(self.service.owner, "Pod", pod.name, change)

    async def create_task_pod(self, pod: Object) -> None:
        """Create a pod that belongs to no instance. A refusal is noted under the pod's name."""
        with self._noting("PodBlocked", pod["metadata"]["name"]):
            await self.writer.children.create(self.service.owner, pod)

    async def carry_out(self, step: Step, desired: Desired) -> None:
        """Make the cluster follow the step."""
        await asyncio.gather(*(self._keep_logs(record, pods) for record, pods in step.failed))
        await self._adopt_late_pods(desired)
        for pod, grace in step.to_delete:
            if self.is_batch_full:
                break
            await self.delete_pod(pod, grace)
        await self._store_deleted_revisions(desired, step.instances)
        due = list(filterfalse(self.service.is_early, desired.outdated))
        # The first engines wait with the routers, since they would hold NPUs that nobody can reach.
        is_first = not self.service.engine_pods
        to_start = [] if is_first and len(due) < len(desired.outdated) else step.to_start
        deploys = any(item["kind"] == "Deployment" for item in due)
        await self._create_engine_key(is_needed=bool(to_start) or deploys)
        await self._add_missing_traits()
        blocker = await self._apply_router_objects(due)
        for role in desired.asked:
            with self._noting("WriteRefused"):
                await self._scalable_role(role, desired, step.instances)
            with self._noting("WriteRefused"):
                await self._budget(role, desired, step.instances)
        if blocker and is_first:
            self.refused |= {record.name: blocker for record in step.to_start}
        else:
            await self._start_all(to_start, desired)
        await self._prune(desired, step.instances)

    async def _keep_logs(self, record: Instance, pods: list[Pod]) -> None:
        owner = self.service.owner
        if tails := await self.lookups.log_tails(owner.namespace, pods):
            try:
                await self._apply(objects.failure_logs(owner, record, tails))
            except RefusedError as error:
                await self.writer.service.event(owner, Event("LogLost", str(error), warning=True))

    async def _apply(self, item: Object) -> None:
        await self.writer.children.apply(self.service.owner, item, self.service.child_for(item))

    async def _store_deleted_revisions(self, desired: Desired, instances: list[Instance]) -> None:
        service = self.service
        for name in desired.revisions_in_use(instances) & service.revisions.keys():
            if service.get(REVISION_KIND, name) is None:
                number = service.stored[name].number
                item = objects.stored_revision(service.owner, service.revisions[name], number)
                with self._noting("WriteRefused"):
                    await self.writer.children.create(service.owner, item)

    async def _create_engine_key(self, *, is_needed: bool) -> None:
        """No watch shows the Secret, so it is offered whenever a pod is about to mount it."""
        owner, pods = self.service.owner, self.service.pods + self.service.deployment_pods
        if not (is_needed or any(guard.KEY_VOLUME in (pod.trouble or "") for pod in pods)):
            return
        with self._noting("WriteRefused"):
            if await self.writer.children.create_secret(owner.adopt(guard.secret(owner.name))):
                # A new pod has only the new key, and the others' files would follow a minute
                # later. The kubelet refreshes a pod's volumes at once when the pod changes.
                for pod in pods:
                    if pod.guarded and pod.node:
                        await self._annotate(pod, {guard.KEY_MADE_ANNOTATION: str(time.time())})

    async def _add_missing_traits(self) -> None:
        """This comes before the routers' upgrade, as the old ones read the flags themselves."""
        for pod in self.service.engine_pods:
            if pod.lacks_traits:
                live = await self.writer.api.read(("Pod", self.service.owner.namespace, pod.name))
                await self._annotate(pod, traits.annotations_of(live))

    async def _apply_router_objects(self, items: list[Object]) -> Cause | None:
        """Returns the cause if their Role is refused, or something else has one of their names."""
        blocker = None
        for item in items:
            try:
                await self._apply(item)
            except RefusedError as error:
                cause = error.cause("RouterBlocked")
                self.refused.setdefault(WHOLE_SERVICE, cause)
                if isinstance(error, NameTakenError) or item["kind"] == "Role":
                    blocker = cause
        return blocker

    async def _scalable_role(self, role: str, desired: Desired, instances: list[Instance]) -> None:
        owner, asked, patch = self.service.owner, desired.asked[role], self.writer.children.patch
        name = names.scalable_role(owner.name, role)
        known = self.service.get(ROLE_KIND, name)
        if known is None:
            await self.writer.children.create(owner, objects.scalable_role(owner, role, asked))
            return
        is_pinned = scaling.pinned(desired.controls)[role] is not None
        is_ours_to_count = is_pinned or role in (desired.controls.autoscale or ())
        if known.detail.replicas != asked:
            undone = await patch(owner, ROLE_KIND, name, {"spec": {"replicas": asked}})
            is_foreign = is_pinned or (self.service.status.replicas or {}).get(role) == asked
            if undone and is_ours_to_count and is_foreign and self.service.is_observed:
                owner_field = f"spec.{role}.{'replicas' if is_pinned else 'autoscale'}"
                message = f"{owner_field} fixes the count at {asked}. Remove it to scale {name}."
                event = Event("ReplicasPinned", message, warning=True)
                await self.writer.service.event(owner, event)
        ready = conditions.count(instances, role, "Ready")
        # Only an outside autoscaler needs a status before there is a ready instance to report.
        if is_ours_to_count and not ready and not known.detail.status:
            return
        leaders = common.labels(owner.name, role) | {contract.MEMBER_LABEL: "0"}
        status = RoleStatus(
            replicas=len(scaling.staying(instances, role)),
            ready_replicas=ready,
            selector=",".join(f"{label}={value}" for label, value in leaders.items()),
        ).dump()
        if known.detail.status != status:
            await patch(owner, ROLE_KIND, name, {"status": status})

    async def _budget(self, role: str, desired: Desired, records: list[Instance]) -> None:
        sizes = [desired.recorded.template_of(r).size for r in scaling.staying(records, role)]
        to_come = max(0, desired.goal.replicas[role] - len(sizes))
        pods = sum(sizes) + to_come * desired.revision.templates[role].size
        budget = objects.disruption_budget(self.service.owner, role, pods, desired.controls)
        if self.service.is_outdated(budget):
            await self._apply(budget)

    async def _start_all(self, records: list[Instance], desired: Desired) -> None:
        owner, site = self.service.owner, self.site
        # A router of 0.1.0 sends no key, and stays for as long as its successor cannot start.
        routers = [p for p in self.service.deployment_pods if p.role == "router" and p.ready]
        all_send_key = all(pod.guarded or pod.deadline for pod in routers)
        guarded = all_send_key and router.sends_key(owner.name, desired.router_objects, site)
        # What refuses one instance will refuse its like, and may take seconds each time.
        refused: dict[tuple[str, str], Cause] = {}
        for record in records:
            if self.is_batch_full:
                return
            if cause := refused.get((record.revision, record.role)):
                self.refused[record.name] = cause
                continue
            template = self.service.revisions[record.revision].templates[record.role]
            items = objects.instance(owner, template, record, site, guarded=guarded)
            if not await self.lookups.keep_in_one_superpod(items):
                message = "The nodes cannot be listed, so its superpod cannot be chosen."
                self.refused[record.name] = Cause("PodBlocked", message)
                continue
            try:
                for item in items:
                    if self.service.child_for(item) is None:
                        await self._create(item)
            except RefusedError as error:
                self.refused[record.name] = cause = error.cause("PodBlocked")
                if not isinstance(error, NameTakenError):
                    refused[record.revision, record.role] = cause
            # Nothing above need have waited, and a role can have 256 instances.
            await asyncio.sleep(0)

    async def _create(self, item: Object) -> None:
        owner = self.service.owner
        try:
            created = await self.writer.children.create(owner, item)
        except RefusedError as error:
            over_quota = item["kind"] == "Pod" and error.reason == "QuotaExceeded"
            required = over_quota and await self.lookups.required_limits(owner.namespace)
            if not required:
                raise
            limits.fill(item["spec"], required)
            created = await self.writer.children.create(owner, item)
        if created:
            self._pods_written += 1

    async def _prune(self, desired: Desired, instances: list[Instance]) -> None:
        service, name = self.service, self.service.owner.name
        in_use = desired.revisions_in_use(instances)
        spare = [revision for revision in service.revisions if revision not in in_use]
        needed = {
            *((item["kind"], item["metadata"]["name"]) for item in desired.router_objects),
            *(("PodGroup", names.pod_group(name, r.role, r.index, r.epoch)) for r in instances),
            *(("PodDisruptionBudget", names.child(name, role)) for role in desired.asked),
            *((ROLE_KIND, names.scalable_role(name, role)) for role in desired.asked),
            *((REVISION_KIND, revision) for revision in (*in_use, *spare[-_SPARE_REVISIONS:])),
        }
        for (kind, child_name), child in service.children.items():
            # A failure's log outlives its instance, since a rollback is when it is wanted.
            kept = kind == "Pod" or (kind == "ConfigMap" and child_name.endswith("-log"))
            if not kept and (kind, child_name) not in needed:
                with self._noting("WriteRefused"):
                    await self.writer.children.delete(service.owner, kind, child_name, child.uid)
