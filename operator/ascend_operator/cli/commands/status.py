"""`aisctl status`: a service's instances, pods and the cause of any failure, as a tree."""

import argparse
import re
import time

from ascend_operator.api.base import API_VERSION, DNS_LABEL, SERVICE_KIND, Object
from ascend_operator.api.status import Instance, Status
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import activity, gateways
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.terminal import Node
from ascend_operator.lifecycle import observed
from ascend_operator.render import kv_pool
from ascend_runtime import contract
from ascend_runtime.kube import Kube, path_of


async def fetch(kube: Kube, namespace: str, name: str) -> tuple[Object, list[observed.Pod]]:
    """Get a service and its pods, or say which services the namespace has."""
    services = path_of(API_VERSION, SERVICE_KIND, namespace)
    service = await kube.find(f"{services}/{name}") if re.fullmatch(DNS_LABEL, name) else None
    if service is None:
        names = [service["metadata"]["name"] for service in await kube.items(services)]
        known = f"It has: {', '.join(names)}." if names else "Choose another with -n."
        raise CommandError(f"Namespace {namespace} has no service {name!r}. {known}")
    pods = await kube.items(
        path_of("v1", "Pod", namespace), labelSelector=f"{contract.SERVICE_LABEL}={name}"
    )
    return service, [observed.pod(pod) for pod in pods]


def of(service: Object) -> Status:
    """Read a service's status, which is empty until the operator has seen it."""
    return Status.model_validate(service.get("status", {}))


def is_accepted(service: Object) -> bool:
    """Whether the operator has seen and accepted the latest spec."""
    accepted = of(service).condition("Accepted")
    latest = service["metadata"]["generation"]
    return bool(accepted and (accepted.status, accepted.observed_generation) == ("True", latest))


def phase_line(record: Instance) -> str:
    """Say an instance's phase, and how long it has lasted."""
    return f"{record.name}: {record.phase} for {terminal.duration(time.time() - record.since)}"


def _pod(pod: observed.Pod) -> Node:
    state = "ready" if pod.ready else pod.trouble or "starting"
    if pod.ending:
        state = "finished" if pod.succeeded and not pod.instance else f"ended: {pod.ending}"
    elif pod.deadline is not None:
        state = "stopping"
    devices = f" ({', '.join(pod.devices)})" if pod.devices else ""
    return f"{pod.name}{f' on {pod.node}' if pod.node else ''}{devices}: {state}", []


def _instance(record: Instance, pods: list[observed.Pod], status: Status, step: str | None) -> Node:
    title = phase_line(record) + (f", {step}" if step else "")
    if record.restarts:
        title += f", restarts: {record.restarts}"
    if record.revision != status.revision:
        title += f", from revision {record.revision}"
    last_failure = record.last_failure and f"last restart: {record.last_failure}"
    notes = [record.message, record.warning, last_failure]
    own = [_pod(pod) for pod in pods if pod.instance == record.name]
    return title, [*((note, []) for note in notes if note), *own]


def tree(service: Object, pods: list[observed.Pod], steps: dict[tuple[str, int], str]) -> str:
    """Draw the conditions, then each instance with its pods."""
    status, metadata = of(service), service["metadata"]
    nodes: list[Node] = [
        (f"{c.type}: {c.status} ({c.reason})", [(line, []) for line in c.message.splitlines()])
        for c in status.conditions
    ]
    if status.observed_generation != metadata["generation"]:
        nodes.insert(0, ("The operator has not seen the latest spec yet", []))
    if scaler := status.autoscaling:
        starts = (
            f"{role} {terminal.duration(s)}" for role, s in (scaler.start_seconds or {}).items()
        )
        figures = {
            "load": scaler.load,
            "capacity": scaler.capacity,
            "last start": ", ".join(starts),
            "next": scaler.next_step,
        }
        nodes.append(
            ("autoscale", [(f"{name}: {text}", []) for name, text in figures.items() if text])
        )
    nodes += [_instance(r, pods, status, steps.get((r.name, r.epoch))) for r in status.instances]
    others = {"router": "router", "KV pool": kv_pool.ROLE, "model inspection and download": ""}
    for title, role in others.items():
        if found := [_pod(pod) for pod in pods if pod.role == role]:
            nodes.append((title, found))
    heading = f"{metadata['namespace']}/{metadata['name']}  {status.url or ''}".rstrip()
    return terminal.tree((heading, nodes))


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Print the service as a tree, or its status and pods as JSON."""
    if gateway := await gateways.find(kube, namespace, arguments.name):
        return await gateways.status(kube, gateway, arguments)
    service, pods = await fetch(kube, namespace, arguments.name)
    if arguments.output == "text":
        print(tree(service, pods, await activity.of(kube, namespace, of(service), pods)))
        return 0
    shown = ("name", "role", "instance", "node", "devices", "ready", "trouble", "ending")
    terminal.print_json(
        {
            **{key: service["metadata"][key] for key in ("name", "namespace", "generation")},
            **service.get("status", {}),
            "pods": [{key: getattr(pod, key) for key in shown} for pod in pods],
        }
    )
    return 0
