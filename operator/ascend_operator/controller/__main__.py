"""`python -m ascend_operator.controller`: the operator, as the chart's Deployment runs it."""

import argparse
import asyncio
import gc
import logging
import signal
import socket
import sys
import uuid
from pathlib import Path

import uvloop
from pydantic import ValidationError

from ascend_operator.api.site import Site
from ascend_operator.controller import handlers, monitoring, watches, webhook
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.gateways.runner import Gateways
from ascend_operator.controller.kinds import KINDS
from ascend_operator.controller.leadership import Leadership
from ascend_operator.controller.queue import Key, Queue
from ascend_operator.controller.reconciler import Reconciler
from ascend_operator.controller.writer import Writer
from ascend_runtime.kube import Kube

_WORKERS = 16


def parser() -> argparse.ArgumentParser:
    """The operator's command line."""
    found = argparse.ArgumentParser(prog="ascend_operator.controller")
    found.add_argument("--site", type=Path, required=True, help="images and pools, as JSON")
    found.add_argument("--namespace", action="append", default=[], help="default: all")
    found.add_argument("--lease", default="ascend-operator")
    found.add_argument("--certificates", type=Path, help="serve the webhook with these")
    found.add_argument("--webhook-port", type=int, default=9443)
    found.add_argument("--metrics-port", type=int, default=8080)
    found.add_argument("--metrics-address", help="default: all of the pod's")
    found.add_argument("--device-reports", metavar="NAMESPACE", help="of the device plugin")
    found.add_argument("--read-nodes", action="store_true", help="to explain unschedulable pods")
    return found


async def _lead(
    arguments: argparse.Namespace,
    site: Site,
    kube: Kube,
    parts: monitoring.Collector,
    stop: asyncio.Event,
) -> None:
    cache, queue = parts.cache, parts.queue
    await parts.leadership.acquire()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(parts.leadership.keep())
        namespaces, fence = arguments.namespace or [None], parts.leadership.stop_unless_held
        gateways = Gateways(kube, cache, site, namespaces, fence)
        listed = gateways.start(tasks)
        if namespace := arguments.device_reports:
            listed.append(asyncio.Event())
            tasks.create_task(watches.device_reports(kube, cache, namespace, listed[-1]))
        for kind in KINDS:
            for namespace in namespaces:
                listed.append(asyncio.Event())
                tasks.create_task(watches.children(kube, cache, kind, namespace, listed[-1]))
        # A pod that is merely not listed yet would look lost.
        for event in listed:
            await event.wait()
        reconciler = Reconciler(kube, cache, parts.writer, site, reads_nodes=arguments.read_nodes)

        async def reconcile(key: Key) -> float | None:
            try:
                return await reconciler.reconcile(key)
            finally:
                gateways.note_service(key)

        for _ in range(_WORKERS):
            tasks.create_task(queue.work(reconcile))
        await handlers.run(cache, queue, arguments.namespace, stop)
        raise _StoppedError


class _StoppedError(Exception):
    """Leaves a task group, cancelling its endless tasks."""


async def run(arguments: argparse.Namespace, site: Site) -> None:
    """Serve the probes and the webhook, and reconcile from the moment that the Lease is held."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with await Kube.connect() as kube:
        queue = Queue()
        cache = Cache(queue.add)
        leadership = Leadership(
            kube, arguments.lease, f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
        )
        parts = monitoring.Collector(
            cache, queue, Writer(kube, cache, leadership.stop_unless_held), leadership
        )
        servers = [await monitoring.serve(parts, arguments.metrics_address, arguments.metrics_port)]
        if arguments.certificates:
            servers.append(
                await webhook.serve(site, kube, arguments.webhook_port, arguments.certificates)
            )
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(_lead(arguments, site, kube, parts, stop))
                await stop.wait()
                raise _StoppedError
        except* _StoppedError:
            pass
        await leadership.release()
        for server in servers:
            await server.cleanup()


def tune_garbage_collector() -> None:
    """Collect seldom: parsed JSON holds no cycles, so a collection only rescans the cache."""
    gc.freeze()
    gc.set_threshold(20000)


def main() -> None:
    """Run the operator until it is told to stop."""
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("kopf").setLevel(logging.WARNING)
    arguments = parser().parse_args()
    try:
        site = Site.model_validate_json(arguments.site.read_bytes())
    except ValidationError as error:
        sys.exit(f"The chart's values cannot be used: {error}")
    tune_garbage_collector()
    uvloop.run(run(arguments, site))


if __name__ == "__main__":
    main()
