"""Brings one service a step closer to its spec: adopt, accept, decide, record, act."""

import time
from dataclasses import dataclass, field, replace

from ascend_operator.api.base import ROLE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.api.status import Controls, Instance
from ascend_operator.controller import acceptance
from ascend_operator.controller.cache import Cache, Child
from ascend_operator.controller.effects import WHOLE_SERVICE, Desired, Effects, revisions_in_use
from ascend_operator.controller.kinds import KINDS, REVISION_KIND, StoredRevision
from ascend_operator.controller.lookups import Lookups, next_event_poll
from ascend_operator.controller.model_cache import ModelCache
from ascend_operator.controller.queue import Key
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.controller.writer import Writer
from ascend_operator.controller.writes.children import is_as_applied
from ascend_operator.lifecycle import conditions, downloads, events, recovery, rollout, scaling
from ascend_operator.lifecycle.causes import Cause, refusal_reason
from ascend_operator.lifecycle.conditions import Routing, Verdict
from ascend_operator.lifecycle.repair import RepairContext
from ascend_operator.lifecycle.step import next_step
from ascend_operator.plan import names
from ascend_operator.render import objects
from ascend_operator.render.revision import Revision
from ascend_runtime import contract
from ascend_runtime.kube import Kube

# A restore creates objects one by one, in any order. It is over once none has come for this long.
RESTORE_SECONDS = 5


@dataclass
class _Memory:
    """What is kept between reconciliations of a service. Losing it stops nothing."""

    uid: str
    # What the cluster refused last time, by instance.
    refused: dict[str, Cause] = field(default_factory=dict)
    # The revisions in use, to store again if someone deletes one.
    revisions: dict[str, StoredRevision] = field(default_factory=dict)
    # The pods of the downloads that are under way.
    download_pods: tuple[str, ...] = ()
    # The UIDs of what a restore has brought so far, and when the last came.
    restored: tuple[set[str], float] = field(default_factory=lambda: (set(), 0))


