"""`aisctl wait`: follows a service until its latest spec serves, or cannot."""

import argparse
import asyncio
import time

from ascend_operator.api.base import Object
from ascend_operator.api.status import Status
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import activity, gateways, status
from ascend_operator.cli.errors import CommandError
from ascend_operator.lifecycle import observed
from ascend_runtime.kube import Kube

_POLL_SECONDS = 1
_LOG_SECONDS = 10
# How often an instance that has not changed is shown again.
_REMINDER_SECONDS = 60
_ACCEPTING = ("Inspecting", "InspectionFailed", "Storing")
# A claim or a Secret that was applied with the service has come after a few more inspections.
_INSPECTION_SECONDS = 60


def _failed_inspection(service: Object, found: Status) -> str | None:
    accepted = found.condition("Accepted")
    is_latest = found.observed_generation == service["metadata"]["generation"]
    has_failed = accepted and is_latest and accepted.reason == "InspectionFailed"
    return accepted.message if accepted and has_failed else None


def _pending(service: Object, found: Status, pods: list[observed.Pod]) -> str | None:
    """What is still awaited, or None once the spec serves. Raises if waiting cannot help."""
    name, accepted = service["metadata"]["name"], found.condition("Accepted")
    if accepted is None or found.observed_generation != service["metadata"]["generation"]:
        return "The operator has not seen the latest spec yet"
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
            raise CommandError(
                f"{name} does not serve its latest spec ({condition.reason}): {condition.message}\n"
                f"See: aisctl status {name}"
            )
    # Status lags a pod that was deleted a moment ago.
    serving = {(pod.instance, pod.epoch) for pod in pods if pod.ready and pod.deadline is None}
    lapsed = [
        record.name for record in found.instances if (record.name, record.epoch) not in serving
    ]
    return f"{lapsed[0]} is not ready" if lapsed else None


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Show progress on standard error. Exits 0 only when the latest spec, or its canary, serves."""
    if gateway := await gateways.find(kube, namespace, arguments.name):
        return await gateways.wait(kube, gateway, arguments)
    began = logs_read = last_readable = time.monotonic()
    doing: dict[tuple[str, int], str] = {}
    shown: dict[str, tuple[str, float]] = {}

    def show(subject: str, state: str, line: str, *, remind: bool) -> None:
        now = time.monotonic()
        last, at = shown.get(subject, (None, now))
        if state != last or (remind and now - at >= _REMINDER_SECONDS):
            shown[subject] = state, now
            terminal.remark(f"[{terminal.duration(now - began):>6}] {terminal.one_line(line)}")

    while True:
        service, pods = await status.fetch(kube, namespace, arguments.name)
        found = status.of(service)
        if time.monotonic() - logs_read >= _LOG_SECONDS:
            doing, logs_read = await activity.of(kube, namespace, found, pods), time.monotonic()
        for record in found.instances:
            step = doing.get((record.name, record.epoch)) if record.phase == "Starting" else None
            detail = "".join(f", {text}" for text in (step, record.message) if text)
            state, line = (
                f"{record.phase}{record.epoch}{detail}",
                status.phase_line(record) + detail,
            )
            show(record.name, state, line, remind=record.phase != "Ready")
        if (unreadable := _failed_inspection(service, found)) is None:
            last_readable = time.monotonic()
        elif time.monotonic() - last_readable >= _INSPECTION_SECONDS:
            raise CommandError(f"{arguments.name} is not accepted (InspectionFailed): {unreadable}")
        if (awaited := _pending(service, found, pods)) is None:
            print(f"{arguments.name} serves at {found.url}")
            if (progress := found.condition("Progressing")) and progress.reason == "Canary":
                terminal.remark(f"Its canary is ready. {progress.message}.")
            return 0
        show("", awaited, awaited, remind=not found.instances)
        if arguments.timeout and time.monotonic() - began >= arguments.timeout:
            limit = terminal.duration(arguments.timeout)
            raise CommandError(f"{arguments.name} does not serve after {limit}: {awaited}")
        await asyncio.sleep(_POLL_SECONDS)
