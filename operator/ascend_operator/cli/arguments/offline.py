"""The commands that need no cluster. Their work is imported only when one runs."""

import argparse
import re
from functools import partial
from typing import Any, get_args

from ascend_operator.api.spec import RELEASE_PATTERN, Accelerator
from ascend_operator.cli import options, terminal
from ascend_operator.cli.arguments import call


def _add(commands: Any, name: str, module: str, summary: str) -> argparse.ArgumentParser:
    described = {"help": summary, "description": f"{summary}."}
    parser: argparse.ArgumentParser = commands.add_parser(name, **described)
    parser.set_defaults(run=partial(call, f"{module}:run"), offline_command=name)
    places = "the model's config.json, its folder, hf://org/name or modelscope://org/name"
    options.takes_files(parser.add_argument("--model-config", metavar="F", help=places))
    values = "a Helm values file, for its pools and images"
    options.takes_files(parser.add_argument("--values", metavar="F", help=values))
    return parser


def _add_writer(commands: Any, name: str, module: str, summary: str) -> argparse.ArgumentParser:
    parser = _add(commands, name, module, summary)
    parser.add_argument(
        "--accelerator", required=True, type=str.upper, choices=get_args(Accelerator)
    )
    parser.add_argument("--name", help="the service's name; default: from the model's")
    return parser


def _variable(text: str) -> tuple[str, str, str]:
    """The script, which is empty for all of them, the variable and its value."""
    target, equals, value = text.partition("=")
    script, _, name = target.rpartition(":")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE or FILE:NAME=VALUE")
    return script, name.removeprefix("$"), value


def _release(text: str) -> str:
    if not re.fullmatch(RELEASE_PATTERN, text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a release such as 0.30.0rc2")
    return text


def add_commands(commands: Any) -> None:
    """Add init, import, validate, render and explain."""
    summary = "Print a first manifest for a model, a chip and a number of nodes"
    add = _add_writer(commands, "init", "init.command", summary).add_argument
    add("model", metavar="MODEL", help="a model.uri, such as hf://org/name or pvc://claim/path")
    add("--nodes", type=options.count, help="how many to fill; default: one instance on one node")
    add(
        "--split",
        action=argparse.BooleanOptionalAction,
        help="with or without a prefill role; default: as upstream does at that size",
    )
    add("--draft-model", metavar="URI", help="for a family that speculates with a separate draft")
    add(
        "--replicas",
        type=options.count,
        help="the most copies of the layout; default: all that fit",
    )
    add("--pool", help="a node pool of --values; default: the accelerator's own")
    add("--max-length", type=options.count, metavar="TOKENS", help="the longest request")
    add("--trust-remote-code", action="store_true", help="let the engine run the model's own code")

    summary = "Print a manifest made from vllm serve scripts, which are read and never run"
    add = _add_writer(commands, "import", "importing.command", summary).add_argument
    options.takes_files(add("files", metavar="FILE", nargs="+", help="one for each role or node"))
    add("--model", metavar="URI", help="where pods find the weights; default: the script's path")
    add("--draft-model", metavar="URI", help="the same for a draft model")
    add("--image", help="the engine image, whose release then reads the flags")
    add(
        "--release", type=_release, help="the vllm-ascend release that the scripts were written for"
    )
    fixed = "fix a variable, or an argument such as 1 for $1, in one script or in all"
    add(
        "--set",
        type=_variable,
        action="append",
        default=[],
        metavar="[FILE:]NAME=VALUE",
        help=fixed,
    )

    for name, summary in (
        ("validate", "Check manifests. Exits 0 if accepted, 1 if refused, 2 if unreadable"),
        ("render", "Print the Kubernetes objects of a manifest, Pods included"),
        ("explain", "Show a manifest's nodes, pods, ranks, ports and memory"),
    ):
        parser = _add(commands, name, "verdicts", summary)
        many, forms = "+" if name == "validate" else 1, "YAML or JSON; - is standard input"
        options.takes_files(parser.add_argument("files", metavar="FILE", nargs=many, help=forms))
        if name != "render":
            terminal.add_output_option(parser)
