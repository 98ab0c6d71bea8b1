"""Runs the benchmark's pod, and reports what it measured."""

import argparse
import asyncio
import json
import os
import secrets
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from pydantic.alias_generators import to_camel

from ascend_operator.api.base import Object
from ascend_operator.api.spec import Parallelism
from ascend_operator.api.status import Status
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import history, status
from ascend_operator.cli.commands.bench import pod, replay, results, trace
from ascend_operator.cli.errors import CommandError
from ascend_operator.lifecycle import observed
from ascend_operator.plan import layout
from ascend_operator.render.revision import Revision
from ascend_runtime.kube import Kube, path_of

_REQUESTS_PER_STREAM = 4
_FEWEST_REQUESTS = 8
_RANDOM_DEFAULTS = {"concurrency": [1, 4, 16], "input_tokens": 1024, "output_tokens": 128}
_REPORT_FLAGS = ("--percentile-metrics=ttft,tpot", "--metric-percentiles=99", "--disable-tqdm")
_POLL_SECONDS = 2
# How long the pod may lack a node or its image.
_TROUBLE_SECONDS = 60


def complete(arguments: argparse.Namespace) -> None:
    """Refuse the options that would have no effect, and give the others their defaults."""
    if arguments.speed and not arguments.trace:
        raise CommandError("--speed needs --trace.")
    if arguments.trace and arguments.load:
        raise CommandError("--trace needs a service's name in place of --load.")
    for name, default in _RANDOM_DEFAULTS.items():
        if getattr(arguments, name) is None:
            setattr(arguments, name, default)
        elif arguments.trace:
            flag = "--" + name.replace("_", "-")
            raise CommandError(f"A trace has its own times and lengths. Remove {flag}.")


def _devices(now: Status, revisions: dict[str, Revision]) -> int:
    """The NPUs of the ready instances."""
    return sum(
        Parallelism.model_validate(asked[part].get("parallelism", {})).devices
        for record in now.instances
        if record.phase == "Ready" and record.revision in revisions
        for asked in [revisions[record.revision].identity().roles[record.role]]
        for part in layout.INSTANCE_ROLES[record.role]
        if part in asked
    )


def _flags(arguments: argparse.Namespace, seed: int) -> list[list[str]]:
    def requests(concurrency: int) -> int:
        return int(arguments.requests or max(_FEWEST_REQUESTS, _REQUESTS_PER_STREAM * concurrency))

    return [
        [
            "--dataset-name=random",
            f"--random-input-len={arguments.input_tokens}",
            f"--random-output-len={arguments.output_tokens}",
            f"--max-concurrency={concurrency}",
            f"--num-prompts={requests(concurrency)}",
            # Prompts that were seen before would come from the prefix cache.
            f"--seed={seed + index}",
            *_REPORT_FLAGS,
        ]
        for index, concurrency in enumerate(arguments.concurrency)
    ]


def _max_length(revision: Revision) -> int | None:
    decode = revision.identity().roles["decode"]
    limit: int | None = decode["decode"].get("maxLength") or decode["model"].get("maxLength")
    return limit


def _check_length(arguments: argparse.Namespace, revision: Revision) -> None:
    limit, asked = _max_length(revision), arguments.input_tokens + arguments.output_tokens
    if limit and asked > limit:
        raise CommandError(
            f"A request would have {asked} tokens, and {arguments.name} takes {limit}. "
            "Lower --input-tokens or --output-tokens."
        )


def _replaying_pod(
    service: Object, revision: Revision, run: results.Run, arguments: argparse.Namespace
) -> tuple[Object, results.Run]:
    """The pod that replays the trace, and the run with the trace's name and mean lengths."""
    given = trace.load(arguments.trace)[: arguments.requests]
    requests, speed = replay.fitting(given, _max_length(revision)), arguments.speed or 1
    if (seconds := requests[-1].timestamp / 1000 / speed) >= arguments.timeout:
        raise CommandError(
            f"The trace lasts {terminal.duration(seconds)}. Raise --timeout or --speed, "
            "or add --requests."
        )
    described = {
        "trace": f"{Path(arguments.trace).name} at {speed:g}x",
        "input_tokens": round(fmean(request.input_length for request in requests)),
        "output_tokens": round(fmean(request.output_length for request in requests)),
    }
    flags = [*replay.flags(requests, speed), *_REPORT_FLAGS]
    manifest = pod.render(service, revision, [flags], arguments.timeout)
    replay.attach(manifest["spec"]["containers"][0], requests, run.seed)
    return manifest, run.model_copy(update=described)


