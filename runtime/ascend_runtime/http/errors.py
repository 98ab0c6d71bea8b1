"""The ways in which a request, or one call to a server, can fail."""

from typing import Any


class RequestError(Exception):
    """Ends a request, with a message for its client. Each dialect gives it its own form."""

    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        param: str | None = None,
        *,
        retry_seconds: int = 1,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param
        self.retry_seconds = retry_seconds

    def header_lines(self) -> bytes:
        """The headers that go with the status."""
        if self.status in (429, 502, 503):
            return b"Retry-After: %d\r\n" % self.retry_seconds
        return b"WWW-Authenticate: Bearer\r\n" if self.status == 401 else b""

    def in_openai_form(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        report = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": report}


class CallError(Exception):
    """One server failed; another may succeed."""


class UnreachableError(CallError):
    """The server certainly never saw the request."""


class SilenceError(CallError):
    """The server kept its connection open, but sent nothing for too long."""
