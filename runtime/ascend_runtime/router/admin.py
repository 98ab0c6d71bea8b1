"""The port for probes, Prometheus, the scaler and draining engine pods."""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from ascend_runtime.guard.key import HEADER, EngineKey
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.telemetry.access_log import AccessLog
from ascend_runtime.router.telemetry.load import LOAD_PATH, LoadMeter
from ascend_runtime.router.telemetry.metrics import Metrics

_NOT_SYNCED = "The first pod list has not arrived.\n"
_DRAIN_QUERY = "/instances/{instance}/{epoch}"
# The kubelet, Prometheus and the operator have no key, and neither have the launchers of 0.1.0.
_OPEN_ROUTES = ("/metrics", "/ready", LOAD_PATH, _DRAIN_QUERY)


class _LoadQuery(msgspec.Struct):
    since: float = math.inf
    # While the router has had this many requests, it holds its answer for up to `wait` seconds.
    requests: int = -1
    wait: Annotated[float, msgspec.Meta(ge=0)] = 0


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
    fleet: Fleet,
    metrics: Metrics,
    access: AccessLog,
    load: LoadMeter,
    is_stopping: Callable[[], bool],
    engine_key: EngineKey | None,
) -> web.Application:
    """Build the application that answers on the admin port. A new route needs the engines' key."""

    async def export(_request: web.Request) -> web.Response:
        access.flush()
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

    async def report(request: web.Request) -> web.Response:
        try:
            asked = msgspec.convert(dict(request.query), _LoadQuery, strict=False)
        except msgspec.ValidationError as error:
            raise web.HTTPBadRequest(text=f"{error}\n") from None
        await load.wait_for_request(asked.requests, asked.wait)
        return web.json_response(body=msgspec.json.encode(load.report(asked.since)))

    app = web.Application(middlewares=[_require(engine_key)])
    app.router.add_get("/metrics", export)
    app.router.add_get(LOAD_PATH, report)
    app.router.add_get("/ready", ready)
    app.router.add_get(_DRAIN_QUERY, instance)
    return app
