"""Failures, in the shape that OpenAI clients expect."""

import orjson
from aiohttp import web

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class RequestError(Exception):
    """Ends a request, with a message for its client."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = orjson.dumps(
            {"error": {"message": message, "type": kind, "param": param, "code": code}}
        )

    def response(self) -> web.Response:
        return web.Response(
            status=self.status,
            body=self.body,
            content_type="application/json",
            headers=_HEADERS.get(self.status),
        )


class EngineRefusalError(RequestError):
    """An engine's own verdict on the request, which any other engine would repeat."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status, "engine_refused", body[:500].decode(errors="replace"))
        try:
            answer = orjson.loads(body)
        except orjson.JSONDecodeError:
            return
        if isinstance(answer, dict) and "error" in answer:
            self.body = body


class EngineError(Exception):
    """One engine failed; another may succeed."""


class EngineUnreachableError(EngineError):
    """The engine certainly never saw the request."""


class HandedBackError(Exception):
    """Decode ran out of KV cache and dropped the request, for it to be submitted again."""
