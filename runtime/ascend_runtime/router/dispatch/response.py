"""Write an answer to its client, in the client's dialect, and time it."""

import time
from collections.abc import Callable
from typing import Protocol, TypeVar

import msgspec
import orjson

from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import RequestError
from ascend_runtime.http.server import Request
from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.openai import Dialect
from ascend_runtime.router.protocol import gateway_headers, large_answers
from ascend_runtime.router.telemetry.access_log import Record
from ascend_runtime.router.telemetry.metrics import Metrics

_Parsed = TypeVar("_Parsed")

_JSON = b"Content-Type: application/json\r\n"
_EVENTS = (
    b"Content-Type: text/event-stream; charset=utf-8\r\n"
    b"Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n"
)


class Sink(Protocol):
    """Takes a stream's next chunks, in the form of vLLM's chat or completion API."""

    def __call__(self, chunks: list[Object], last: bool, /) -> None: ...


class Response(msgspec.Struct, eq=False):
    """One request's side towards its client."""

    request: Request
    dialect: Dialect
    record: Record
    _metrics: Metrics
    _headers: bytes
    # Header lines for each call to an engine.
    forwarded_headers: bytes = b""
    # Takes each change in the bytes of answers that are held, and raises beyond their limit.
    count_answer: Callable[[int], None] = lambda _bytes: None
    _queued: bool = False

    def add_header(self, name: str, value: str) -> bool:
        """Add a header to the response, and say whether it is new."""
        line = f"{name}: {value}\r\n".encode()
        is_new = line not in self._headers
        if is_new:
            self._headers += line
        return is_new

    def enter_queue(self) -> None:
        self._queued = True
        self._metrics.queue_depth += 1

    def leave_queue(self) -> None:
        if self._queued:
            self._queued = False
            self._metrics.queue_depth -= 1

    async def read_answer(
        self, reply: Connection, parse: Callable[[bytearray], _Parsed]
    ) -> _Parsed:
        """Read an unstreamed answer. Unless this raises, it is counted until the request ends."""
        body = bytearray()

        def take(data: bytes) -> None:
            body.extend(data)
            self.count_answer(len(data))

        try:
            if reply.is_complete:
                take(await reply.read_all())
            else:
                await reply.read_in_parts(take)
            return parse(body)
        except Exception:
            self.count_answer(-len(body))
            raise

    def send_answer(self, answer: Object) -> None:
        """Send an engine's unstreamed answer, translated."""
        if self.dialect.translates:
            large_answers.list_logprobs(answer)
            answer = self.dialect.answer(answer)
        self.request.respond(200, self._headers + _JSON, *large_answers.pieces(answer))

    def send_body(self, header_lines: bytes, *body: bytes | memoryview) -> None:
        self.request.respond(200, self._headers + header_lines, *body)

    def send_chunks(self, chunks: list[Object], last: bool) -> None:
        """Send the next chunks of a stream, translated. This is the outermost `Sink`."""
        events = self.dialect.events(chunks)
        if last:
            events += self.dialect.end()
        if self.request.started:
            return self.request.stream(b"", events, last)
        self.request.stream(self._headers + _EVENTS, events, last)
        record = self.record
        record.first_token = time.monotonic()
        self.leave_queue()
        histogram = self._metrics.time_to_first_token(record.revision, record.prefill_revision)
        histogram.observe(record.first_token - record.began)

    def send_error(self, error: RequestError) -> None:
        """End the response with an error: as its status if that is still open, or as an event."""
        self.record.status, self.record.error = error.status, error.code
        if self.request.answered:
            return None
        if self.request.started:
            return self.request.stream(b"", self.dialect.error_event(error), last=True)
        if self.dialect.reports_in_stream(error):
            refusal = gateway_headers.line(gateway_headers.REFUSAL, error.status)
            headers = self._headers + _EVENTS + refusal
            return self.request.stream(headers, self.dialect.error_event(error), last=True)
        headers = self._headers + _JSON + error.header_lines()
        self.request.respond(error.status, headers, orjson.dumps(self.dialect.error(error)))
