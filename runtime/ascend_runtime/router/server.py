"""Put a router together from its parts."""

import asyncio
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from ascend_runtime.guard.key import EngineKey
from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.client import HttpClient
from ascend_runtime.http.log_output import LogOutput, standard_error
from ascend_runtime.http.program import Duty, serve_ports, stop_signal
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


async def serve(
    settings: Settings, follow_pods: FollowPods, gateways: TrustedGateways | None = None
) -> None:
    """Route until SIGTERM or SIGINT, then drain."""
    await serve_until(stop_signal(), settings, follow_pods, gateways)


async def serve_until(
    stop: asyncio.Event,
    settings: Settings,
    follow_pods: FollowPods,
    gateways: TrustedGateways | None = None,
) -> None:
    """Route until `stop` is set, then drain."""
    bulk, fleet, keys = BulkScheduler(), Fleet(), ApiKeys(settings, gateways)
    output = LogOutput(sys.stdout.fileno())
    engine_key = EngineKey.of_pod()
    engines = HttpClient(bulk, engine_key.header_line) if engine_key else HttpClient(bulk)
    balancer, prober = Balancer(fleet), Prober(fleet, engines)
    peers = Peers(settings, fleet, balancer)
    metrics = Metrics(fleet, balancer, peers, {"access": output, "router": standard_error()})
    access, load = AccessLog(output, metrics.count), LoadMeter(fleet)
    backend = Backend(settings, fleet, balancer, engines, prober, metrics, load, Waking(fleet))
    downloader = Downloader(settings)
    handler = RequestHandler(backend, keys, MediaInliner(settings, downloader), bulk, access)
    most_clients = settings.max_requests + settings.max_queued + _SPARE_CONNECTIONS
    server = Server(handler.handle, bulk, settings.client_timeout_seconds, most_clients)
    admin = admin_app(fleet, metrics, access, load, stop.is_set, engine_key)

    def see_pods(pods: dict[str, Object]) -> None:
        fleet.update(pods)
        downloader.pods = pods

    duties: list[Duty] = [partial(follow_pods, see_pods), balancer.run, prober.run, peers.run]
    if settings.api_key_file:
        duties.append(keys.follow_file)
    if settings.engine_silence_seconds:
        duties.append(Watchdog(engines, settings.engine_silence_seconds).run)
    async with AsyncExitStack() as stack:
        stack.callback(output.close)
        stack.callback(access.flush)
        stack.callback(engines.close)
        stack.push_async_callback(downloader.close)
        await serve_ports(stop, settings, server, handler.running, admin, duties)
