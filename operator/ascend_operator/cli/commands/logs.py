"""`aisctl logs`: the logs of a service, a role or an instance, also after its pods are gone."""

import argparse
import asyncio
import codecs
import re

from ascend_operator.api.base import GATEWAY_KIND, Object
from ascend_operator.api.roles import ROLES
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import resources
from ascend_operator.cli.errors import CommandError
from ascend_operator.lifecycle import observed
from ascend_operator.render import engine_pod, gateway, router
from ascend_runtime import contract
from ascend_runtime.kube import ApiError, Kube, path_of

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mKA]")


def _container(pod: observed.Pod) -> str:
    """Empty for a pod that no template can give a sidecar, such as the KV pool's master."""
    if pod.instance:
        return engine_pod.CONTAINER
    return pod.role if pod.role in (router.CONTAINER, gateway.CONTAINER) else ""


def _lines(text: str) -> list[str]:
    """A progress bar redraws itself after a carriage return; each state becomes a line."""
    return re.sub(r"\r\n?", "\n", _COLOUR.sub("", text)).split("\n")


def _print(pod_name: str, lines: list[str]) -> None:
    print("".join(f"[{pod_name}] {line}\n" for line in lines), end="", flush=True)


async def _show(kube: Kube, namespace: str, pod: observed.Pod, query: dict[str, str]) -> bool:
    """Print one pod's log as it arrives. False if it cannot be read."""
    path = f"{path_of('v1', 'Pod', namespace, pod.name)}/log"
    decoder, partial = codecs.getincrementaldecoder("utf-8")("replace"), ""
    try:
        async for piece in kube.stream(path, container=_container(pod), **query):
            *whole, partial = _lines(partial + decoder.decode(piece))
            _print(pod.name, whole)
    except ApiError as error:
        terminal.remark(f"aisctl: {pod.name}: {pod.trouble or error}")
        return False
    _print(pod.name, [partial] if partial else [])
    return True


def _is_meant(pod: observed.Pod, target: str | None) -> bool:
    return target in (pod.role, pod.instance, pod.name) if target else bool(pod.role)


def _has_started(raw: Object) -> bool:
    own = _container(observed.pod(raw))
    states = (
        c.get("state", {})
        for c in raw.get("status", {}).get("containerStatuses", ())
        if own in ("", c["name"])
    )
    return any("running" in state or "terminated" in state for state in states)


async def _follow(
    kube: Kube, namespace: str, selector: str, target: str | None, query: dict[str, str]
) -> None:
    """Pods that start later are followed too, so a restart does not end the command."""
    started: asyncio.Queue[observed.Pod] = asyncio.Queue()
    seen: set[str] = set()

    def on_change(pods: dict[str, Object]) -> None:
        for uid, raw in pods.items():
            pod = observed.pod(raw)
            if uid not in seen and _is_meant(pod, target) and _has_started(raw):
                seen.add(uid)
                started.put_nowait(pod)

    try:
        async with asyncio.TaskGroup() as tasks:
            pods = path_of("v1", "Pod", namespace)
            tasks.create_task(kube.follow(pods, on_change, labelSelector=selector))
            while pod := await started.get():
                tasks.create_task(_show(kube, namespace, pod, query | {"follow": "true"}))
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def _previous(kube: Kube, namespace: str, arguments: argparse.Namespace) -> None:
    """Print the tails that the operator kept when instances last failed."""
    selector = f"{contract.SERVICE_LABEL}={arguments.name},{contract.INSTANCE_LABEL}"
    target, found = arguments.target, False
    for kept in await kube.items(path_of("v1", "ConfigMap", namespace), labelSelector=selector):
        instance = kept["metadata"]["labels"][contract.INSTANCE_LABEL]
        for pod_name, text in kept.get("data", {}).items():
            role = re.search(r"(\w+)-\d+-e\d+-\d+$", pod_name)
            if target in (None, instance, pod_name, role and role[1]):
                lines, found = _lines(text.removesuffix("\n")), True
                _print(pod_name, lines[-(arguments.tail or len(lines)) :])
    if not found:
        raise CommandError(
            f"No log is kept for {target or arguments.name}. The operator keeps one when an "
            "instance fails. For a router, use kubectl logs --previous."
        )


def _check_target(service: Object, target: str) -> None:
    instances = [record.name for record in resources.status_of(service).instances]
    roles = [role for role in ROLES if role in service["spec"]]
    if target not in (known := [*roles, "router", *instances]):
        name = service["metadata"]["name"]
        raise CommandError(f"{name} has no {target!r}. It has: {', '.join(known)}.")


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Print each line after its pod's name."""
    target, query = arguments.target, {"tailLines": str(arguments.tail)} if arguments.tail else {}
    owner = await resources.service_or_gateway(kube, namespace, arguments.name)
    is_gateway = owner["kind"] == GATEWAY_KIND
    if arguments.previous and is_gateway:
        raise CommandError("The operator keeps no log of a gateway. Use kubectl logs --previous.")
    if arguments.previous:
        await _previous(kube, namespace, arguments)
        return 0
    meant = [pod for pod in await resources.pods_of(kube, owner) if _is_meant(pod, target)]
    if target and not (meant or is_gateway):
        _check_target(owner, target)
    if arguments.follow:
        await _follow(kube, namespace, resources.selector(owner), target, query)
    if not meant and is_gateway:
        raise CommandError(f"{arguments.name} has no pod {f'{target!r}' if target else 'now'}.")
    if not meant:
        raise CommandError(f"{target or arguments.name} has no pods now. Try --previous.")
    return 0 if all([await _show(kube, namespace, pod, query) for pod in meant]) else 1
