"""The operator's flags, from its own command line or beside `kopf run`."""

import argparse
import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Final

import click
from pydantic import ValidationError

from ascend_operator.api.site import Site

# `kopf run` passes no flags on, so they come in this variable.
FLAGS_VARIABLE: Final = "AIS_OPERATOR_FLAGS"


def _site(path: str) -> Site:
    try:
        return Site.model_validate_json(Path(path).read_bytes())
    except (OSError, ValidationError) as error:
        raise argparse.ArgumentTypeError(f"The chart's values cannot be used: {error}") from error


def _parser(program: str) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(prog=program)
    found.add_argument("--site", type=_site, required=True, help="images and pools, as JSON")
    found.add_argument("--lease", default="ascend-operator")
    found.add_argument("--certificates", type=Path, help="serve the webhook with these")
    found.add_argument("--webhook-port", type=int, default=9443)
    found.add_argument("--metrics-port", type=int, default=8080)
    found.add_argument("--metrics-address", help="default: all of the pod's")
    found.add_argument("--device-reports", metavar="NAMESPACE", help="of the device plugin")
    found.add_argument("--read-nodes", action="store_true", help="to explain unschedulable pods")
    return found


def of_command_line(words: Sequence[str] | None = None) -> argparse.Namespace:
    """The flags of `python -m ascend_operator.controller`."""
    parser = _parser("ascend_operator.controller")
    parser.add_argument("--namespace", action="append", default=[], help="default: all")
    return parser.parse_args(words)


def of_kopf_run() -> argparse.Namespace:
    """The variable's flags, with kopf's own namespaces, since both must watch the same."""
    parser = _parser(FLAGS_VARIABLE)
    found = parser.parse_args(shlex.split(os.environ.get(FLAGS_VARIABLE, "")))
    # kopf tells its handlers nothing of its command line, which click has parsed.
    found.namespace = list(click.get_current_context().params["namespaces"])
    if legacy := os.environ.get("KOPF_RUN_NAMESPACE"):
        found.namespace.append(legacy)
    if any(set(namespace) & set("*?!,[") for namespace in found.namespace):
        parser.error("Name each namespace with its own --namespace. A pattern cannot be watched.")
    return found
