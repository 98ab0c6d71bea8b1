"""Write to a client, in its dialect."""

import orjson

from ascend_runtime.gateway.telemetry import Record
from ascend_runtime.http.errors import RequestError
from ascend_runtime.http.server import Request
from ascend_runtime.router.dialects.openai import Dialect
from ascend_runtime.router.routes import Route

JSON_TYPE = b"Content-Type: application/json\r\n"


class Response:
    """One request's side towards its client."""

    def __init__(self, request: Request, route: Route | None, record: Record) -> None:
        self.request, self.record = request, record
        self.header_lines = b"X-Request-Id: %b\r\n" % record.request_id.encode()
        self._dialect = route.dialect if route else Dialect

    def send(self, status: int, header_lines: bytes, body: bytes) -> None:
        self.record.status = status
        self.request.respond(status, self.header_lines + header_lines, body)

    def send_error(self, error: RequestError) -> None:
        """End the response with an error: as its status if that is still open, or as an event."""
        self.record.status, self.record.error = error.status, error.code
        if self.request.answered:
            return None
        if self.request.started:
            # A new dialect would first begin the answer again.
            events = self._dialect().error_event(error)
            return self.request.stream(b"", events[max(events.find(b"event: error"), 0) :], True)
        headers = JSON_TYPE + error.header_lines()
        self.send(error.status, headers, orjson.dumps(self._dialect().error(error)))
