"""Start both ports, and stop them in order."""

import asyncio
import logging
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from typing import Any

from aiohttp import web

from ascend_runtime.guard.key import EngineKey
from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.client import HttpClient
from ascend_runtime.http.log_output import LogOutput, standard_error
from ascend_runtime.http.memory import keep_returning_memory
from ascend_runtime.http.server import Server
from ascend_runtime.kube import Object
from ascend_runtime.router.admin import admin_app
from ascend_runtime.router.dispatch.retries import Backend
from ascend_runtime.router.fleet.balancer import Balancer
from ascend_runtime.router.fleet.peers import Peers
from ascend_runtime.router.fleet.probes import Prober
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.fleet.waking import Waking
from ascend_runtime.router.fleet.watchdog import Watchdog
from ascend_runtime.router.front.gateway_keys import TrustedGateways
from ascend_runtime.router.front.handler import RequestHandler
from ascend_runtime.router.front.keys import ApiKeys
from ascend_runtime.router.front.media.download import Downloader
from ascend_runtime.router.front.media.inlining import MediaInliner
from ascend_runtime.router.settings import Settings
from ascend_runtime.router.telemetry.access_log import AccessLog
from ascend_runtime.router.telemetry.load import LoadMeter
from ascend_runtime.router.telemetry.metrics import Metrics

# Runs forever, and calls its argument with all pods, by uid, at every change.
FollowPods = Callable[[Callable[[dict[str, Object]], None]], Coroutine[Any, Any, object]]

# Room for the idle connections in clients' pools.
_SPARE_CONNECTIONS = 8192

log = logging.getLogger(__name__)


async def serve(
    settings: Settings, follow_pods: FollowPods, gateways: TrustedGateways | None = None
) -> None:
    """Route until SIGTERM or SIGINT, then drain."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await serve_until(stop, settings, follow_pods, gateways)


async def serve_until(
    stop: asyncio.Event,
    settings: Settings,
    follow_pods: FollowPods,
    gateways: TrustedGateways | None = None,
) -> None:
    """Route until `stop` is set, then drain."""
    bulk, fleet, keys = BulkScheduler(), Fleet(), ApiKeys(settings, gateways)
    access = AccessLog(output := LogOutput(sys.stdout.fileno()))
    engine_key = EngineKey.of_pod()
    engines = HttpClient(bulk, engine_key.header_line) if engine_key else HttpClient(bulk)
    balancer, prober = Balancer(fleet), Prober(fleet, engines)
    peers = Peers(settings, fleet, balancer)
    metrics = Metrics(fleet, balancer, peers, {"access": output, "router": standard_error()})
    load = LoadMeter(fleet)
    backend = Backend(settings, fleet, balancer, engines, prober, metrics, load, Waking(fleet))
    downloader = Downloader(settings)
    handler = RequestHandler(backend, keys, MediaInliner(settings, downloader), bulk, access)
    most_clients = settings.max_requests + settings.max_queued + _SPARE_CONNECTIONS
    server = Server(handler.handle, bulk, settings.client_timeout_seconds, most_clients)
    admin = web.AppRunner(
        admin_app(fleet, metrics, load, stop.is_set, engine_key),
        access_log=None,
        shutdown_timeout=1,
    )

    def see_pods(pods: dict[str, Object]) -> None:
        fleet.update(pods)
        downloader.pods = pods

    async with AsyncExitStack() as stack:
        stack.callback(output.close)
        stack.callback(access.flush)
        stack.callback(engines.close)
        stack.push_async_callback(downloader.close)
        await admin.setup()
        stack.push_async_callback(admin.cleanup)
        port = await asyncio.get_running_loop().create_server(
            server.accept, settings.host or None, settings.port, backlog=4096
        )
        stack.push_async_callback(server.close)
        stack.callback(port.close)
        await web.TCPSite(admin, settings.host or None, settings.admin_port).start()
        log.info("Routing %s on port %d", settings.service, settings.port)
        duties = [follow_pods(see_pods), server.close_idle_clients(), keep_returning_memory()]
        duties += balancer.run(), prober.run(), peers.run()
        if settings.api_key_file:
            duties.append(keys.follow_file())
        if settings.engine_silence_seconds:
            duties.append(Watchdog(engines, settings.engine_silence_seconds).run())
        # A router whose watch has crashed must not go on with a stale list.
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(duty) for duty in duties]
            await stop.wait()
            server.stopping = True
            await handler.running.drain(port, settings.linger_seconds, settings.drain_seconds)
            for task in running:
                task.cancel()
