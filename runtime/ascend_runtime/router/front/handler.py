"""The port for clients: each request's route, key, place in the queue and body."""

import asyncio
import logging
from functools import partial

from ascend_runtime.http import tracing
from ascend_runtime.http.bodies import declared_size
from ascend_runtime.http.bulk import LARGE_BYTES, BulkScheduler
from ascend_runtime.http.draining import RunningRequests
from ascend_runtime.http.errors import RequestError
from ascend_runtime.http.server import Request
from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.openai import Dialect
from ascend_runtime.router.dispatch.fan_out import generate
from ascend_runtime.router.dispatch.one_rank import OneRankCall
from ascend_runtime.router.dispatch.response import Response
from ascend_runtime.router.dispatch.retries import Backend
from ascend_runtime.router.front.keys import ApiKeys
from ascend_runtime.router.front.media.inlining import MediaInliner
from ascend_runtime.router.front.media.parts import references
from ascend_runtime.router.front.queue import Capacity, Reservation
from ascend_runtime.router.protocol import gateway_headers
from ascend_runtime.router.protocol.forms import parse_form
from ascend_runtime.router.protocol.json_body import parse_object, to_json
from ascend_runtime.router.protocol.requests import inference_of, refuse_transfer_fields
from ascend_runtime.router.routes import HEALTH, LISTING, ROUTES, Route, RouteKind
from ascend_runtime.router.settings import limit_field
from ascend_runtime.router.telemetry.access_log import AccessLog, Record

_HEALTH = HEALTH.encode()

log = logging.getLogger(__name__)