async def _measurements(kube: Kube, path: str, expected: int) -> AsyncIterator[Object]:
    """Each result as it appears in the pod's log."""
    seen, untroubled_at = 0, time.monotonic()
    while seen < expected:
        await asyncio.sleep(_POLL_SECONDS)
        raw = await kube.call("GET", path)
        state, log = observed.pod(raw), ""
        if not state.trouble:
            untroubled_at = time.monotonic()
        elif time.monotonic() - untroubled_at > _TROUBLE_SECONDS:
            raise CommandError(f"The benchmark's pod cannot start: {state.trouble}")
        states = [c.get("state", {}) for c in raw["status"].get("containerStatuses", ())]
        if any("running" in each or "terminated" in each for each in states):
            log = await kube.text(f"{path}/log", None, 60, container=pod.CONTAINER)
        whole_lines = log.split("\n")[:-1]
        for line in [line for line in whole_lines if line.startswith(pod.RESULT_PREFIX)][seen:]:
            seen += 1
            yield json.loads(line.removeprefix(pod.RESULT_PREFIX))
        if state.ending and seen < expected:
            # Triton's bindings list their leaks at exit, which would push the cause out of view.
            told = log.partition("\nnanobind: leaked")[0].splitlines()
            end = "".join(f"\n  {line}" for line in told[-15:])
            raise CommandError(f"The benchmark's pod ended: {state.ending}{end}")


async def _measure(
    kube: Kube, namespace: str, arguments: argparse.Namespace
) -> tuple[results.Run, CommandError | None]:
    """The points that were measured, and the failure that prevented the others."""
    name = arguments.name
    service, _ = await status.fetch(kube, namespace, name)
    now = status.of(service)
    if not ((ready := now.condition("Ready")) and ready.status == "True"):
        raise CommandError(f"{name} does not serve. Wait for it with: aisctl wait {name}")
    revisions = {e.revision.name: e.revision for e in await history.entries(kube, service)}
    revision = revisions[now.revision or ""]
    run = results.Run(
        service=name,
        revision=revision.name,
        started=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        accelerator=revision.identity().roles["decode"]["accelerator"],
        devices=_devices(now, revisions),
        input_tokens=arguments.input_tokens,
        output_tokens=arguments.output_tokens,
        seed=arguments.seed or secrets.randbelow(10**9 - 1) + 1,
    )
    if arguments.trace:
        (manifest, run), points = _replaying_pod(service, revision, run, arguments), 1
    else:
        _check_length(arguments, revision)
        flags = _flags(arguments, run.seed)
        manifest, points = pod.render(service, revision, flags, arguments.timeout or 1), len(flags)
    made = (await kube.call("POST", path_of("v1", "Pod", namespace), manifest))["metadata"]
    path, failure = path_of("v1", "Pod", namespace, made["name"]), None
    terminal.remark(f"Pod {made['name']} runs vLLM's benchmark.")
    try:
        async for measured in _measurements(kube, path, points):
            run.points.append(point := results.point(measured, run.devices))
            took = terminal.duration(point.seconds)
            terminal.remark(f"{point.name.capitalize()} took {took}.")
    except CommandError as error:
        if not run.points:
            raise
        failure = error
    finally:
        await kube.delete(path, made["uid"])
    after = status.of((await status.fetch(kube, namespace, name))[0])
    if after.last_epoch != now.last_epoch or _devices(after, revisions) != run.devices:
        terminal.remark("Instances changed during the run, so its figures are not reliable.")
    return run, failure


def _write(path: str, content: bytes) -> None:
    try:
        Path(path).write_bytes(content)
    except OSError as error:
        raise CommandError(f"Cannot write {path}: {error.strerror}.") from None


def _baseline(arguments: argparse.Namespace) -> results.Run | None:
    """Check every file before the run, which can take an hour."""
    for path in map(Path, filter(None, (arguments.save, arguments.plot))):
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise CommandError(f"Cannot write {path}. Name a file in a folder that exists.")
    return results.load(arguments.compare) if arguments.compare else None


def _report(run: results.Run, baseline: results.Run | None, arguments: argparse.Namespace) -> int:
    if arguments.output == "text":
        print(results.text(run, baseline))
    elif baseline is None:
        terminal.print_json(run.dump())
    else:
        changes = [
            {"concurrency": at} | {to_camel(name): share for name, share in shares.items()}
            for at, shares in results.changes(run, baseline).items()
        ]
        terminal.print_json(run.dump() | {"baseline": baseline.dump(), "changes": changes})
    if arguments.save:
        _write(arguments.save, f"{json.dumps(run.dump(), indent=2)}\n".encode())
    if arguments.plot:
        _write(arguments.plot, results.plot([run, *filter(None, [baseline])]))
    lengths = {(each.input_tokens, each.output_tokens) for each in (run, baseline or run)}
    if len(lengths) > 1:
        terminal.remark("The two runs have other request lengths, so they do not compare well.")
    for point in (point for point in run.points if point.failed):
        cause = terminal.one_line(point.error)
        terminal.remark(f"{point.failed} requests failed at {point.name}: {cause}")
    return int(any(point.failed for point in run.points))


def show_saved(arguments: argparse.Namespace) -> int:
    """Report a saved run. This needs no cluster."""
    return _report(results.load(arguments.load), _baseline(arguments), arguments)


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Measure and report. Exits 1 if a request failed."""
    baseline = _baseline(arguments)
    measured, failure = await _measure(kube, namespace, arguments)
    code = _report(measured, baseline, arguments)
    if failure:
        raise failure
    return code
