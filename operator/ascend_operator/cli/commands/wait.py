"""`aisctl wait`: follows a service or a gateway until its latest spec serves, or cannot."""

import argparse
import asyncio
import time

from ascend_operator.api.base import API_VERSION, GATEWAY_KIND, Object
from ascend_operator.api.status import Condition, Status
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import activity, resources, status
from ascend_operator.cli.errors import CommandError
from ascend_operator.lifecycle import observed
from ascend_runtime.kube import Kube, key_of, path_of

_POLL_SECONDS = 1
_LOG_SECONDS = 10
# How often an instance that has not changed is shown again.
_REMINDER_SECONDS = 60
_ACCEPTING = ("Inspecting", "InspectionFailed")
# A claim or a Secret that was applied with the service has come after a few more inspections.
_INSPECTION_SECONDS = 60


class _Progress:
    """Tells on standard error what changes, until the time is up."""

    def __init__(self, timeout: int | None) -> None:
        self._timeout, self._began = timeout, time.monotonic()
        self._shown: dict[str, tuple[str, float]] = {}

    def show(self, subject: str, state: str, line: str, *, remind: bool) -> None:
        now = time.monotonic()
        last, at = self._shown.get(subject, (None, now))
        if state != last or (remind and now - at >= _REMINDER_SECONDS):
            self._shown[subject] = state, now
            terminal.remark(
                f"[{terminal.duration(now - self._began):>6}] {terminal.one_line(line)}"
            )

    async def pause(self, name: str, awaited: str, *, remind: bool) -> None:
        self.show("", awaited, awaited, remind=remind)
        if self._timeout and time.monotonic() - self._began >= self._timeout:
            limit = terminal.duration(self._timeout)
            raise CommandError(f"{name} does not serve after {limit}: {awaited}")
        await asyncio.sleep(_POLL_SECONDS)


def _stuck(name: str, why: Condition, prefix: str = "") -> CommandError:
    cause = f"{name} does not serve its latest spec ({why.reason}): {why.message}"
    return CommandError(f"{cause}\nSee: aisctl status {prefix}{name}")


def _failed_inspection(service: Object, found: Status) -> str | None:
    accepted = found.condition("Accepted")
    is_latest = found.observed_generation == service["metadata"]["generation"]
    has_failed = accepted and is_latest and accepted.reason == "InspectionFailed"
    return accepted.message if accepted and has_failed else None


def _pending(service: Object, found: Status, pods: list[observed.Pod]) -> str | None:
    """What is still awaited, or None once the spec serves. Raises if waiting cannot help."""
    name, accepted = service["metadata"]["name"], found.condition("Accepted")
    if accepted is None or found.observed_generation != service["metadata"]["generation"]:
        return resources.UNSEEN
    if accepted.reason in _ACCEPTING:
        return accepted.message
    if accepted.status != "True":
        raise CommandError(f"{name} is not accepted ({accepted.reason}): {accepted.message}")
    ready, progressing = found.condition("Ready"), found.condition("Progressing")
    if ready is None or progressing is None or progressing.status != "False":
        return progressing.message if progressing else "No instance has started"
    # An earlier operator has no RolledOut, which also covers the routers.
    rolled_out = found.condition("RolledOut")
    for condition in filter(None, (progressing, ready, rolled_out)):
        if condition.reason in ("Starting", "RollingOut"):
            return condition.message
        if condition.reason not in ("Complete", "Canary", "Serving", "Asleep"):
            raise _stuck(name, condition)
    # Status lags a pod that was deleted a moment ago.
    serving = {(pod.instance, pod.epoch) for pod in pods if pod.ready and pod.deadline is None}
    lapsed = [r.name for r in found.instances if (r.name, r.epoch) not in serving]
    return f"{lapsed[0]} is not ready" if lapsed else None


async def _for_service(kube: Kube, service: Object, progress: _Progress) -> int:
    """Exits 0 only when the latest spec, or its canary, serves."""
    namespace, name = key_of(service)
    logs_read = last_readable = time.monotonic()
    doing: dict[tuple[str, int], str] = {}
    while True:
        found, pods = resources.status_of(service), await resources.pods_of(kube, service)
        if time.monotonic() - logs_read >= _LOG_SECONDS:
            doing, logs_read = await activity.of(kube, namespace, found, pods), time.monotonic()
        for record in found.instances:
            step = doing.get((record.name, record.epoch)) if record.phase == "Starting" else None
            detail = "".join(f", {text}" for text in (step, record.message) if text)
            state, line = f"{record.phase}{record.epoch}", status.phase_line(record)
            progress.show(
                record.name, state + detail, line + detail, remind=record.phase != "Ready"
            )
        if (unreadable := _failed_inspection(service, found)) is None:
            last_readable = time.monotonic()
        elif time.monotonic() - last_readable >= _INSPECTION_SECONDS:
            raise CommandError(f"{name} is not accepted (InspectionFailed): {unreadable}")
        if (awaited := _pending(service, found, pods)) is None:
            print(f"{name} serves at {found.url}")
            if (rollout := found.condition("Progressing")) and rollout.reason == "Canary":
                terminal.remark(f"Its canary is ready. {rollout.message}.")
            return 0
        await progress.pause(name, awaited, remind=not found.instances)
        service = await resources.service(kube, namespace, name)


async def _for_gateway(kube: Kube, gateway: Object, progress: _Progress) -> int:
    """Exits 0 once every pod has the latest spec. It waits for no service."""
    namespace, name = key_of(gateway)
    while True:
        found, awaited = resources.gateway_status(gateway), resources.UNSEEN
        rolled_out = found.condition("RolledOut")
        if rolled_out and found.observed_generation == gateway["metadata"]["generation"]:
            if rolled_out.reason == "Complete":
                break
            if rolled_out.reason != "RollingOut":
                raise _stuck(name, rolled_out, "gateway/")
            awaited = rolled_out.message
        await progress.pause(name, awaited, remind=False)
        gateway = await kube.call("GET", path_of(API_VERSION, GATEWAY_KIND, namespace, name))
    for condition in found.conditions:
        if condition.status != "True":
            terminal.remark(f"{condition.type} is {condition.status}: {condition.message}")
    print(f"{name} serves at {found.url}")
    return 0


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    owner = await resources.service_or_gateway(kube, namespace, arguments.name)
    follow = _for_gateway if owner["kind"] == GATEWAY_KIND else _for_service
    return await follow(kube, owner, _Progress(arguments.timeout))
