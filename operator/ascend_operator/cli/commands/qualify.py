"""`aisctl qualify`: the hardware gate, against the current cluster."""

import argparse
import asyncio
import dataclasses
import datetime
import json
import signal
import sys
import tempfile
import time
from http import HTTPStatus
from pathlib import Path

from ascend_operator.cli.errors import CommandError
from ascend_operator.facts import location
from ascend_operator.qualify import cases, gate, gsm8k, target, workload
from ascend_operator.qualify.backend import GateError
from ascend_operator.qualify.cluster import Cluster
from ascend_operator.qualify.report import Report
from ascend_runtime.kube import ApiError, Kube, path_of


def _workload(usual: workload.Workload, arguments: argparse.Namespace) -> workload.Workload:
    given = {name: getattr(arguments, name) for name in ("questions", "min_accuracy")}
    for field, flag, uri in (
        ("text_model", "--model", arguments.model),
        ("image_model", "--image-model", arguments.image_model),
    ):
        if uri and location.parse(uri) is None:
            raise CommandError(f"{flag} is {uri!r}. Give {location.FORMS}.")
        if uri:
            own = {"uri": uri, "trustRemoteCode": arguments.trust_remote_code}
            given[field] = getattr(usual, field) | own
    given["time_every_case"] = arguments.time_every_case or None
    return dataclasses.replace(usual, **{k: v for k, v in given.items() if v is not None})


def _choice(
    arguments: argparse.Namespace, load: workload.Workload, where: target.Target, scratch: Path
) -> gate.Choice:
    if arguments.questions is not None and arguments.questions < 1:
        raise CommandError(f"--questions is {arguments.questions}. Give 1 or more.")
    if not arguments.timeout > 0:
        raise CommandError(f"--timeout is {arguments.timeout:g}. Give a number of seconds above 0.")
    if not 0 <= load.min_accuracy <= 1:
        raise CommandError(f"--min-accuracy is {load.min_accuracy:g}. Give a share from 0 to 1.")
    if gsm8k.STEP in (arguments.steps or ()) and not arguments.gsm8k:
        raise CommandError("The gsm8k step needs its data. Give --gsm8k FILE or hf://org/name.")
    lists = {name: getattr(arguments, name) for name in ("steps", "modes", "connectors", "layouts")}
    is_small = any(str(scratch) in model["uri"] for model in (load.text_model, load.image_model))
    return gate.Choice(
        **{name: list(dict.fromkeys(values)) for name, values in lists.items() if values},
        ffn_ranks=cases.smallest_pod(where.pool),
        problems=gsm8k.load(arguments.gsm8k, load) if arguments.gsm8k else (),
        small_models=scratch if is_small else None,
    )


def _save(report: Report, stem: str) -> None:
    try:
        Path(f"{stem}.json").write_text(json.dumps(report.as_json(), indent=2) + "\n")
        Path(f"{stem}.md").write_text(report.as_markdown())
    except OSError as error:
        raise CommandError(f"--report {stem} cannot be written: {error.strerror}.") from error


async def _qualify(kube: Kube, namespace: str, arguments: argparse.Namespace, scratch: Path) -> int:
    began = time.monotonic()

    def progress(text: str) -> None:
        line = "".join(c for c in " ".join(text.split()) if c.isprintable())
        print(f"[{time.monotonic() - began:4.0f} s] {line}", file=sys.stderr, flush=True)

    charts = path_of("v1", "ConfigMap", arguments.operator_namespace)
    settings, nodes = (
        await kube.items(charts, labelSelector=target.CHART_SELECTOR),
        await kube.items("/api/v1/nodes"),
    )
    where = target.choose(settings, nodes, arguments.pool, arguments.image)
    try:
        target.check_scheduler(where, await kube.items("/apis/apps/v1/daemonsets"))
    except ApiError as error:
        if error.status != HTTPStatus.FORBIDDEN:
            raise
        progress("The device plugin's arguments are not checked: you may not list DaemonSets.")
    usual = workload.for_emulator(scratch) if where.emulated else workload.for_hardware()
    load = _workload(usual, arguments)
    choice = _choice(arguments, load, where, scratch)
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    report = Report(where.pool.accelerator, where.emulated, where.image, started)
    _save(report, arguments.report)
    progress(f"Qualifying pool {where.pool.name} in namespace {namespace}")
    try:
        cluster = Cluster(kube, namespace, where, arguments.timeout, progress)
        async for check in gate.run(cluster, load, choice, report):
            print(check.line(), flush=True)
            report.seconds = round(time.monotonic() - began, 1)
            _save(report, arguments.report)
    finally:
        report.seconds = round(time.monotonic() - began, 1)
        _save(report, arguments.report)
        print(f"\n{report.summary()}\nReport: {arguments.report}.md and {arguments.report}.json")
    return 0 if report.passed else 1


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Run the gate, write its report, and return the exit code."""
    task = asyncio.current_task()
    assert task is not None
    # Cancelling removes what was created, as it does after Ctrl-C.
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    try:
        # Emulated nodes are on this machine, so their pods can mount this folder.
        with tempfile.TemporaryDirectory(prefix="aisctl-qualify-") as scratch:
            return await _qualify(kube, namespace, arguments, Path(scratch))
    except GateError as error:
        raise CommandError(str(error)) from error
    except asyncio.CancelledError:
        raise CommandError("Interrupted.") from None
