"""Gateways

The rules on fields, names and pod templates hold for an AscendInferenceGateway too.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Final

from ascend_operator.admission import pod_shape
from ascend_operator.admission.findings import MOST_OF_A_KIND, Findings, Rule, correction, quote
from ascend_operator.admission.rules import schema
from ascend_operator.api.gateway import GatewaySpec

REPEATED = Rule("gateway-repeated", "No two models, services of a model, or tenants are the same.")
WEIGHTS = Rule("gateway-weights", "Each model has a service whose weight is above 0.")
TENANT_MODELS = Rule("gateway-tenant-models", "A tenant names only models that the gateway lists.")
OPEN = Rule(
    "gateway-open",
    "A gateway without tenants stays inside the cluster, unless `allowAnonymous` is set.",
)
COUNTERS = Rule("gateway-counters", "`counters.address` is a host and a port.")
UNSHARED = Rule(
    "gateway-unshared-limits", "Several replicas have `counters` for their limits.", "warning"
)
BUFFER = Rule("gateway-buffer", "`maxBufferedBytes` holds one body of `maxBodyBytes`.")
RULES: Final = [REPEATED, WEIGHTS, TENANT_MODELS, OPEN, COUNTERS, UNSHARED, BUFFER]

_ADDRESS = re.compile(r"([A-Za-z0-9][-A-Za-z0-9.]*|\[[0-9A-Fa-f:.]+\]):(?P<port>[0-9]{1,5})")


def _twice(values: Iterable[str]) -> Iterator[str]:
    repeated = (value for value, count in Counter(values).items() if count > 1)
    return map(quote, islice(repeated, MOST_OF_A_KIND))


def _models(spec: GatewaySpec) -> Findings:
    for name in _twice(model.name for model in spec.models):
        yield REPEATED.at("spec.models", f"{name} is there twice.", "List its services in one.")
    for index, model in enumerate(spec.models):
        field = f"spec.models[{index}].services"
        sides = ("/".join(filter(None, (s.namespace, s.name, s.adapter))) for s in model.services)
        for name in _twice(sides):
            yield REPEATED.at(field, f"{name} is there twice.", "Keep one, with both weights.")
        if not any(side.weight for side in model.services):
            yield WEIGHTS.at(field, "Every weight is 0.", "Raise one, or remove the model.")


def _tenants(spec: GatewaySpec) -> Findings:
    for name in _twice(tenant.name for tenant in spec.tenants):
        yield REPEATED.at("spec.tenants", f"{name} is there twice.", "Rename one.")
    for entry in _twice(f"{t.api_key_secret.name}/{t.api_key_secret.key}" for t in spec.tenants):
        message = f"Two tenants have the keys of {entry}, so their requests cannot be told apart."
        yield REPEATED.at("spec.tenants", message, "Give each an entry of its own.")
    listed = {model.name for model in spec.models}
    unknown = (
        (index, name)
        for index, tenant in enumerate(spec.tenants)
        for name in tenant.models or ()
        if listed and name not in listed
    )
    for index, name in islice(unknown, MOST_OF_A_KIND):
        fix = correction(name, listed, "Add it to spec.models, or remove it here.")
        message = f"The gateway has no model {quote(name)}."
        yield TENANT_MODELS.at(f"spec.tenants[{index}].models", message, fix)


def _secrets(spec: GatewaySpec) -> Findings:
    """Their names become paths in the pod."""
    secrets = {
        f"spec.tenants[{i}].apiKeySecret": t.api_key_secret for i, t in enumerate(spec.tenants)
    }
    if spec.counters and spec.counters.password_secret:
        secrets["spec.counters.passwordSecret"] = spec.counters.password_secret
    for field, secret in secrets.items():
        for fault in pod_shape.faults(secret.dump(), "V1SecretKeySelector", field):
            yield schema.FIELD_VALUE.at(*fault)


def _ways_in(spec: GatewaySpec) -> Iterator[str]:
    """Each field that lets a client outside the cluster reach the gateway."""
    if spec.service.type != "ClusterIP":
        yield "spec.service.type"
    if spec.parent_refs:
        yield "spec.parentRefs"
    if any(pod_shape.faults(spec.pod_template, "V1PodTemplateSpec", "")):
        return
    pod_spec = spec.pod_template.get("spec") or {}
    if pod_spec.get("hostNetwork"):
        yield "spec.podTemplate.spec.hostNetwork"
    for index, container in enumerate(pod_spec.get("containers") or ()):
        if any(port.get("hostPort") for port in container.get("ports") or ()):
            yield f"spec.podTemplate.spec.containers[{index}].ports"


def _exposure(spec: GatewaySpec) -> Findings:
    if spec.tenants and spec.allow_anonymous:
        message = "With tenants, every client needs a key."
        yield OPEN.at("spec.allowAnonymous", message, "Remove one of the two.")
    if spec.tenants or spec.allow_anonymous:
        return
    message = "It lets anyone outside the cluster use the gateway's models, with no key."
    fix = "Add spec.tenants, or set spec.allowAnonymous."
    yield from (OPEN.at(field, message, fix) for field in _ways_in(spec))


def _limits(spec: GatewaySpec) -> Findings:
    if spec.counters:
        address = _ADDRESS.fullmatch(spec.counters.address)
        if not address or not 0 < int(address["port"]) < 2**16:
            # It is not quoted, since a URL may hold a password.
            fix = "Write it like valkey.platform.svc:6379. A password goes in passwordSecret."
            yield COUNTERS.at("spec.counters.address", "It is not host:port.", fix)
    elif spec.replicas > 1 and any(tenant.limits.dump() for tenant in spec.tenants):
        yield UNSHARED.at(
            "spec.counters",
            f"Each replica admits 1/{spec.replicas} of a limit, so a client that keeps one "
            "connection is refused early.",
            "Give the address of a Valkey or Redis server.",
        )
    if (held := spec.limits.max_buffered_bytes) < (body := spec.limits.max_body_bytes):
        message = f"It is {held}, so a body of maxBodyBytes, {body}, could never be held."
        yield BUFFER.at("spec.limits.maxBufferedBytes", message, f"Set it to {body} or more.")


def check_gateway(spec: GatewaySpec) -> Findings:
    """Check what only a gateway has."""
    for check in (_models, _tenants, _secrets, _exposure, _limits):
        yield from check(spec)
