"""Brings one gateway to its spec: accept, resolve its models, record, apply."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import filterfalse

from ascend_operator.admission.gateway_review import review_gateway
from ascend_operator.api.base import Object
from ascend_operator.api.gateway import GatewaySpec, GatewayStatus
from ascend_operator.api.site import Site
from ascend_operator.controller import report
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.lookups import Lookups, next_event_poll
from ascend_operator.controller.queue import Key
from ascend_operator.controller.refusals import RefusedError
from ascend_operator.controller.snapshot import Snapshot
from ascend_operator.controller.writer import Writer
from ascend_operator.lifecycle import conditions, events
from ascend_operator.lifecycle import gateway as verdicts
from ascend_operator.lifecycle.causes import Cause
from ascend_operator.lifecycle.conditions import Verdict
from ascend_operator.plan import names
from ascend_operator.plan.gateway import Offer, resolve
from ascend_operator.render import gateway as render
from ascend_runtime.kube import Kube
from ascend_runtime.router.front import gateway_keys

_RETRY_SECONDS = 10
# The ConfigMap and the Service. If one is refused, what follows could expose an open gateway.
_ENTRANCE = 2
_UNSEEN = Verdict("Unknown", "")
_Snapshot = Snapshot[GatewayStatus]


@dataclass
class _Memory:
    """What is kept between reconciliations of a gateway. Losing it stops nothing."""

    uid: str
    generation: int = 0
    accepted: Verdict = _UNSEEN
    # The last accepted one.
    spec: GatewaySpec | None = None
    # The public half of a key whose Secret exists, until status has it.
    new_key: str | None = None
    refusal: Cause | None = None


class GatewayReconciler:
    """Reconciles any gateway from a cache of gateways and their children."""

    def __init__(
        self, kube: Kube, cache: Cache, writer: Writer, site: Site, offers: Mapping[Key, Offer]
    ) -> None:
        self._cache, self._writer, self._site, self._offers = cache, writer, site, offers
        self._lookups = Lookups(kube, reads_nodes=False)
        self._memory: dict[Key, _Memory] = {}

    async def reconcile(self, key: Key) -> float | None:
        """Take one step, and return in how many seconds time alone calls for the next."""
        raw = self._cache.services.get(key)
        if raw is None or raw["metadata"].get("deletionTimestamp"):
            self._memory.pop(key, None)
            return None
        memory = self._memory.get(key)
        if memory is None or memory.uid != raw["metadata"]["uid"]:
            memory = self._memory[key] = _Memory(raw["metadata"]["uid"])
        gateway = Snapshot(raw, self._cache.children.get(key, {}), GatewayStatus)
        gateway.deployment_pods = await self._lookups.completed(key[0], gateway.labelled_pods, {})
        await self._accept(gateway, memory)
        if memory.spec is None:
            await self._record_blocked(gateway, memory, conditions.not_accepted(memory.accepted))
            return None
        before = memory.refusal
        try:
            public_keys = await self._public_keys(gateway, memory)
        except RefusedError as error:
            blocked = Verdict("False", *error.cause("WriteRefused"))
            await self._record_blocked(gateway, memory, blocked)
            return _RETRY_SECONDS
        has_written = await self._serve(gateway, memory, memory.spec, public_keys)
        if (memory.refusal is None) != (before is None):
            return 0
        poll = next_event_poll(gateway.deployment_pods, time.time())
        return _RETRY_SECONDS if has_written else poll

    async def _record_blocked(self, gateway: _Snapshot, memory: _Memory, why: Verdict) -> None:
        found = {"Accepted": memory.accepted, "Ready": why, "RolledOut": why}
        await self._writer.service.record(gateway, found, {}, events.of_gateway)

    async def _accept(self, gateway: _Snapshot, memory: _Memory) -> None:
        if gateway.generation == memory.generation:
            return
        found = review_gateway(gateway.owner.name, gateway.raw["spec"])
        if found.spec:
            memory.spec = found.spec
            memory.accepted = Verdict("True", "Valid", "\n".join(map(str, found.warnings)))
        else:
            memory.spec = memory.spec or await self._stored_spec(gateway)
            memory.accepted = Verdict("False", "Refused", "\n".join(map(str, found.errors)))
        memory.generation = gateway.generation

    async def _stored_spec(self, gateway: _Snapshot) -> GatewaySpec | None:
        name = names.gateway(gateway.owner.name)
        if not gateway.get("ConfigMap", name):
            return None
        stored = await self._writer.api.read(("ConfigMap", gateway.owner.namespace, name))
        return GatewaySpec.model_validate_json(stored["data"][render.SPEC_KEY], extra="ignore")

    async def _public_keys(self, gateway: _Snapshot, memory: _Memory) -> list[str]:
        """The keys that routers should trust. If the last one's Secret is gone, one is added."""
        keys = gateway.status.public_keys
        if memory.new_key in keys:
            memory.new_key = None
        if not memory.new_key and (not keys or _has_lost_secret(gateway, keys[-1])):
            private, public = gateway_keys.new_pair()
            secret = render.key_secret(gateway.owner, private, public)
            await self._writer.children.create_secret(secret)
            memory.new_key = public
        return [*keys, memory.new_key] if memory.new_key else keys

    async def _serve(
        self, gateway: _Snapshot, memory: _Memory, spec: GatewaySpec, public_keys: list[str]
    ) -> bool:
        """Record the state, then apply what is outdated. Says whether anything was."""
        owner = gateway.owner
        config, models = resolve((owner.namespace, owner.name), spec, self._offers)
        rendered = render.objects(owner, spec, config, self._site, public_keys[-1])
        outdated = list(filter(gateway.is_outdated, rendered))
        routing = report.routing(gateway, outdated, memory.refusal, "PodBlocked")
        found = {
            "Accepted": memory.accepted,
            "Ready": verdicts.ready(routing),
            "RolledOut": verdicts.rolled_out(memory.accepted, routing),
            "ModelsResolved": verdicts.models_resolved(models),
        } | report.routed(gateway)
        # A pod that drains may still send the old key.
        is_replaced = not routing.awaited and len(routing.pods) == spec.replicas
        changes = {
            "url": render.url(owner, spec),
            "pods": f"{verdicts.ready_pods(routing)}/{spec.replicas}",
            "models": models,
            "public_keys": public_keys[-1:] if is_replaced else public_keys,
        }
        if await self._writer.service.record(gateway, found, changes, events.of_gateway):
            memory.refusal = await self._apply(gateway, rendered, outdated)
        return bool(outdated or memory.refusal)

    async def _apply(
        self, gateway: _Snapshot, rendered: list[Object], outdated: list[Object]
    ) -> Cause | None:
        """Returns the first refusal."""
        owner, writer = gateway.owner, self._writer.children
        needed = {(item["kind"], item["metadata"]["name"]) for item in rendered}
        refusals = []
        try:
            # A route goes before the tenants that guarded it do.
            for (kind, name), child in gateway.children.items():
                if (kind, name) not in needed:
                    await writer.delete(owner, kind, name, child.uid)
        except RefusedError as error:
            return error.cause("WriteRefused")
        for item in filterfalse(gateway.is_early, outdated):
            try:
                await writer.apply(owner, item, gateway.child_for(item))
            except RefusedError as error:
                refusals.append(error.cause("WriteRefused"))
                if item in rendered[:_ENTRANCE]:
                    break
        return refusals[0] if refusals else None


def _has_lost_secret(gateway: _Snapshot, public_key: str) -> bool:
    """The operator may not look for a Secret, so only a pod that cannot mount it tells."""
    missing = f'"{names.gateway_key(gateway.owner.name, public_key)}" not found'
    return any(missing in (pod.trouble or "") for pod in gateway.deployment_pods)
