"""The commands that need the package's `sandbox` extra: `demo` and `sandbox`."""

import argparse
import importlib.util
from functools import partial
from typing import Any

from ascend_operator.cli.arguments import call
from ascend_operator.cli.errors import CommandError

_EXTRA = ("cryptography", "dnslib", "pyroute2", "rattler")


def _with_sandbox(work: str, arguments: argparse.Namespace) -> int:
    if not all(map(importlib.util.find_spec, _EXTRA)):
        raise CommandError(
            "This needs the package's sandbox extra. Install it again with [sandbox] after "
            "its name or path, as in: pip install '.[sandbox]'"
        )
    from ascend_sandbox.errors import SandboxError

    try:
        return call(work, arguments)
    except SandboxError as error:
        raise CommandError(str(error)) from error


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no port: give 1 to 65535, or 0 for any free one"
        )
    return int(text)


def add_commands(commands: Any) -> None:
    """Add `demo` and `sandbox`."""
    demo = commands.add_parser("demo", help="Serve a chat model on emulated NPUs, from nothing")
    demo.add_argument("--once", action="store_true", help="stop after the first answer")
    demo.add_argument("--port", type=_port, help="on 127.0.0.1; default: 8000, or any with --once")
    demo.add_argument("--model", metavar="URI", help="another small model, as hf:// or hostpath://")
    demo.set_defaults(run=partial(_with_sandbox, "demo:run"))

    sandbox = commands.add_parser("sandbox", help="A cluster with emulated NPUs, on this machine")
    actions = sandbox.add_subparsers(required=True, metavar="ACTION")

    def action(name: str, summary: str) -> argparse.ArgumentParser:
        parser: argparse.ArgumentParser = actions.add_parser(
            name, help=summary, description=summary
        )
        parser.set_defaults(run=partial(_with_sandbox, f"sandbox:{name}"))
        return parser

    chips = ("A2", "A3")
    up = action("up", "Start it in the background, with the operator installed")
    up.add_argument(
        "--nodes", nargs="+", choices=chips, default=chips, help="one chip for each node"
    )
    up.add_argument("--admit-only", action="store_true", help="report serving pods ready, unrun")
    up.add_argument("--api-port", type=_port, default=0, help="on 127.0.0.1; default: any")
    up.add_argument(
        "--mindcluster", action="store_true", help="behave as MindCluster's default install does"
    )
    install = up.add_mutually_exclusive_group()
    install.add_argument("-f", "--values", action="append", default=[], help="a Helm values file")
    install.add_argument("--no-operator", action="store_true", help="leave helm install to you")
    action("down", "Stop it, and every process in it")
    action("env", 'Print the variables for: eval "$(aisctl sandbox env)"')
    forward = action("forward", "Make a Service reachable on 127.0.0.1, until Ctrl-C")
    forward.add_argument("service")
    forward.add_argument("-n", "--namespace", default="default")
    forward.add_argument("--port", type=_port, default=8000)
    run = action("run", "Run one command on an emulated NPU, with no cluster and no network")
    run.add_argument("--chip", choices=chips, default="A2")
    run.add_argument("command", nargs="+", help="after --")
