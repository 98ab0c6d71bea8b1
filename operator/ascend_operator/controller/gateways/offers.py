"""What gateways need to know of each service, from its status and its stored revisions."""

from collections.abc import Iterator

from ascend_operator.controller.cache import Cache
from ascend_operator.controller.queue import Key
from ascend_operator.controller.snapshot import ServiceSnapshot
from ascend_operator.engines import values
from ascend_operator.plan.batches import DEFAULT_SEQUENCES, SEQUENCES
from ascend_operator.plan.gateway import Offer, named_gateways
from ascend_operator.render.revision import Revision


def _names(revision: Revision) -> Iterator[str]:
    model = revision.identity().roles["decode"]["model"]
    yield model["servedName"]
    yield from model.get("adapters", ())


def _sequences(revision: Revision) -> int:
    """How many requests one decode instance runs at once."""
    decode = revision.identity().roles["decode"]["decode"]
    ranks: int = decode.get("parallelism", {}).get("data", 1)
    return ranks * (values.as_integer(decode["args"].get(SEQUENCES)) or DEFAULT_SEQUENCES)


def offer_of(cache: Cache, key: Key, before: Offer | None) -> Offer | None:
    """None for a service that is gone, or was never accepted."""
    raw = cache.services.get(key)
    if raw is None or raw["metadata"].get("deletionTimestamp"):
        return None
    service = ServiceSnapshot(raw, cache.children.get(key, {}), {})
    status, in_force = service.status, service.running_revision
    if in_force is None:
        # Its routers go on serving while a deleted revision is stored again.
        return before if status.revision else None
    ready = [i.revision for i in status.instances if i.role == "decode" and i.phase == "Ready"]
    serving = {name: service.revisions.get(name, in_force) for name in ready}
    # A new name is offered once an instance serves it, and an old one until none does.
    named_by = sorted(serving.values(), key=lambda found: found is not in_force) or [in_force]
    router = in_force.router_settings()
    routers = status.controls.router_replicas if status.controls else 1
    in_engines = sum(ready.count(name) * _sequences(found) for name, found in serving.items())
    in_routers = routers * router.limits.max_requests
    condition = status.condition("Ready")
    return Offer(
        created=raw["metadata"]["creationTimestamp"],
        names=tuple(dict.fromkeys(name for found in named_by for name in _names(found))),
        has_keys=router.api_key_secret is not None,
        gateways=named_gateways(router),
        port=in_force.port,
        is_ready=bool(ready and condition and condition.status == "True"),
        # With no engine, requests wait in the routers, which may wake the service.
        capacity=min(in_routers, in_engines or in_routers),
        is_asleep=bool(condition and condition.reason == "Asleep"),
    )
