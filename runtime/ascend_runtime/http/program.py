"""What a router and a gateway do alike: prepare the process, open both ports, and stop in order."""

import asyncio
import gc
import logging
import resource
import signal
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from typing import Any, Protocol

from aiohttp import web

from ascend_runtime.http.draining import RunningRequests
from ascend_runtime.http.log_output import standard_error
from ascend_runtime.http.memory import keep_returning_memory
from ascend_runtime.http.server import Server

# Runs for as long as the program serves.
Duty = Callable[[], Coroutine[Any, Any, object]]

log = logging.getLogger(__name__)


class PortSettings(Protocol):
    """Where a program listens, and how long it takes to stop. An empty host is every address."""

    @property
    def host(self) -> str: ...
    @property
    def port(self) -> int: ...
    @property
    def admin_port(self) -> int: ...
    @property
    def linger_seconds(self) -> float: ...
    @property
    def drain_seconds(self) -> float: ...


def prepare_process() -> None:
    """Set up logging, and the limits and garbage collection that a busy server needs."""
    handler = logging.StreamHandler(standard_error())
    form = "%(asctime)s %(levelname)s %(message)s"
    logging.basicConfig(level=logging.INFO, format=form, handlers=[handler])
    # Each request holds two sockets, and containers often start with a limit of 1024.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A full collection would otherwise pause every stream to walk the imported modules.
    gc.freeze()


def stop_signal() -> asyncio.Event:
    """An event that SIGTERM and SIGINT set."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


async def serve_ports(
    stop: asyncio.Event,
    settings: PortSettings,
    server: Server,
    requests: RunningRequests,
    admin_app: web.Application,
    duties: Iterable[Duty],
) -> None:
    """Serve clients and the admin port until `stop` is set, then drain.

    A duty that crashes ends the program, which must not go on with stale pods or withdrawn keys.
    """
    admin = web.AppRunner(admin_app, access_log=None, shutdown_timeout=1)
    host = settings.host or None
    async with AsyncExitStack() as stack:
        await admin.setup()
        stack.push_async_callback(admin.cleanup)
        port = await asyncio.get_running_loop().create_server(
            server.accept, host, settings.port, backlog=4096
        )
        stack.push_async_callback(server.close)
        stack.callback(port.close)
        await web.TCPSite(admin, host, settings.admin_port).start()
        log.info("Listening for clients on port %d", settings.port)
        async with asyncio.TaskGroup() as tasks:
            all_duties = (*duties, server.close_idle_clients, keep_returning_memory)
            running = [tasks.create_task(duty()) for duty in all_duties]
            await stop.wait()
            server.stopping = True
            await requests.drain(port, settings.linger_seconds, settings.drain_seconds)
            for task in running:
                task.cancel()
