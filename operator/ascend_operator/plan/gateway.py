"""Which services serve each of a gateway's models, and why others are left out."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ascend_operator.api.gateway import GatewaySpec, ModelStatus, Side, SideState, SideStatus
from ascend_operator.api.spec import Router
from ascend_runtime.gateway.config import Config, ServiceConfig, SideConfig, TenantConfig

# A namespace and a name.
Key = tuple[str, str]


@dataclass(frozen=True)
class Offer:
    """What a gateway needs to know of an accepted service."""

    created: str
    # Its served name comes first, and then its adapters'.
    names: tuple[str, ...]
    has_keys: bool
    # Of other namespaces.
    gateways: frozenset[Key]
    port: int
    is_ready: bool
    capacity: int
    is_asleep: bool = False


def named_gateways(router: Router) -> frozenset[Key]:
    return frozenset((gateway.namespace, gateway.name) for gateway in router.gateways)


def may_use(gateway: Key, namespace: str, named: frozenset[Key]) -> bool:
    """Whether a service of this namespace, which names these gateways, lets one in."""
    return gateway[0] == namespace or gateway in named


class _Part(NamedTuple):
    service: Key
    weight: int
    state: SideState
    served_name: str = ""
    message: str | None = None


def _part(gateway: Key, spec: GatewaySpec, model: str, side: Side, offer: Offer | None) -> _Part:
    service = side.namespace or gateway[0], side.name
    shown = "/".join(service)

    def left_out(state: SideState, message: str) -> _Part:
        return _Part(service, side.weight, state, message=message)

    # A gateway's owner learns nothing of another namespace, not even which services it has.
    if not may_use(gateway, service[0], offer.gateways if offer else frozenset()):
        entry = f"{{namespace: {gateway[0]}, name: {gateway[1]}}}"
        return left_out("NotAllowed", f"{shown} must exist, and have {entry} in router.gateways.")
    if offer is None:
        return left_out("Missing", f"There is no accepted service {shown}.")
    if offer.has_keys and not spec.tenants:
        return left_out("NeedsTenants", f"{shown} asks for keys. Give the gateway tenants.")
    if side.adapter and side.adapter not in offer.names:
        return left_out("Missing", f"{shown} serves no adapter {side.adapter!r}.")
    served_name = side.adapter or (model if model in offer.names else offer.names[0])
    return _Part(service, side.weight, "Ready" if offer.is_ready else "NotReady", served_name)


def _claimed_names(
    gateway: Key, spec: GatewaySpec, offers: Mapping[Key, Offer]
) -> dict[str, list[_Part]]:
    """The oldest service keeps a name, so a new one cannot take over another's requests."""
    models: dict[str, list[_Part]] = {}
    own = [key for key in offers if key[0] == gateway[0]]
    for key in sorted(own, key=lambda key: (offers[key].created, key)):
        for name in offers[key].names:
            part = _part(gateway, spec, name, Side(name=key[1]), offers[key])
            if rivals := models.setdefault(name, []):
                message = (
                    f"{key[1]} and the older {rivals[0].service[1]} both serve {name!r}. "
                    "Rename one, or list both under the gateway's models."
                )
                part = _Part(key, 0, "NameTaken", message=message)
            rivals.append(part)
    return dict(sorted(models.items()))


def _listed(
    gateway: Key, spec: GatewaySpec, offers: Mapping[Key, Offer]
) -> Iterator[tuple[str, list[_Part]]]:
    for model in spec.models:
        found = [offers.get((side.namespace or gateway[0], side.name)) for side in model.services]
        pairs = zip(model.services, found, strict=True)
        yield model.name, [_part(gateway, spec, model.name, *pair) for pair in pairs]


def _tenants(spec: GatewaySpec) -> dict[str, TenantConfig]:
    return {
        tenant.name: TenantConfig(
            key_file=f"{tenant.api_key_secret.name}/{tenant.api_key_secret.key}",
            models=None if tenant.models is None else tuple(tenant.models),
            requests_per_minute=tenant.limits.requests_per_minute or 0,
            tokens_per_minute=tenant.limits.tokens_per_minute or 0,
            concurrent_requests=tenant.limits.concurrent_requests or 0,
            weight=tenant.weight,
            cache_group=tenant.cache_group,
        )
        for tenant in spec.tenants
    }


def resolve(
    gateway: Key, spec: GatewaySpec, offers: Mapping[Key, Offer]
) -> tuple[Config, list[ModelStatus]]:
    """What the gateway's pods are told, and what its status says of each model."""
    parts = dict(_listed(gateway, spec, offers)) or _claimed_names(gateway, spec, offers)
    services, models = {}, {}
    for name, sides in parts.items():
        used = [side for side in sides if side.served_name and side.weight]
        for side in used:
            (namespace, service), offer = side.service, offers[side.service]
            services[f"{namespace}/{service}"] = ServiceConfig(
                f"{service}.{namespace}.svc",
                offer.port,
                offer.is_ready,
                offer.capacity,
                offer.is_asleep,
            )
        # A listed model without services gets 503. A name that is merely left out stays unknown.
        if used or spec.models:
            models[name] = tuple(
                SideConfig("/".join(s.service), s.served_name, s.weight) for s in used
            )
    config = Config(
        services,
        models,
        _tenants(spec),
        spec.replicas,
        spec.limits.max_body_bytes,
        spec.limits.max_buffered_bytes,
        spec.limits.queue_seconds,
    )
    return config, [
        ModelStatus(name=name, services=list(map(_status, sides))) for name, sides in parts.items()
    ]


def _status(part: _Part) -> SideStatus:
    service = "/".join(part.service)
    return SideStatus(service=service, weight=part.weight, state=part.state, message=part.message)
