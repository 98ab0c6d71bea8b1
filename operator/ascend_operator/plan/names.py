"""Names of a service's objects. Each is a valid DNS label, however long the service's name."""

import hashlib
import json
from typing import Any

_LONGEST = 63
# A Deployment's pods take its name and two suffixes; all should stay within a host name.
_LONGEST_DEPLOYMENT = 47


def digest(value: Any, length: int = 10) -> str:
    """A hash of a JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def child(service: str, suffix: str, longest: int = _LONGEST) -> str:
    """The name of an object of the service. A long service name is cut, and gets a hash."""
    room = longest - len(suffix) - 1
    if len(service) > room:
        service = f"{service[: room - 7].rstrip('-')}-{digest(service, 6)}"
    return f"{service}-{suffix}"


def pod(service: str, role: str, index: int, epoch: int, member: int) -> str:
    """An engine pod. Each start of an instance has new names."""
    return child(service, f"{role}-{index}-e{epoch}-{member}")


def pod_group(service: str, role: str, index: int, epoch: int) -> str:
    """The Volcano PodGroup of one start of an instance."""
    return child(service, f"{role}-{index}-e{epoch}")


def peers(service: str) -> str:
    """The headless Service on which engine pods find each other."""
    return child(service, "pods")


def router(service: str) -> str:
    """The routers' Deployment, account and headless Service."""
    return child(service, "router", _LONGEST_DEPLOYMENT)


def engine_key(service: str) -> str:
    """The Secret with the key that the service's engines ask for."""
    return child(service, "engine-key")


def trusted_gateways(service: str) -> str:
    """The ConfigMap with the public keys of the gateways that may use the service."""
    return child(service, "gateways")


def gateway(name: str) -> str:
    """A gateway's Deployment, account and ConfigMap."""
    return child(name, "gateway", _LONGEST_DEPLOYMENT)


def gateway_key(name: str, public_key: str) -> str:
    """The Secret with the private half of one of a gateway's keys."""
    return child(name, f"gateway-key-{digest(public_key)}")


def kv_pool(service: str) -> str:
    """The Deployment and Service of the KV pool's master."""
    return child(service, "kv-pool", _LONGEST_DEPLOYMENT)


def download(service: str, key: str, node: str | None, attempt: int) -> str:
    """The pod of one attempt to fill a model cache."""
    return child(service, f"download-{digest([key, node], 6)}-{attempt}")


def scalable_role(service: str, role: str) -> str:
    """An AscendInferenceRole. It is no DNS label, so autoscalers can spell the whole name."""
    return f"{service}-{role}"