class Reconciler:
    """Reconciles any service from the cache. The queue never runs it twice at once for one."""

    def __init__(
        self, kube: Kube, cache: Cache, writer: Writer, site: Site, *, reads_nodes: bool
    ) -> None:
        self._kube, self._cache, self._writer, self._site = kube, cache, writer, site
        self._lookups = Lookups(kube, reads_nodes=reads_nodes)
        self._memory: dict[Key, _Memory] = {}

    async def reconcile(self, key: Key) -> float | None:
        """Take one step, and return in how many seconds time alone calls for the next."""
        if (raw := self._cache.services.get(key)) is None:
            self._memory.pop(key, None)
            return None
        memory = self._memory.get(key)
        if memory is None or memory.uid != raw["metadata"]["uid"]:
            memory = self._memory[key] = _Memory(raw["metadata"]["uid"])
        service = ServiceSnapshot(raw, self._cache.children.get(key, {}), memory.revisions)
        if raw["metadata"].get("deletionTimestamp"):
            await self._let_go(service)
            return None
        if service.unreadable:
            verdict = Verdict("Unknown", "NewerFormat", str(service.unreadable))
            await self._record(service, service.verdicts | _unaccepted(verdict), {})
            return None
        if await self._is_being_restored(service, memory):
            return 1

        effects = Effects(service, self._writer, self._lookups, self._site)
        await effects.adopt()
        service.pods, service.deployment_pods = [
            await self._lookups.completed(key[0], pods, self._cache.faults)
            for pods in (service.pods, service.deployment_pods)
        ]
        outcome = await acceptance.decide(service, self._cache.services, self._site, self._writer)
        if outcome.verdict.reason == "Storing":
            return acceptance.RETRY_SECONDS
        delays = [next_event_poll(service.pods + service.deployment_pods, time.time())]
        if in_force := outcome.accepted or acceptance.still_in_force(service):
            desired = self._desired(service, *in_force)
            delays += await self._serve(service, outcome.verdict, desired, effects, memory)
        else:
            verdicts = _unaccepted(outcome.verdict) | {"Ready": _without_revision(service, outcome)}
            await self._record(service, verdicts, {})
        for pod in service.pods:
            is_needed = pod.instance or pod.name in (outcome.inspection, *memory.download_pods)
            if not is_needed and pod.deadline is None:
                await effects.delete_pod(pod)
        if await self._note_refusals(service, effects.refused, memory):
            return 0
        if outcome.retry or effects.refused:
            delays.append(acceptance.RETRY_SECONDS)
        return min((delay for delay in delays if delay is not None), default=None)

    async def _let_go(self, service: ServiceSnapshot) -> None:
        if "orphan" in service.raw["metadata"].get("finalizers", ()):
            # The garbage collector cannot patch the revisions that earlier releases stored.
            for name in service.details(REVISION_KIND):
                await self._writer.ownership.orphan(service.owner, REVISION_KIND, name)
        gone = Verdict("Unknown", "Terminating", "It is being deleted, and is no longer repaired")
        await self._record(service, service.verdicts | {"Ready": gone, "RolledOut": gone}, {})

    async def _is_being_restored(self, service: ServiceSnapshot, memory: _Memory) -> bool:
        """Without status, what the cache has yet to see would be replaced, not adopted."""
        if service.status.revision or not any(c.adoptable for c in service.children.values()):
            return False
        namespace, name = service.owner.namespace, service.owner.name
        labelled = self._cache.children[namespace, name].values()
        if not (ownerless := {c.uid for c in labelled if not c.owner}) <= memory.restored[0]:
            memory.restored = ownerless, time.monotonic()
        if time.monotonic() < memory.restored[1] + RESTORE_SECONDS:
            return True
        selector = f"{contract.SERVICE_LABEL}={name},{contract.INSTANCE_LABEL}"
        live = await self._kube.items(KINDS["Pod"].path(namespace), labelSelector=selector)
        adoptable = {child.uid for raw in live if (child := Child.of("Pod", raw)).adoptable}
        return not adoptable <= {pod.uid for pod in service.pods}

    def _desired(self, service: ServiceSnapshot, revision: Revision, controls: Controls) -> Desired:
        scaled = {
            role: found.detail.replicas
            for role in revision.templates
            if (found := service.get(ROLE_KIND, names.scalable_role(service.owner.name, role)))
        }
        instances = _instances(service)
        asked = scaling.asked(controls, revision.templates, scaled, instances)
        # An old instance cannot start again without its KV pool's master.
        in_use = [service.revisions.get(record.revision) for record in instances]
        master = next((r.kv_pool for r in (revision, *in_use) if r and r.kv_pool), None)
        with_master = replace(revision, kv_pool=master)
        rendered = objects.router(service.owner, with_master, self._site, controls.router_replicas)
        outdated = [item for item in rendered if not is_as_applied(item, service.child_for(item))]
        wanted = scaling.wanted(controls, asked)
        return Desired(revision, controls, asked, wanted, rendered, outdated)

    async def _serve(
        self,
        service: ServiceSnapshot,
        accepted: Verdict,
        desired: Desired,
        effects: Effects,
        memory: _Memory,
    ) -> list[float]:
        owner, revision, controls = service.owner, desired.revision, desired.controls
        blockers = await self._lookups.placement_problems(service) | memory.refused
        stored = {name: each.templates for name, each in service.revisions.items()}
        records, deleted = recovery.with_revisions(_instances(service), service.engine_pods, stored)

        def template_of(record: Instance) -> rollout.InstanceTemplate:
            return stored.get(record.revision, {}).get(record.role) or deleted[record.name]

        goal = rollout.Goal(
            revision=revision.name,
            hashes={role: template.hash for role, template in revision.templates.items()},
            replicas=desired.wanted,
            pairing=revision.templates["decode"].pairing,
            rollout=controls.rollout,
        )
        context = RepairContext(time.time(), controls.repair, self._cache.faults, owner.uid)
        cache = ModelCache(service, records, goal)
        held = await cache.advance(template_of, self._lookups, memory.refused)
        memory.download_pods = tuple(cache.pod_names)
        step = next_step(
            records, service.last_epoch, service.engine_pods, held, template_of, blockers, context
        )
        instances, routing = step.instances, _routing(service, desired, memory)
        ready = conditions.ready(instances, goal, template_of, routing, suspended=controls.suspend)
        progress = conditions.progressing(instances, goal, template_of)
        verdicts = {"Accepted": accepted, "Ready": ready, "Progressing": progress}
        if cache.records:
            verdicts |= downloads.verdicts(cache.records, ready, progress)
        verdicts["RolledOut"] = conditions.rolled_out(accepted, verdicts["Progressing"], routing)
        verdicts |= conditions.engines_guarded(service.engine_pods)
        if revision.kv_pool:
            master = service.get("Deployment", names.kv_pool(owner.name))
            is_up = bool(master and master.detail.ready_replicas)
            verdicts["KvPoolReady"] = conditions.kv_pool_ready(master_is_ready=is_up)
        counts = {
            role: f"{conditions.count(instances, role, 'Ready')}/{wanted}"
            for role, wanted in goal.replicas.items()
        }
        changes = {
            "revision": revision.name,
            "controls": controls,
            "url": f"http://{owner.name}.{owner.namespace}.svc:{revision.port}/v1",
            "prefill": counts.get("prefill"),
            "decode": counts["decode"],
            "instances": instances,
            "downloads": cache.records or None,
            "last_epoch": step.last_epoch,
        }
        if not await self._record(service, verdicts, changes):
            return []
        in_use = revisions_in_use(revision, instances)
        memory.revisions = {name: each for name, each in service.stored.items() if name in in_use}
        await effects.carry_out(step, desired, template_of)
        for pod in cache.missing_pods(self._site):
            await effects.create_task_pod(pod)
        delays = [step.look_again_at - time.time()] if step.look_again_at else []
        delays += filter(None, [cache.look_again_in])
        # In case something that we have written came and went unseen.
        return delays + [acceptance.RETRY_SECONDS] * bool(step.to_start or desired.outdated)

    async def _note_refusals(
        self, service: ServiceSnapshot, refused: dict[str, Cause], memory: _Memory
    ) -> bool:
        """Post each new refusal, and say whether status must be written again for them."""
        before, memory.refused = memory.refused, refused
        new = [cause for key, cause in refused.items() if key not in before]
        for cause in {cause.reason: cause for cause in new}.values():
            await self._writer.service.event(service.owner, events.Event(*cause, warning=True))
        return refused.keys() != before.keys()

    async def _record(
        self, service: ServiceSnapshot, verdicts: dict[str, Verdict], changes: Object
    ) -> bool:
        """Write status if it changed, and tell of what did. False if the service is gone."""
        before = service.status
        stamped = conditions.stamped(verdicts, before.conditions, service.generation, time.time())
        after = before.model_copy(
            update={**changes, "conditions": stamped, "observed_generation": service.generation}
        )
        if after == before:
            return True
        if not await self._writer.service.status(service.raw, after.dump()):
            return False
        for event in events.between(before, after):
            await self._writer.service.event(service.owner, event)
        return True


