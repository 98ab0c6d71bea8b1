"""`aisctl restart`: stops one instance's pods. They drain, and the operator starts it afresh."""

import argparse

from ascend_operator.cli import status
from ascend_operator.cli.errors import CommandError
from ascend_runtime.kube import Kube, path_of


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    _, pods = await status.fetch(kube, namespace, arguments.name)
    running = sorted({pod.instance for pod in pods if pod.instance})
    if arguments.instance not in running:
        raise CommandError(
            f"{arguments.name} has no pods of an instance {arguments.instance!r}. "
            f"It has: {', '.join(running) or 'none'}."
        )
    for pod in pods:
        if pod.instance == arguments.instance:
            await kube.delete(path_of("v1", "Pod", namespace, pod.name), pod.uid)
    print(f"{arguments.instance} is draining, and will then start again.")
    return 0
