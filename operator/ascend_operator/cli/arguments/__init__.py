"""Each command's arguments, apart from its work, so that one command does not import all."""

import argparse
import inspect
import pkgutil


def call(work: str, arguments: argparse.Namespace) -> int:
    """Import and call a command's `module:function`. A coroutine is given the current cluster."""
    function = pkgutil.resolve_name(f"ascend_operator.cli.commands.{work}")
    if not inspect.iscoroutinefunction(function):
        return int(function(arguments))
    from ascend_operator.cli import connect

    return connect.run(function, arguments)
