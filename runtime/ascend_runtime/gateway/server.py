"""Put a gateway together from its parts."""

import asyncio
import os
import sys
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_runtime.gateway.catalog import Catalog
from ascend_runtime.gateway.config import COUNTERS_PASSWORD, Config
from ascend_runtime.gateway.handler import RequestHandler
from ascend_runtime.gateway.limits.limiter import Limiter
from ascend_runtime.gateway.limits.valkey import SharedCounts
from ascend_runtime.gateway.telemetry import Telemetry
from ascend_runtime.gateway.tenants import Tenants
from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.client import HttpClient
from ascend_runtime.http.log_output import LogOutput
from ascend_runtime.http.program import Duty, serve_ports
from ascend_runtime.http.server import Server

_CLIENT_TIMEOUT_SECONDS = 60

# Runs forever, and calls its argument with the configuration at every change.
FollowConfig = Callable[[Callable[[Config], None]], Coroutine[Any, Any, object]]


@dataclass(frozen=True)
class Settings:
    """What stays the same for as long as a gateway's pod runs."""

    # "namespace/name", which keeps its counts apart from other gateways' in one Valkey.
    gateway: str
    private_key_file: Path
    tenant_keys: Path
    counters: str | None = None
    host: str = ""
    port: int = 8000
    admin_port: int = 9000
    linger_seconds: float = 5
    drain_seconds: float = 300


def _admin_app(telemetry: Telemetry, is_ready: Callable[[], bool]) -> web.Application:
    async def export(_request: web.Request) -> web.Response:
        # With many tenants and models, writing the page would pause every stream.
        page = await asyncio.to_thread(generate_latest, telemetry.registry)
        return web.Response(body=page, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def ready(_request: web.Request) -> web.Response:
        return web.Response(status=200 if is_ready() else 503)

    app = web.Application()
    app.add_routes([web.get("/metrics", export), web.get("/ready", ready)])
    return app


def _shared_counts(settings: Settings) -> SharedCounts | None:
    # Secrets made from files often end in a newline.
    password = os.environ.get(COUNTERS_PASSWORD, "").strip() or None
    return (
        SharedCounts(settings.counters, password, settings.gateway) if settings.counters else None
    )


async def serve_until(stop: asyncio.Event, settings: Settings, follow: FollowConfig) -> None:
    """Serve from the first configuration until `stop` is set, then drain."""
    private_key, shared = settings.private_key_file.read_text(), _shared_counts(settings)
    bulk, output, catalog = BulkScheduler(), LogOutput(sys.stdout.fileno()), Catalog(private_key)
    tenants, limiter = Tenants(settings.tenant_keys, private_key.encode()), Limiter(shared)
    telemetry = Telemetry(output, catalog, lambda: shared is None or shared.is_up)
    routers = HttpClient(bulk)
    handler = RequestHandler(tenants, catalog, limiter, telemetry, routers, bulk)
    server = Server(handler.handle, bulk, _CLIENT_TIMEOUT_SECONDS)
    configured = asyncio.Event()

    def configure(config: Config) -> None:
        handler.configure(config)
        configured.set()

    admin = _admin_app(telemetry, lambda: configured.is_set() and not stop.is_set())
    duties: list[Duty] = [partial(follow, configure), tenants.follow_files]
    if shared:
        duties.append(shared.keep_leases)
    async with AsyncExitStack() as stack:
        stack.callback(output.close)
        stack.callback(telemetry.flush)
        stack.callback(routers.close)
        stack.push_async_callback(limiter.close)
        await serve_ports(stop, settings, server, handler.running, admin, duties)
