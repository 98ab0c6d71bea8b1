"""The entry point of `aisctl` and `kubectl ais`."""

import argparse
import os
import sys

from ascend_operator.cli import cluster, local, offline
from ascend_operator.cli.errors import CommandError

_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="aisctl", description="Serve language models on Ascend NPUs, or try it without one."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (offline, cluster, local):
        group.add_commands(commands)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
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
