"""The port for clients: each request's route, tenant, body and model."""

import asyncio
import logging

import orjson

from ascend_runtime.gateway.account import Account
from ascend_runtime.gateway.buffer import BodyBuffer, Holding
from ascend_runtime.gateway.calls import Call, call_of_form, call_of_json
from ascend_runtime.gateway.catalog import Catalog
from ascend_runtime.gateway.config import Config
from ascend_runtime.gateway.dispatch import Dispatch
from ascend_runtime.gateway.limits.limiter import Limiter
from ascend_runtime.gateway.response import JSON_TYPE, Response
from ascend_runtime.gateway.telemetry import Record, Telemetry
from ascend_runtime.gateway.tenants import Tenant, Tenants
from ascend_runtime.http import tracing
from ascend_runtime.http.bodies import declared_size
from ascend_runtime.http.bulk import LARGE_BYTES, BulkScheduler
from ascend_runtime.http.client import HttpClient
from ascend_runtime.http.draining import RunningRequests
from ascend_runtime.http.errors import RequestError
from ascend_runtime.http.server import Request
from ascend_runtime.router.routes import HEALTH, LISTING, ROUTES, Route, RouteKind

_HEALTH = HEALTH.encode()

log = logging.getLogger(__name__)


class RequestHandler:
    """Handles each request from its headers to its line in the access log."""

    def __init__(
        self,
        tenants: Tenants,
        catalog: Catalog,
        limiter: Limiter,
        telemetry: Telemetry,
        routers: HttpClient,
        bulk: BulkScheduler,
    ) -> None:
        self._tenants, self._catalog, self._limiter = tenants, catalog, limiter
        self._telemetry, self._routers, self._bulk = telemetry, routers, bulk
        self._config, self._buffer = Config(), BodyBuffer()
        self.running = RunningRequests()

    def configure(self, config: Config) -> None:
        """Take a new configuration, all at once. Running requests end under the old one."""
        self._config = config
        self._tenants.configure(config.tenants)
        self._catalog.configure(config)
        self._limiter.replicas = config.replicas
        self._limiter.keep_only(config.tenants)
        self._telemetry.keep_only(config)
        self._buffer.limit = config.max_buffered_bytes
        self._buffer.is_shared = len(config.tenants) > 1

    async def handle(self, request: Request) -> None:
        if request.path == _HEALTH and request.method == b"GET":
            return request.respond(200, b"", b"")
        route = ROUTES.get(request.path)
        record = Record(route.path if route else None, tracing.request_id_of(request.headers))
        response = Response(request, route, record)
        self.running.tasks.add(task := asyncio.current_task())
        try:
            await self._answer(route, response)
        except RequestError as error:
            response.send_error(error)
        except asyncio.CancelledError:
            if request.client.has_stalled:
                record.status, record.error = 408, "client_stalled"
            elif self.running.are_interrupted:
                message = "The gateway stopped before the answer was complete. Retry."
                response.send_error(RequestError(503, "gateway_stopped", message))
        except Exception:
            log.exception("The gateway failed on request %s", record.request_id)
            message = "The gateway failed; see its log."
            response.send_error(RequestError(500, "gateway_failed", message))
        finally:
            self.running.tasks.remove(task)
            self._telemetry.add(record)

    async def _answer(self, route: Route | None, response: Response) -> None:
        request = response.request
        if route is None or route.method != request.method:
            status, code = (405, "method_not_allowed") if route else (404, "unknown_route")
            raise RequestError(status, code, f"This gateway answers only {LISTING}.")
        tenant = self._tenants.identify(request.headers)
        response.record.tenant = tenant.name
        if route.method == b"GET":
            return response.send(200, JSON_TYPE, orjson.dumps(self._catalog.listing(tenant)))
        holding = Holding(self._buffer, tenant.name)
        try:
            call = await self._read(route, request, tenant, holding)
            await self._serve(route, response, tenant, call, holding)
            await request.client.catch_up()
        finally:
            holding.release()

    async def _read(self, route: Route, request: Request, tenant: Tenant, holding: Holding) -> Call:
        declared, most = declared_size(request.headers), self._config.max_body_bytes

        async def make_room(received: int) -> int:
            if max(declared, received) > most:
                message = (
                    f"The body is over {most} bytes. "
                    "Send less, or raise the gateway's `limits.maxBodyBytes`."
                )
                raise RequestError(413, "body_too_large", message)
            return holding.fit(max(declared, received))

        try:
            await request.read_body(make_room)
        except TimeoutError:
            raise RequestError(408, "body_timeout", "Send the whole body, with no pause.") from None
        await make_room(len(request.body))
        if len(request.body) >= LARGE_BYTES:
            await self._bulk.wait()
        raw, request.body = request.body, bytearray()
        if route.kind is RouteKind.AUDIO:
            return await call_of_form(request.headers.get(b"content-type", b""), raw)
        return call_of_json(route, raw, tenant)

    async def _serve(
        self, route: Route, response: Response, tenant: Tenant, call: Call, holding: Holding
    ) -> None:
        record, config = response.record, self._config
        forwarded = tracing.lines_to_forward(response.request.headers, record.request_id)
        record.model, sides = self._catalog.find(tenant, call.model)
        if not sides:
            message = f"No service serves `{record.model}` now. See the gateway's status."
            raise RequestError(503, "no_service", message)
        account = Account(self._limiter, tenant, call, response)
        try:
            await account.admit()
            await Dispatch(
                self._routers,
                self._telemetry,
                route,
                tenant,
                call,
                account,
                response,
                forwarded,
                holding.add_answer,
                may_wait=config.queue_seconds if len(config.tenants) > 1 else None,
            ).run(sides)
        finally:
            account.close()
