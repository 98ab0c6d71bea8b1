"""The port for clients: routes, the API key and limits."""

import asyncio
import hmac
import logging
import re
import secrets
from collections.abc import Awaitable
from typing import TypeVar

from aiohttp import web

from ascend_runtime.router.bodies import CHAT, COMPLETIONS, parse_inference
from ascend_runtime.router.errors import RequestError
from ascend_runtime.router.exchange import Backend, Exchange, list_models
from ascend_runtime.router.relay import ClientGoneError, Relay

_MODELS, _HEALTH = "/v1/models", "/health"
_METHODS = {CHAT: "POST", COMPLETIONS: "POST", _MODELS: "GET", _HEALTH: "GET"}
_ROUTES = ", ".join(f"{method} {path}" for path, method in _METHODS.items())
_FORWARDED_HEADERS = ("X-Request-Id", "traceparent", "tracestate")
_PLAIN_HEADER_VALUE = re.compile(r"[ -~]{1,512}")

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


def _forwarded_headers(request: web.BaseRequest) -> dict[str, str]:
    headers = {}
    for name in _FORWARDED_HEADERS:
        if value := request.headers.get(name):
            if not _PLAIN_HEADER_VALUE.fullmatch(value):
                message = f"Keep header {name} to 512 printable ASCII characters."
                raise RequestError(400, "invalid_header", message)
            headers[name] = value
    if "X-Request-Id" not in headers:
        headers["X-Request-Id"] = secrets.token_hex(16)
    return headers


class PublicPort:
    def __init__(self, backend: Backend) -> None:
        self.stopping = False
        self._backend = backend
        self._settings = backend.settings
        self._running: set[asyncio.Timeout] = set()
        self._buffered_bytes = 0

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == _HEALTH and request.method == "GET":
            return web.Response()
        status = 499
        try:
            response, status = await self._answer(request)
        except RequestError as error:
            response, status = error.response(), error.status
        except ClientGoneError as error:
            response, status = web.Response(status=error.status), error.status
        finally:
            self._backend.metrics.requests.labels(status).inc()
        if self.stopping:
            response.force_close()
        return response

    async def _answer(self, request: web.BaseRequest) -> tuple[web.StreamResponse, int]:
        method = _METHODS.get(request.path)
        if method != request.method:
            status, code = (405, "method_not_allowed") if method else (404, "unknown_route")
            raise RequestError(status, code, f"This service answers only {_ROUTES}.")
        self._check_key(request)
        if len(self._running) >= self._settings.max_requests:
            message = f"The router is at its limit of {self._settings.max_requests} requests."
            raise RequestError(429, "too_many_requests", f"{message} Retry shortly.")
        if request.path == _MODELS:
            models = await self._run(list_models(self._backend))
            return web.Response(body=models, content_type="application/json"), 200

        headers = _forwarded_headers(request)
        relay = Relay(request, self._backend.metrics, self._settings.client_timeout_seconds)
        relay.headers["X-Request-Id"] = headers["X-Request-Id"]
        if self.stopping:
            # The client's next request then goes to another router.
            relay.response.force_close()
        try:
            await self._run(self._infer(request, headers, relay))
        except RequestError as error:
            if relay.started:
                await relay.send_events(b"data: %b\n\n" % error.body, last=True)
                return relay.response, error.status
            response = error.response()
            response.headers.update(relay.headers)
            return response, error.status
        finally:
            relay.leave_queue()
        return relay.response, 200

    async def _run(self, work: Awaitable[_Result]) -> _Result:
        """Count the work as running, and let `interrupt_all` end it with an error."""
        deadline = asyncio.timeout(None)
        self._running.add(deadline)
        try:
            async with deadline:
                return await work
        except (RequestError, ClientGoneError):
            raise
        except Exception:
            if deadline.expired():
                message = "The router stopped before the answer was complete. Retry."
                raise RequestError(503, "router_stopped", message) from None
            log.exception("The router failed on a request")
            raise RequestError(500, "router_failed", "The router failed; see its log.") from None
        finally:
            self._running.remove(deadline)

    def _check_key(self, request: web.BaseRequest) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given, wanted = (
            key.encode(errors="surrogateescape") for key in (token, self._settings.api_key)
        )
        if not hmac.compare_digest(given, wanted) or scheme.lower() != "bearer":
            message = "Send this service's API key in the header `Authorization: Bearer <key>`."
            raise RequestError(401, "invalid_api_key", message)

    async def _infer(self, request: web.BaseRequest, headers: dict[str, str], relay: Relay) -> None:
        raw = await self._read_body(request)
        size = len(raw)
        try:
            inference = parse_inference(request.path, raw)
            del raw
            await Exchange(self._backend, inference, headers, relay).run()
        finally:
            self._buffered_bytes -= size

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        """Read the body. Its size stays in `_buffered_bytes`, for the caller to take off."""
        self._check_size(request.content_length or 0)
        if request.headers.get("Content-Encoding", "identity") != "identity":
            message = "Send the body uncompressed, without a Content-Encoding header."
            raise RequestError(415, "unsupported_encoding", message)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        parts, size = [], 0
        seconds = self._settings.client_timeout_seconds
        deadline = asyncio.get_running_loop().time() + seconds
        try:
            while not request.content.at_eof():
                if request.content.is_eof():
                    part = request.content.read_nowait()
                else:
                    async with asyncio.timeout_at(deadline):
                        part = await request.content.readany()
                parts.append(part)
                size += len(part)
                self._buffered_bytes += len(part)
                self._check_size(size)
                if self._buffered_bytes > self._settings.max_buffered_bytes:
                    message = "The router holds as many request bodies as it may. Retry shortly."
                    raise RequestError(429, "too_many_bytes", message)
        except BaseException as error:
            self._buffered_bytes -= size
            if isinstance(error, TimeoutError):
                message = f"Send the whole body within {seconds:g} seconds."
                raise RequestError(408, "body_timeout", message) from None
            if isinstance(error, ConnectionError):
                raise ClientGoneError(499) from None
            raise
        return b"".join(parts)

    def _check_size(self, size: int) -> None:
        if size > self._settings.max_body_bytes:
            message = (
                f"The body is over {self._settings.max_body_bytes} bytes. "
                "Send less, or raise the router's --max-body-bytes."
            )
            raise RequestError(413, "body_too_large", message)

    def interrupt_all(self) -> None:
        for deadline in self._running:
            log.warning("The time for draining is over: ending a request with an error")
            deadline.reschedule(0)

    async def wait_until_idle(self) -> None:
        while self._running:
            await asyncio.sleep(0.02)