def _instances(service: ServiceSnapshot) -> list[Instance]:
    if service.status.revision:
        return service.status.instances
    return recovery.instances_of(service.engine_pods, time.time())


def _unaccepted(accepted: Verdict) -> dict[str, Verdict]:
    return {"Accepted": accepted, "RolledOut": conditions.not_accepted(accepted)}


def _without_revision(service: ServiceSnapshot, outcome: acceptance.Outcome) -> Verdict:
    """Pods whose revision is gone go on serving, while it is built again."""
    waiting = conditions.not_accepted(outcome.verdict)
    return waiting._replace(status="Unknown") if service.engine_pods else waiting


def _routing(service: ServiceSnapshot, desired: Desired, memory: _Memory) -> Routing:
    deployments = service.details("Deployment")
    awaited = [f"{item['kind']} {item['metadata']['name']}" for item in desired.outdated]
    awaited += [f"Deployment {name}" for name, state in deployments.items() if not state.complete]
    failure = next((state.failure for state in deployments.values() if state.failure), None)
    return Routing(
        pods=service.deployment_pods,
        exposed=service.get("Service", service.owner.name) is not None,
        awaited=awaited[0] if awaited else None,
        refusal=memory.refused.get(WHOLE_SERVICE),
        pods_refused=Cause(refusal_reason(failure, "RouterBlocked"), failure) if failure else None,
    )
