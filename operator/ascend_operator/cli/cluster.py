"""The commands that work on the current cluster: `status`, `diff` and `restart`."""

import argparse
import importlib
from typing import Any

from ascend_operator.cli.errors import CommandError


def _in_cluster(module: str) -> Any:
    def run(arguments: argparse.Namespace) -> int:
        import asyncio

        import aiohttp

        from ascend_runtime.kube import ApiError, Kube, NoClusterError

        async def connected() -> int:
            async with await Kube.connect(arguments.kubeconfig) as kube:
                command = importlib.import_module(f"ascend_operator.cli.{module}")
                return int(await command.run(kube, arguments.namespace or kube.namespace, arguments))

        try:
            return asyncio.run(connected())
        except (NoClusterError, aiohttp.ClientError, TimeoutError) as error:
            raise CommandError(
                f"No cluster answers ({error or 'timed out'}). Check KUBECONFIG; for the sandbox, "
                'run: eval "$(aisctl sandbox env)"'
            ) from error
        except ApiError as error:
            raise CommandError(str(error)) from error

    return run


def add_command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    """A command whose work is `run(kube, namespace, arguments)` in the module of its name."""
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.add_argument("-n", "--namespace", help="default: the current context's")
    parser.add_argument("--kubeconfig")
    parser.set_defaults(run=_in_cluster(name))
    return parser


def add_commands(commands: Any) -> None:
    status = add_command(commands, "status", "Show a service's instances, pods and failures")
    status.add_argument("name")
    diff = add_command(commands, "diff", "Show what applying a manifest would restart, and why")
    diff.add_argument("file", help="a manifest, or - for standard input")
    restart = add_command(commands, "restart", "Drain one instance and start it again")
    restart.add_argument("name")
    restart.add_argument("instance", help="such as decode-0")
