"""What `aisctl status` and `aisctl wait` do with a gateway."""

import argparse
import asyncio
import re
import time

from ascend_operator.api.base import (
    API_VERSION,
    DNS_LABEL,
    GATEWAY_KIND,
    GATEWAY_LABEL,
    SERVICE_KIND,
    Object,
)
from ascend_operator.api.gateway import GatewayStatus, ModelStatus
from ascend_operator.cli import terminal
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.terminal import Node
from ascend_operator.lifecycle import observed
from ascend_runtime.kube import ApiError, Kube, path_of

_POLL_SECONDS = 1
_UNSEEN = "The operator has not seen the latest spec yet"


async def find(kube: Kube, namespace: str, name: str) -> Object | None:
    """The gateway that a command's NAME means: `gateway/NAME`, or a name that no service has."""
    own = name.removeprefix("gateway/")
    if not re.fullmatch(DNS_LABEL, own):
        return None
    if own == name and await kube.find(path_of(API_VERSION, SERVICE_KIND, namespace, name)):
        return None
    try:
        found = await kube.find(path_of(API_VERSION, GATEWAY_KIND, namespace, own))
    except ApiError as error:
        if own == name and error.status == 403:
            # Someone who may read only services has misspelt one.
            return None
        raise
    if found is None and own != name:
        raise CommandError(f"Namespace {namespace} has no gateway {own!r}.")
    return found


def selector(gateway: Object) -> str:
    return f"{GATEWAY_LABEL}={gateway['metadata']['name']}"


async def pods_of(kube: Kube, gateway: Object) -> list[observed.Pod]:
    path = path_of("v1", "Pod", gateway["metadata"]["namespace"])
    return list(map(observed.pod, await kube.items(path, labelSelector=selector(gateway))))


def _status_of(gateway: Object) -> GatewayStatus:
    return GatewayStatus.model_validate(gateway.get("status", {}))


def _model(model: ModelStatus) -> Node:
    total = sum(side.weight for side in model.services) or 1
    return model.name, [
        (f"{side.service}: {side.state}, {side.weight / total:.0%}", []) for side in model.services
    ]


def _tenant(tenant: Object) -> Node:
    limits = [f"{name} {limit}" for name, limit in tenant.get("limits", {}).items()]
    models = ", ".join(tenant.get("models", ["all models"])) or "no model"
    return f"{tenant['name']}: {'; '.join([models, *limits])}", []


def _pod(pod: observed.Pod) -> Node:
    state = "stopping" if pod.deadline else "ready" if pod.ready else pod.trouble or "starting"
    return f"{pod.name}{f' on {pod.node}' if pod.node else ''}: {state}", []


async def status(kube: Kube, gateway: Object, arguments: argparse.Namespace) -> int:
    """Print the gateway as a tree, or its status and pods as JSON."""
    metadata, pods = gateway["metadata"], await pods_of(kube, gateway)
    if arguments.output == "json":
        shown = ("name", "node", "ready", "trouble", "ending")
        terminal.print_json(
            {
                **{key: metadata[key] for key in ("name", "namespace", "generation")},
                **gateway.get("status", {}),
                "pods": [{key: getattr(pod, key) for key in shown} for pod in pods],
            }
        )
        return 0
    found = _status_of(gateway)
    nodes: list[Node] = [
        (f"{c.type}: {c.status} ({c.reason})", [(line, []) for line in c.message.splitlines()])
        for c in found.conditions
    ]
    if found.observed_generation != metadata["generation"]:
        nodes.insert(0, (_UNSEEN, []))
    parts = {
        "models": list(map(_model, found.models)),
        "tenants": list(map(_tenant, gateway["spec"].get("tenants", ()))),
        "pods": list(map(_pod, pods)),
    }
    nodes += [part for part in parts.items() if part[1]]
    heading = f"{metadata['namespace']}/{metadata['name']}  {found.url or ''}".rstrip()
    print(terminal.tree((heading, nodes)))
    return 0


def _pending(gateway: Object) -> str | None:
    """What is still awaited, or None once the spec serves. Raises if waiting cannot help."""
    found = _status_of(gateway)
    name, rolled_out = gateway["metadata"]["name"], found.condition("RolledOut")
    if rolled_out is None or found.observed_generation != gateway["metadata"]["generation"]:
        return _UNSEEN
    if rolled_out.reason not in ("Complete", "RollingOut"):
        raise CommandError(
            f"{name} does not serve its latest spec ({rolled_out.reason}): {rolled_out.message}\n"
            f"See: aisctl status gateway/{name}"
        )
    return None if rolled_out.reason == "Complete" else rolled_out.message


async def wait(kube: Kube, gateway: Object, arguments: argparse.Namespace) -> int:
    """Exits 0 once every pod has the latest spec. It waits for no service."""
    began, shown = time.monotonic(), None
    namespace, name = gateway["metadata"]["namespace"], gateway["metadata"]["name"]
    while awaited := _pending(gateway):
        waited = time.monotonic() - began
        if awaited != shown:
            shown = awaited
            terminal.remark(f"[{terminal.duration(waited):>6}] {terminal.one_line(awaited)}")
        if arguments.timeout and waited >= arguments.timeout:
            limit = terminal.duration(arguments.timeout)
            raise CommandError(f"{name} does not serve after {limit}: {awaited}")
        await asyncio.sleep(_POLL_SECONDS)
        gateway = await kube.call("GET", path_of(API_VERSION, GATEWAY_KIND, namespace, name))
    found = _status_of(gateway)
    for condition in found.conditions:
        if condition.status != "True":
            terminal.remark(f"{condition.type} is {condition.status}: {condition.message}")
    print(f"{name} serves at {found.url}")
    return 0
