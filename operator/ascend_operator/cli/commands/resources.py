"""Finds the service or the gateway that a command names, with its status and its pods."""

import re
from typing import Final

from ascend_operator.api import base
from ascend_operator.api.base import GATEWAY_KIND, SERVICE_KIND, Object
from ascend_operator.api.gateway import GatewayStatus
from ascend_operator.api.status import Status
from ascend_operator.cli.errors import CommandError
from ascend_operator.lifecycle import observed
from ascend_runtime.kube import ApiError, Kube, path_of

UNSEEN: Final = "The operator has not seen the latest spec yet"


async def _find(kube: Kube, kind: str, namespace: str, name: str) -> Object | None:
    path = path_of(base.API_VERSION, kind, namespace, name)
    return await kube.find(path) if re.fullmatch(base.DNS_LABEL, name) else None


async def service(kube: Kube, namespace: str, name: str) -> Object:
    """Get a service, or say which services the namespace has."""
    if found := await _find(kube, SERVICE_KIND, namespace, name):
        return found
    others = await kube.items(path_of(base.API_VERSION, SERVICE_KIND, namespace))
    names = ", ".join(other["metadata"]["name"] for other in others)
    known = f"It has: {names}." if names else "Choose another with -n."
    raise CommandError(f"Namespace {namespace} has no service {name!r}. {known}")


async def service_or_gateway(kube: Kube, namespace: str, name: str) -> Object:
    """A gateway is meant by `gateway/NAME`, or by a name that no service has."""
    if (own := name.removeprefix("gateway/")) != name:
        if found := await _find(kube, GATEWAY_KIND, namespace, own):
            return found
        raise CommandError(f"Namespace {namespace} has no gateway {own!r}.")
    found = await _find(kube, SERVICE_KIND, namespace, name)
    try:
        found = found or await _find(kube, GATEWAY_KIND, namespace, name)
    except ApiError as error:
        # Someone who may read only services has misspelt one.
        if error.status != 403:
            raise
    return found or await service(kube, namespace, name)


def selector(owner: Object) -> str:
    return f"{base.OWNER_LABELS[owner['kind']]}={owner['metadata']['name']}"


async def pods_of(kube: Kube, owner: Object) -> list[observed.Pod]:
    path = path_of("v1", "Pod", owner["metadata"]["namespace"])
    return list(map(observed.pod, await kube.items(path, labelSelector=selector(owner))))


def status_of(service: Object) -> Status:
    """A status is empty until the operator has seen the resource."""
    return Status.model_validate(service.get("status", {}))


def gateway_status(gateway: Object) -> GatewayStatus:
    return GatewayStatus.model_validate(gateway.get("status", {}))


def is_accepted(service: Object) -> bool:
    """Whether the operator has seen and accepted the latest spec."""
    accepted = status_of(service).condition("Accepted")
    latest = service["metadata"]["generation"]
    return bool(accepted and (accepted.status, accepted.observed_generation) == ("True", latest))
