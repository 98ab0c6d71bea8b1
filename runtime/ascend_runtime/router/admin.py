"""The port for probes, Prometheus and draining engine pods."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_runtime.guard.key import HEADER, EngineKey
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.telemetry.metrics import Metrics

_NOT_SYNCED = "The first pod list has not arrived.\n"
_DRAIN_QUERY = "/instances/{instance}/{epoch}"
# The kubelet and Prometheus have no key, and neither have the launchers of 0.1.0.
_OPEN_ROUTES = ("/metrics", "/ready", _DRAIN_QUERY)


def _has_key(request: web.Request, key: EngineKey | None) -> bool:
    given = request.headers.get(HEADER, "").encode(errors="surrogateescape")
    return key is None or key.accepts(given)


def _require(key: EngineKey | None) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        route = request.match_info.route.resource
        if not ((route and route.canonical in _OPEN_ROUTES) or _has_key(request, key)):
            raise web.HTTPUnauthorized(text=f"Give the engines' key in header {HEADER}.\n")
        return await handler(request)

    return check


def admin_app(
    fleet: Fleet, metrics: Metrics, is_stopping: Callable[[], bool], engine_key: EngineKey | None
) -> web.Application:
    """Build the application that answers on the admin port. A new route needs the engines' key."""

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
        routable, requests = fleet.drain_state(key)
        if (routable or requests) and not _has_key(request, engine_key):
            # A launcher without the key asks again after any error, and needs only the last answer.
            raise web.HTTPUnauthorized(reason="Not drained")
        return web.json_response({"routable": routable, "requests": requests})

    app = web.Application(middlewares=[_require(engine_key)])
    app.router.add_get("/metrics", export)
    app.router.add_get("/ready", ready)
    app.router.add_get(_DRAIN_QUERY, instance)
    return app