class RequestHandler:
    """Handles each request from its headers to its line in the access log."""

    def __init__(
        self,
        backend: Backend,
        keys: ApiKeys,
        media: MediaInliner,
        bulk: BulkScheduler,
        access: AccessLog,
    ) -> None:
        self._backend, self._settings = backend, backend.settings
        self._keys, self._media, self._bulk, self._access = keys, media, bulk, access
        self._capacity = capacity = Capacity(backend.settings)
        backend.metrics.queued_requests.set_function(lambda: len(capacity.queued))
        backend.metrics.held_bytes.labels("bodies").set_function(lambda: capacity.body_bytes)
        backend.metrics.held_bytes.labels("answers").set_function(lambda: capacity.answer_bytes)
        self.running = RunningRequests()

    async def handle(self, request: Request) -> None:
        if request.path == _HEALTH and request.method == b"GET":
            return request.respond(200, b"", b"")
        route, metrics = ROUTES.get(request.path), self._backend.metrics
        record = Record(route.path if route else None, tracing.request_id_of(request.headers))
        id_line = b"X-Request-Id: %b\r\n" % record.request_id.encode()
        response = Response(
            request, route.dialect() if route else Dialect(), record, metrics, id_line
        )
        self.running.tasks.add(task := asyncio.current_task())
        try:
            response.forwarded_headers = tracing.lines_to_forward(
                request.headers, record.request_id
            )
            await self._answer(route, response)
            record.status = 200
        except RequestError as error:
            response.send_error(error)
        except asyncio.CancelledError:
            if request.client.has_stalled:
                record.status, record.error = 408, "client_stalled"
            elif request.answered and not request.client.is_behind:
                # The client left between the answer's last byte and the end of this task.
                record.status = 200
            elif self.running.are_interrupted:
                message = "The router stopped before the answer was complete. Retry."
                response.send_error(RequestError(503, "router_stopped", message))
        except Exception:
            log.exception("The router failed on request %s", record.request_id)
            response.send_error(
                RequestError(500, "router_failed", "The router failed; see its log.")
            )
        finally:
            self.running.tasks.remove(task)
            self._access.add(record)

    async def _answer(self, route: Route | None, response: Response) -> None:
        request = response.request
        if route is None or route.method != request.method:
            status, code = (405, "method_not_allowed") if route else (404, "unknown_route")
            raise RequestError(status, code, f"This service answers only {LISTING}.")
        is_gateway = self._keys.check(request.headers)
        waking = self._backend.waking
        if route.method == b"GET":
            if waking.is_asleep:
                return response.send_answer(waking.models())
            return await self._run(route, response)
        load = self._backend.load
        load.begin_request()
        if needs_model := route.kind is not RouteKind.ANY_RANK:
            load.add_arrivals(gateway_headers.arrivals_in(request.headers) if is_gateway else 1)
        try:
            await self._run(route, response)
        except RequestError as error:
            if error.status in (429, 503) and waking.is_asleep:
                raise waking.refusal() from None
            if needs_model and error.status < 500 and error.status != 429:
                # No number of instances would serve it.
                load.add_arrivals(-1)
            raise
        finally:
            load.end_request()

    async def _run(self, route: Route, response: Response) -> None:
        request = response.request
        declared_bytes = declared_size(request.headers)
        self._check_size(declared_bytes or len(request.body))
        held = self._capacity.arrive(declared_bytes)
        response.count_answer = partial(self._capacity.count_answer, held)
        if route.kind is not RouteKind.ANY_RANK:
            response.enter_queue()
        try:
            if not (request.complete and self._capacity.start_at_once(held, len(request.body))):
                await self._read_body(request, held, declared_bytes)
                await self._capacity.start(held)
                response.record.queue_seconds = held.waited_seconds
            if len(request.body) >= LARGE_BYTES:
                await self._bulk.wait()
            await self._dispatch(route, response, held)
            if request.client.is_behind:
                response.leave_queue()
                await request.client.catch_up()
        finally:
            response.leave_queue()
            self._capacity.leave(held)

    async def _dispatch(self, route: Route, response: Response, held: Reservation) -> None:
        """No variable here keeps the parsed body, which is larger than the one that was sent."""
        backend, request, path = self._backend, response.request, route.engine_path or route.path
        if route.kind is RouteKind.GENERATION:
            inference = inference_of(
                path, await self._take_json(path, response, held), self._settings.max_choices
            )
            await generate(backend, response, inference)
        elif route.kind is RouteKind.AUDIO:
            form = await parse_form(request.headers.get(b"content-type", b""), request.body)
            request.body, response.record.model = bytearray(), form.model
            call = OneRankCall(backend, response, path, form.pieces, form.content_type)
            await call.run("audio", generates=True)
        else:
            body = (
                [to_json(await self._take_json(path, response, held))]
                if route.method == b"POST"
                else []
            )
            computes = "pooling" if route.kind is RouteKind.POOLING else None
            await OneRankCall(backend, response, path, body).run(computes)

    async def _take_json(self, path: str, response: Response, held: Reservation) -> Object:
        raw, response.request.body = response.request.body, bytearray()
        body = parse_object(raw)
        if isinstance(model := body.get("model"), str):
            response.record.model = model
        refuse_transfer_fields(body)
        body = response.dialect.request(body)
        if media := references(path, body):
            await self._media.inline(media, partial(self._capacity.count_media, held))
        return body

    async def _read_body(self, request: Request, reservation: Reservation, declared: int) -> None:
        async def make_room(received: int) -> int:
            self._check_size(received)
            most = received if request.complete else declared or self._settings.max_body_bytes
            return await self._capacity.make_room(reservation, most, received)

        try:
            await request.read_body(make_room)
        except TimeoutError:
            message = (
                f"Send the whole body within {self._settings.client_timeout_seconds:g} seconds and "
                f"without a long pause, or raise {limit_field('client_timeout_seconds')}."
            )
            raise RequestError(408, "body_timeout", message) from None
        await make_room(len(request.body))

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            message = (
                f"The body is over {self._settings.max_body_bytes} bytes. "
                f"Send less, or raise {limit_field('max_body_bytes')}."
            )
            raise RequestError(413, "body_too_large", message)
