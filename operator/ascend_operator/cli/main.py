"""The entry point of `aisctl` and `kubectl ais`."""

import argparse
import os
import sys
from typing import Any

from ascend_operator.cli import terminal
from ascend_operator.cli.arguments import cluster, local, offline
from ascend_operator.cli.errors import CommandError

_INTERRUPTED, _BROKEN_PIPE = 130, 141


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_given: Any, **_more: Any) -> None:
        from importlib.metadata import version

        from ascend_operator.engines.profile import RELEASES

        known = ", ".join(RELEASES)
        print(f"aisctl {version('ascend-inference-operator')}, for vllm-ascend {known}")
        parser.exit()


def _completion(arguments: argparse.Namespace) -> int:
    import shtab

    print(shtab.complete(parser(), arguments.shell))
    return 0


def parser() -> argparse.ArgumentParser:
    """Build the parser of every command. Each sets `run` to the function that does its work."""
    root = argparse.ArgumentParser(
        prog="aisctl", description="Serve language models on Ascend NPUs, or try it without one."
    )
    root.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = root.add_subparsers(required=True, metavar="COMMAND")
    for group in (offline, cluster, local):
        group.add_commands(commands)
    summary = "Print a shell's completion script"
    completion = commands.add_parser("completion", help=summary, description=summary)
    completion.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    completion.set_defaults(run=_completion)
    return root


def main(argv: list[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    with terminal.escaping():
        try:
            arguments = parser().parse_args(argv)
            return int(arguments.run(arguments))
        except CommandError as error:
            print(f"aisctl: {error}", file=sys.stderr)
            return 1
        except KeyboardInterrupt:
            return _INTERRUPTED
        except BrokenPipeError:
            # Python would fail again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return _BROKEN_PIPE


if __name__ == "__main__":
    sys.exit(main())
