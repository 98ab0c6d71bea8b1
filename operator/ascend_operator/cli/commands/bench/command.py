"""Checks the options, and reports what was measured."""

import argparse
import json
import os
from pathlib import Path

from pydantic.alias_generators import to_camel

from ascend_operator.cli import connect, terminal
from ascend_operator.cli.commands.bench import measuring, results
from ascend_operator.cli.commands.bench.targets import Targets
from ascend_operator.cli.errors import CommandError
from ascend_runtime.kube import Kube


def _check(arguments: argparse.Namespace) -> None:
    """Refuse the options that would have no effect."""
    if arguments.speed and not arguments.trace:
        raise CommandError("--speed needs --trace.")
    if arguments.trace and arguments.load:
        raise CommandError("--trace needs a service's name in place of --load.")
    for name in ("concurrency", "input_tokens", "output_tokens"):
        if arguments.trace and getattr(arguments, name):
            flag = "--" + name.replace("_", "-")
            raise CommandError(f"A trace has its own times and lengths. Remove {flag}.")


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
    if targets := Targets.of(arguments):
        targets.check(run)
    fit = targets.fit(run) if targets and run.points else None
    figures = run.dump() | ({"fit": fit.dump()} if fit else {})
    if arguments.output == "text":
        print(results.text(run, baseline) + (f"\n\n{fit}" if fit else ""))
    elif baseline is None:
        terminal.print_json(figures)
    else:
        changes = [
            {"concurrency": at} | {to_camel(name): share for name, share in shares.items()}
            for at, shares in results.changes(run, baseline).items()
        ]
        terminal.print_json(figures | {"baseline": baseline.dump(), "changes": changes})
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


async def _measure(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    baseline = _baseline(arguments)
    measured, failure = await measuring.measure(kube, namespace, arguments)
    code = _report(measured, baseline, arguments)
    if failure:
        raise failure
    return code


def run(arguments: argparse.Namespace) -> int:
    """Report a new run, or a saved one, which needs no cluster. Exits 1 if a request failed."""
    _check(arguments)
    if arguments.load:
        return _report(results.load(arguments.load), _baseline(arguments), arguments)
    return connect.run(_measure, arguments)
