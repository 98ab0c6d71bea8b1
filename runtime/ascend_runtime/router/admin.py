"""The port for probes, Prometheus and draining engine pods."""

from collections.abc import Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.telemetry.metrics import Metrics

_NOT_SYNCED = "The first pod list has not arrived.\n"


def admin_app(fleet: Fleet, metrics: Metrics, is_stopping: Callable[[], bool]) -> web.Application:
    """Build the application that answers on the admin port."""

    async def export(_request: web.Request) -> web.Response:
        headers = {"Content-Type": CONTENT_TYPE_LATEST}
        return web.Response(body=generate_latest(metrics.registry), headers=headers)

    async def ready(_request: web.Request) -> web.Response:
        if is_stopping():
            return web.Response(status=503, text="The router is stopping.\n")
        return web.Response() if fleet.synced else web.Response(status=503, text=_NOT_SYNCED)

    async def instance(request: web.Request) -> web.Response:
        if not fleet.synced:
            return web.Response(status=503, text=_NOT_SYNCED)
        key = request.match_info["instance"], request.match_info["epoch"]
        routable, requests = fleet.answer_drain_query(key)
        return web.json_response({"routable": routable, "requests": requests})

    app = web.Application()
    app.router.add_get("/metrics", export)
    app.router.add_get("/ready", ready)
    app.router.add_get("/instances/{instance}/{epoch}", instance)
    return app
