"""One operator process: it serves the probes and the webhook, and acts while it has the Lease."""

import argparse
import asyncio
import contextlib
import signal
import socket
import uuid
from typing import Any, Self

from aiohttp import web

from ascend_operator.controller import monitoring, webhook
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.gateways.runner import Gateways
from ascend_operator.controller.kinds import KINDS
from ascend_operator.controller.leadership import Leadership
from ascend_operator.controller.queue import Key, Queue
from ascend_operator.controller.reconciler import Reconciler
from ascend_operator.controller.watches import Watches
from ascend_operator.controller.writer import Writer
from ascend_runtime.kube import Kube

_WORKERS = 16


async def _serve(stack: contextlib.AsyncExitStack, served: web.Application, **site: Any) -> None:
    runner = web.AppRunner(served, access_log=None, shutdown_timeout=2)
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, **site).start()


class Replica:
    def __init__(self, flags: argparse.Namespace) -> None:
        self._flags, self._queue = flags, Queue()
        self.cache = Cache(self._queue.add)
        self._is_working = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @classmethod
    async def leading(cls, flags: argparse.Namespace) -> Self:
        """Start a replica, and return once it has the Lease and has listed what services own."""
        replica = cls(flags)
        working = asyncio.create_task(replica._is_working.wait())
        try:
            await asyncio.wait([working, replica._task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            # kopf runs no cleanup handler after a start-up that failed or was interrupted.
            if not replica._is_working.is_set():
                await replica.stop()
        replica._task.add_done_callback(_stop_kopf_on_failure)
        return replica

    async def stop(self) -> None:
        """End all work, and then give up the Lease. If the replica has failed, this raises why."""
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def _run(self) -> None:
        flags = self._flags
        async with await Kube.connect() as kube, contextlib.AsyncExitStack() as stack:
            identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:8]}"
            leadership = Leadership(kube, flags.lease, identity)
            writer = Writer(kube, self.cache, leadership.stop_unless_held)
            probes = monitoring.Collector(self.cache, self._queue, writer, leadership).application()
            await _serve(stack, probes, host=flags.metrics_address, port=flags.metrics_port)
            if flags.certificates:
                hook, tls = webhook.application(flags.site, kube), webhook.tls(flags.certificates)
                await _serve(stack, hook, port=flags.webhook_port, ssl_context=tls)
            stack.push_async_callback(leadership.release)
            await leadership.acquire()
            await self._lead(kube, writer, leadership)

    async def _lead(self, kube: Kube, writer: Writer, leadership: Leadership) -> None:
        flags, cache = self._flags, self.cache
        reconciler = Reconciler(kube, cache, writer, flags.site, reads_nodes=flags.read_nodes)

        async def reconcile(key: Key) -> float | None:
            try:
                return await reconciler.reconcile(key)
            finally:
                gateways.note_service(key)

        with contextlib.closing(reconciler):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(leadership.keep())
                watches = Watches(kube, tasks, flags.namespace or [None])
                gateways = Gateways(watches, cache, flags.site, leadership.stop_unless_held)
                watches.children(cache, KINDS)
                if flags.device_reports:
                    watches.device_reports(cache, flags.device_reports)
                # A pod that is merely not listed yet would look lost.
                await watches.until_listed()
                for _ in range(_WORKERS):
                    tasks.create_task(self._queue.work(reconcile))
                self._is_working.set()


def _stop_kopf_on_failure(task: asyncio.Task[None]) -> None:
    """A signal is the only way to stop `kopf run`. Its cleanup handler then raises the failure."""
    if not task.cancelled():
        signal.raise_signal(signal.SIGTERM)
