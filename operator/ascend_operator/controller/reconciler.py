"""Brings one service a step closer to its spec: adopt, accept, decide, record, act."""

import time
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.status import Controls
from ascend_operator.controller import acceptance, report
from ascend_operator.controller.cache import Cache, Child
from ascend_operator.controller.desired import Desired
from ascend_operator.controller.effects import WHOLE_SERVICE, Effects
from ascend_operator.controller.kinds import KINDS, REVISION_KIND, StoredRevision
from ascend_operator.controller.lookups import Lookups, next_event_poll
from ascend_operator.controller.model_cache import ModelCache
from ascend_operator.controller.queue import Key
from ascend_operator.controller.scaler import Scaler
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.controller.writer import Writer
from ascend_operator.lifecycle import events, room
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.lifecycle.conditions import Verdict
from ascend_operator.lifecycle.repair import RepairContext
from ascend_operator.lifecycle.step import Step, next_step
from ascend_operator.render.revision import Revision
from ascend_runtime import contract
from ascend_runtime.kube import Kube, key_of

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
    scaler: Scaler | None = None

    def stop_scaler(self) -> None:
        if self.scaler:
            self.scaler.stop()
        self.scaler = None


class _Decision(NamedTuple):
    """The next step, with what it was decided from."""

    step: Step
    desired: Desired
    downloads: ModelCache


def _seeks_room(service: ServiceSnapshot, desired: Desired) -> bool:
    """Whether a new instance waits for devices while an old one holds some."""
    recorded = desired.recorded
    new = [r for r in recorded.instances if desired.goal.is_met_by(r, recorded.template_of)]
    # The records are those of the last step, so the pods may know it first.
    is_waiting = any(map(room.lacks_room, new)) or any(p.unschedulable for p in service.engine_pods)
    return is_waiting and 0 < len(new) < len(recorded.instances)


def _status_for(
    service: ServiceSnapshot, accepted: Verdict, decision: _Decision, memory: _Memory
) -> tuple[dict[str, Verdict], Object]:
    """The conditions and the other fields that record a decision."""
    step, desired, downloads = decision
    refusal, scaler = memory.refused.get(WHOLE_SERVICE), memory.scaler
    is_asleep = bool(scaler and scaler.is_asleep)
    verdicts = report.verdicts(
        service, accepted, desired, step, refusal, downloads.records, is_asleep=is_asleep
    )
    fields = report.fields(service, desired, step) | {"downloads": downloads.records or None}
    fields["unaccepted_spec"] = None if accepted.status == "True" else service.hashed_spec
    if scaler:
        is_rolling = verdicts["Progressing"].reason == "RollingOut"
        scaler.observe(
            service, desired.revision, desired.controls, step.instances, is_rolling=is_rolling
        )
        verdicts["Autoscaled"] = scaler.verdict()
    return verdicts, fields | {"autoscaling": scaler.status if scaler else None}


class Reconciler:
    """Reconciles any service from the cache. The queue never runs it twice at once for one."""

    def __init__(
        self, kube: Kube, cache: Cache, writer: Writer, site: Site, *, reads_nodes: bool
    ) -> None:
        self._kube, self._cache, self._writer, self._site = kube, cache, writer, site
        self._lookups = Lookups(kube, reads_nodes=reads_nodes)
        self._memory: dict[Key, _Memory] = {}

    def close(self) -> None:
        """Stop the scalers, which run beside the reconciliations."""
        for memory in self._memory.values():
            memory.stop_scaler()

    async def reconcile(self, key: Key) -> float | None:
        """Take one step, and return in how many seconds time alone calls for the next."""
        raw, memory = self._cache.services.get(key), self._memory.get(key)
        if memory and (raw is None or memory.uid != raw["metadata"]["uid"]):
            self._memory.pop(key).stop_scaler()
            memory = None
        if raw is None:
            return None
        if memory is None:
            memory = self._memory[key] = _Memory(raw["metadata"]["uid"])
        service = ServiceSnapshot(raw, self._cache.children.get(key, {}), memory.revisions)
        if raw["metadata"].get("deletionTimestamp"):
            await self._let_go(service)
            return None
        if service.unreadable:
            verdict = Verdict("Unknown", "NewerFormat", str(service.unreadable))
            await self._record(service, service.verdicts | report.unaccepted(verdict), {})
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
        if in_force := outcome.accepted or acceptance.still_in_force(service, self._site):
            decision = await self._decide(service, *in_force, memory)
            status = _status_for(service, outcome.verdict, decision, memory)
            if await self._record(service, *status):
                delays += await self._act(service, decision, effects, memory)
        else:
            await self._record(service, report.without_revision(service, outcome.verdict), {})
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
        live = self._kube.each(KINDS["Pod"].path(namespace), labelSelector=selector)
        adoptable = {child.uid async for raw in live if (child := Child.of("Pod", raw)).adoptable}
        return not adoptable <= {pod.uid for pod in service.pods}

    async def _decide(
        self, service: ServiceSnapshot, revision: Revision, controls: Controls, memory: _Memory
    ) -> _Decision:
        if not controls.autoscale:
            memory.stop_scaler()
        elif memory.scaler is None:
            on_change = partial(self._cache.on_change, key_of(service.raw))
            memory.scaler = Scaler(service.status, on_change)
        keys = self._cache.gateway_keys
        desired = Desired.of(service, revision, controls, self._site, keys, memory.scaler)
        recorded = desired.recorded
        if _seeks_room(service, desired):
            rival = await self._lookups.rival(service, self._cache.services)
            desired = replace(desired, goal=replace(desired.goal, rival=rival))
        downloads = ModelCache(service, recorded.instances, desired.goal)
        blockers = await self._lookups.placement_problems(service) | memory.refused
        goal = await downloads.advance(recorded.template_of, self._lookups, memory.refused)
        memory.download_pods = tuple(downloads.pod_names)
        step = next_step(
            recorded.instances,
            service.last_epoch,
            service.engine_pods,
            goal,
            recorded.template_of,
            blockers,
            RepairContext(time.time(), controls.repair, self._cache.faults, service.owner.uid),
        )
        return _Decision(step, desired, downloads)

    async def _act(
        self, service: ServiceSnapshot, decision: _Decision, effects: Effects, memory: _Memory
    ) -> list[float]:
        """Carry out a step that status has recorded. Returns when to look again."""
        step, desired, downloads = decision
        in_use = desired.revisions_in_use(step.instances)
        memory.revisions = {name: each for name, each in service.stored.items() if name in in_use}
        # The cache may have a revision that was just stored by now, and one copy is enough.
        for (_, name), child in self._cache.children.get(key_of(service.raw), {}).items():
            if name in memory.revisions and child.detail == memory.revisions[name]:
                memory.revisions[name] = child.detail
        await effects.carry_out(step, desired)
        await effects.tell_routers(memory.scaler.wake if memory.scaler else "")
        for pod in downloads.missing_pods(self._site):
            await effects.create_task_pod(pod)
        delays = [step.look_again_at - time.time()] if step.look_again_at else []
        delays += filter(None, [downloads.look_again_in])
        if step.to_start or desired.outdated or desired.goal.rival:
            # Something that we have written may have come and gone unseen, and so may a rival.
            delays.append(acceptance.RETRY_SECONDS)
        return [0] if effects.is_batch_full else delays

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
        verdicts = verdicts | report.malformed(service)
        return await self._writer.service.record(service, verdicts, changes, events.between)
