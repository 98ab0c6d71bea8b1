"""Start both ports, and stop them in order."""

import asyncio
import logging
import signal
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any

from aiohttp import web

from ascend_runtime.kube import Object
from ascend_runtime.router.admin import admin_app
from ascend_runtime.router.balance import Balancer
from ascend_runtime.router.engines import Engines
from ascend_runtime.router.exchange import Backend
from ascend_runtime.router.fleet import Fleet
from ascend_runtime.router.metrics import Metrics
from ascend_runtime.router.public import PublicPort
from ascend_runtime.router.settings import Settings

# Runs forever, and calls its argument with all pods, by uid, at every change.
FollowPods = Callable[[Callable[[dict[str, Object]], None]], Coroutine[Any, Any, object]]

log = logging.getLogger(__name__)


async def serve(settings: Settings, follow_pods: FollowPods) -> None:
    """Route until SIGTERM or SIGINT, then drain."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve_until(stop, settings, follow_pods)


async def serve_until(stop: asyncio.Event, settings: Settings, follow_pods: FollowPods) -> None:
    fleet, engines = Fleet(), Engines()
    metrics = Metrics(fleet)
    public = PublicPort(Backend(settings, Balancer(fleet), engines, metrics))
    server = web.Server(
        public.handle, handler_cancellation=True, access_log=None, auto_decompress=False
    )
    clients = web.ServerRunner(server, shutdown_timeout=1)
    admin = web.AppRunner(
        admin_app(fleet, metrics, stop.is_set), access_log=None, shutdown_timeout=1
    )
    async with AsyncExitStack() as stack:
        stack.callback(engines.close)
        for runner in (admin, clients):
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
        listener = web.TCPSite(clients, settings.host or None, settings.port, backlog=2048)
        await listener.start()
        await web.TCPSite(admin, settings.host or None, settings.admin_port).start()
        log.info("Routing %s on port %d", settings.service, settings.port)
        # A router whose watch has crashed must not go on with a stale list.
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(follow_pods(fleet.update))
            await stop.wait()
            await _drain(settings, public, listener)
            watch.cancel()


async def _drain(settings: Settings, public: PublicPort, listener: web.TCPSite) -> None:
    log.info("Stopping: new requests are accepted for %g more seconds", settings.linger_seconds)
    public.stopping = True
    await asyncio.sleep(settings.linger_seconds)
    await listener.stop()
    with suppress(TimeoutError):
        await asyncio.wait_for(public.wait_until_idle(), settings.drain_seconds)
    public.interrupt_all()
    await public.wait_until_idle()
