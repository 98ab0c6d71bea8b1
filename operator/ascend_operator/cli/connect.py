"""Runs a command against the current cluster, and words its failures."""

import argparse
import asyncio
from collections.abc import Awaitable, Callable

import aiohttp

from ascend_operator.cli.errors import CommandError
from ascend_runtime.kube import ApiError, Kube, NoClusterError


def run(
    command: Callable[[Kube, str, argparse.Namespace], Awaitable[int]],
    arguments: argparse.Namespace,
) -> int:
    """Call `command` with the connection and the namespace that the arguments choose."""

    async def connected() -> int:
        async with await Kube.connect(arguments.kubeconfig) as kube:
            return await command(kube, arguments.namespace or kube.namespace, arguments)

    try:
        return asyncio.run(connected())
    except (NoClusterError, aiohttp.ClientError, TimeoutError) as error:
        raise CommandError(
            f"No cluster answers ({error or 'timed out'}). Check KUBECONFIG; for the sandbox, "
            'run: eval "$(aisctl sandbox env)"'
        ) from error
    except ApiError as error:
        raise CommandError(str(error)) from error
