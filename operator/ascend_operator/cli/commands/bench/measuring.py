"""Runs the benchmark's pods against a service, and gathers their results."""

import argparse
import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path
from statistics import fmean

from ascend_operator.admission.rules import pooling
from ascend_operator.api.base import Object
from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.spec import Parallelism
from ascend_operator.api.status import Status
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import history, resources
from ascend_operator.cli.commands.bench import pod, replay, results, trace
from ascend_operator.cli.commands.bench.targets import DOUBLINGS, Targets
from ascend_operator.cli.errors import CommandError
from ascend_operator.facts.model import ModelFacts
from ascend_operator.lifecycle import observed
from ascend_operator.render.revision import Revision
from ascend_runtime.kube import Kube, path_of

_REQUESTS_PER_STREAM = 4
_FEWEST_REQUESTS = 8
_USUAL_CONCURRENCIES = [1, 4, 16]
_USUAL_PROMPT, _USUAL_ANSWER, _USUAL_PASSAGE = 1024, 128, 256
_REPORT_FLAGS = ("--percentile-metrics=ttft,tpot,e2el", "--metric-percentiles=99", "--disable-tqdm")
_POLL_SECONDS = 2
# How long the pod may lack a node or its image.
_TROUBLE_SECONDS = 60


def _devices(now: Status, revisions: dict[str, Revision]) -> int:
    """The NPUs of the ready instances."""
    return sum(
        Parallelism.model_validate(asked[part].get("parallelism", {})).devices
        for record in now.instances
        if record.phase == "Ready" and record.revision in revisions
        for asked in [revisions[record.revision].identity().roles[record.role]]
        for part in INSTANCE_ROLES[record.role]
        if part in asked
    )


def _flags(run: results.Run, concurrencies: list[int], requests: int | None) -> list[list[str]]:
    task = [f"--random-output-len={run.output_tokens}", *_REPORT_FLAGS]
    if run.embeds:
        task = ["--backend=openai-embeddings", "--endpoint=/v1/embeddings", *_REPORT_FLAGS[1:]]

    def prompts(concurrency: int) -> int:
        return requests or max(_FEWEST_REQUESTS, _REQUESTS_PER_STREAM * concurrency)

    return [
        [
            *task,
            "--dataset-name=random",
            f"--random-input-len={run.input_tokens}",
            f"--max-concurrency={concurrency}",
            f"--num-prompts={prompts(concurrency)}",
            # Prompts that were seen before would come from the prefix cache.
            f"--seed={run.seed + index}",
        ]
        for index, concurrency in enumerate(concurrencies, len(run.points))
    ]


def _facts(revision: Revision) -> ModelFacts | None:
    return ModelFacts.model_validate(revision.model_facts) if revision.model_facts else None


def _max_length(revision: Revision) -> int | None:
    decode, facts = revision.identity().roles["decode"], _facts(revision)
    stated: int | None = decode["decode"].get("maxLength") or decode["model"].get("maxLength")
    return stated or (facts.shape.longest_request if facts else None)


def _lengths(arguments: argparse.Namespace, revision: Revision) -> tuple[int, int]:
    """The tokens of a random prompt and of its answer, which for an embedding has none."""
    stored, limit = revision.identity(), _max_length(revision)
    task = pooling.task(stored.roles["decode"]["decode"]["args"], _facts(revision), stored.profile)
    if task == "classify":
        raise CommandError(
            f"{arguments.name} classifies or scores, and bench measures only services that "
            "generate or embed."
        )
    if task and (arguments.trace or arguments.output_tokens):
        raise CommandError(f"{arguments.name} only embeds. Remove --trace and --output-tokens.")
    lengths = arguments.input_tokens or _USUAL_PROMPT, arguments.output_tokens or _USUAL_ANSWER
    if task:
        lengths = arguments.input_tokens or min(_USUAL_PASSAGE, limit or _USUAL_PASSAGE), 0
    if limit and sum(lengths) > limit and not arguments.trace:
        raise CommandError(
            f"A request would have {sum(lengths)} tokens, and {arguments.name} takes {limit}. "
            "Lower --input-tokens or --output-tokens."
        )
    return lengths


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


async def _gather(
    kube: Kube,
    namespace: str,
    manifest: Object,
    run: results.Run,
    points: int,
    until_missed: Targets | None = None,
) -> None:
    """Run one pod, and add its points to the run."""
    made = (await kube.call("POST", path_of("v1", "Pod", namespace), manifest))["metadata"]
    path = path_of("v1", "Pod", namespace, made["name"])
    terminal.remark(f"Pod {made['name']} runs vLLM's benchmark.")
    try:
        async for measured in _measurements(kube, path, points):
            run.points.append(point := results.point(measured, run.devices))
            terminal.remark(f"{point.name.capitalize()} took {terminal.duration(point.seconds)}.")
            if until_missed and not until_missed.are_met(point):
                break
    finally:
        await kube.delete(path, made["uid"])


async def _random_prompts(
    kube: Kube, service: Object, revision: Revision, run: results.Run, arguments: argparse.Namespace
) -> None:
    """Measure the given concurrencies. With a target and none given, search for the highest."""
    deadline = time.monotonic() + arguments.timeout
    search = None if arguments.concurrency else Targets.of(arguments)

    async def sweep(concurrencies: list[int]) -> None:
        flags = _flags(run, concurrencies, arguments.requests)
        manifest = pod.render(service, revision, flags, max(1, round(deadline - time.monotonic())))
        await _gather(kube, service["metadata"]["namespace"], manifest, run, len(flags), search)

    if search is None:
        await sweep(arguments.concurrency or _USUAL_CONCURRENCIES)
        return
    # With fewer requests than users, a higher concurrency would measure nothing new.
    await sweep([count for count in DOUBLINGS if count <= (arguments.requests or count)])
    if between := search.fit(run).between():
        await sweep(between)
        run.points.sort(key=lambda point: point.concurrency)


async def measure(
    kube: Kube, namespace: str, arguments: argparse.Namespace
) -> tuple[results.Run, CommandError | None]:
    """The points that were measured, and the failure that prevented the others."""
    name = arguments.name
    service = await resources.service(kube, namespace, name)
    now = resources.status_of(service)
    if not ((ready := now.condition("Ready")) and ready.status == "True"):
        raise CommandError(f"{name} does not serve. Wait for it with: aisctl wait {name}")
    revisions = {e.revision.name: e.revision for e in await history.entries(kube, service)}
    revision = revisions[now.revision or ""]
    input_tokens, output_tokens = _lengths(arguments, revision)
    run = results.Run(
        service=name,
        revision=revision.name,
        started=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
        accelerator=revision.identity().roles["decode"]["accelerator"],
        devices=_devices(now, revisions),
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        seed=arguments.seed or secrets.randbelow(10**9 - 1) + 1,
    )
    if targets := Targets.of(arguments):
        targets.check(run.model_copy(update={"trace": arguments.trace}))
    failure = None
    try:
        if arguments.trace:
            manifest, run = _replaying_pod(service, revision, run, arguments)
            await _gather(kube, namespace, manifest, run, 1)
        else:
            await _random_prompts(kube, service, revision, run, arguments)
    except CommandError as error:
        if not run.points:
            raise
        failure = error
    after = resources.status_of(await resources.service(kube, namespace, name))
    if after.last_epoch != now.last_epoch or _devices(after, revisions) != run.devices:
        terminal.remark("Instances changed during the run, so its figures are not reliable.")
    return run, failure
