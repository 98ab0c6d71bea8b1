"""The headers by which a request can be followed from one program to the next."""

import os
import re
from collections.abc import Iterator

from ascend_runtime.http.errors import RequestError

_REQUEST_ID = re.compile(rb"[ -~]{1,512}")
_TRACE_HEADERS = (b"traceparent", b"tracestate")
_TRACE_VALUE = re.compile(rb"[\t -~]{1,16384}")


def _random_ids() -> Iterator[str]:
    while True:
        yield from os.urandom(4096).hex(" ", 16).split()


_NEW_IDS = _random_ids()


def request_id_of(headers: dict[bytes, bytes]) -> str:
    """The client's `X-Request-Id` if that is valid, or else a new one."""
    given = headers.get(b"x-request-id")
    return given.decode() if given and _REQUEST_ID.fullmatch(given) else next(_NEW_IDS)


def lines_to_forward(headers: dict[bytes, bytes], request_id: str) -> bytes:
    """The header lines for the next server. Raises if the client's own id was not taken."""
    if (given := headers.get(b"x-request-id")) and given != request_id.encode():
        message = "Keep header X-Request-Id to 512 printable ASCII characters."
        raise RequestError(400, "invalid_header", message)
    lines = b"X-Request-Id: %b\r\n" % request_id.encode()
    for name in _TRACE_HEADERS:
        # As W3C Trace Context asks, a bad value is dropped and fails nothing.
        if name in headers and _TRACE_VALUE.fullmatch(headers[name]):
            lines += b"%b: %b\r\n" % (name, headers[name])
    return lines
