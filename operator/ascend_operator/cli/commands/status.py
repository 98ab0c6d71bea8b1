"""`aisctl status`: a service's or a gateway's parts and the cause of any failure, as a tree."""

import argparse
import time

from ascend_operator.api.base import GATEWAY_KIND, Object
from ascend_operator.api.gateway import GatewayStatus, ModelStatus
from ascend_operator.api.status import Instance, Status
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import activity, resources
from ascend_operator.cli.terminal import Node
from ascend_operator.lifecycle import observed
from ascend_operator.render import kv_pool
from ascend_runtime.kube import Kube

_GATEWAY_POD_FIELDS = ("name", "node", "ready", "trouble", "ending")
_POD_FIELDS = ("name", "role", "instance", "node", "devices", "ready", "trouble", "ending")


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


def _model(model: ModelStatus) -> Node:
    total = sum(side.weight for side in model.services) or 1
    shares = (f"{s.service}: {s.state}, {s.weight / total:.0%}" for s in model.services)
    return model.name, [(share, []) for share in shares]


def _tenant(tenant: Object) -> Node:
    limits = [f"{name} {limit}" for name, limit in tenant.get("limits", {}).items()]
    models = ", ".join(tenant.get("models", ["all models"])) or "no model"
    return f"{tenant['name']}: {'; '.join([models, *limits])}", []


def _tree(owner: Object, status: Status | GatewayStatus, parts: list[Node]) -> str:
    """Draw the conditions, and then the parts."""
    metadata = owner["metadata"]
    nodes: list[Node] = [
        (f"{c.type}: {c.status} ({c.reason})", [(line, []) for line in c.message.splitlines()])
        for c in status.conditions
    ]
    if status.observed_generation != metadata["generation"]:
        nodes.insert(0, (resources.UNSEEN, []))
    heading = f"{metadata['namespace']}/{metadata['name']}  {status.url or ''}".rstrip()
    return terminal.tree((heading, nodes + parts))


def _gateway_tree(gateway: Object, pods: list[observed.Pod]) -> str:
    status = resources.gateway_status(gateway)
    parts = {
        "models": list(map(_model, status.models)),
        "tenants": list(map(_tenant, gateway["spec"].get("tenants", ()))),
        "pods": list(map(_pod, pods)),
    }
    return _tree(gateway, status, [part for part in parts.items() if part[1]])


async def _service_tree(kube: Kube, service: Object, pods: list[observed.Pod]) -> str:
    status, parts = resources.status_of(service), list[Node]()
    if scaler := status.autoscaling:
        starts = (scaler.start_seconds or {}).items()
        figures = {
            "load": scaler.load,
            "capacity": scaler.capacity,
            "last start": ", ".join(f"{role} {terminal.duration(s)}" for role, s in starts),
            "next": scaler.next_step,
        }
        lines = (f"{name}: {text}" for name, text in figures.items() if text)
        parts.append(("autoscale", [(line, []) for line in lines]))
    steps = await activity.of(kube, service["metadata"]["namespace"], status, pods)
    parts += [_instance(r, pods, status, steps.get((r.name, r.epoch))) for r in status.instances]
    others = {"router": "router", "KV pool": kv_pool.ROLE, "model inspection and download": ""}
    for title, role in others.items():
        if found := [_pod(pod) for pod in pods if pod.role == role]:
            parts.append((title, found))
    return _tree(service, status, parts)


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Print the tree, or the status and the pods as JSON."""
    owner = await resources.service_or_gateway(kube, namespace, arguments.name)
    pods, is_gateway = await resources.pods_of(kube, owner), owner["kind"] == GATEWAY_KIND
    if arguments.output == "text":
        print(_gateway_tree(owner, pods) if is_gateway else await _service_tree(kube, owner, pods))
        return 0
    named = {key: owner["metadata"][key] for key in ("name", "namespace", "generation")}
    shown = _GATEWAY_POD_FIELDS if is_gateway else _POD_FIELDS
    listed = [{key: getattr(pod, key) for key in shown} for pod in pods]
    terminal.print_json(named | owner.get("status", {}) | {"pods": listed})
    return 0
