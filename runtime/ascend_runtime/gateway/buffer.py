"""Bounds the memory of the requests that a gateway holds, so that no tenant can take it all."""

from collections import Counter
from dataclasses import dataclass, field

from ascend_runtime.http.bulk import LARGE_BYTES
from ascend_runtime.http.errors import RequestError

# What a request takes besides its body. It also bounds the number of those that wait.
_REQUEST_BYTES = 32 * 1024


@dataclass
class BodyBuffer:
    """The bytes that all requests hold."""

    limit: int = 0
    # Whether there are several tenants.
    is_shared: bool = False
    total: int = 0
    by_tenant: Counter[str] = field(default_factory=Counter)


class Holding:
    """One request's part of the buffer. Its owner always calls `release`."""

    def __init__(self, buffer: BodyBuffer, tenant: str) -> None:
        self._buffer, self._tenant, self._bytes = buffer, tenant, 0

    def fit(self, body_bytes: int) -> int:
        """Make room for a body of this size, or raise. Returns the size that now fits."""
        buffer, more = self._buffer, max(body_bytes, _REQUEST_BYTES) - self._bytes
        if more > 0:
            held, left = buffer.by_tenant[self._tenant], buffer.limit - buffer.total - more
            # A tenant takes at most half of what the others leave, unless it has one request.
            if left < 0 or (buffer.is_shared and held > self._bytes and held + more > left):
                message = (
                    "The gateway has no room for more of your requests. "
                    "Retry shortly, or raise its `limits.maxBufferedBytes`."
                )
                raise RequestError(429, "too_many_bytes", message)
            self._add(more)
        return self._bytes

    def add_answer(self, size: int) -> None:
        """Hold an answer until its client has it. A large one that does not fit is refused."""
        if size >= LARGE_BYTES:
            self.fit(self._bytes + size)
        else:
            self._add(size)

    def release(self) -> None:
        self._add(-self._bytes)
        if not self._buffer.by_tenant[self._tenant]:
            del self._buffer.by_tenant[self._tenant]

    def _add(self, size: int) -> None:
        self._bytes += size
        self._buffer.total += size
        self._buffer.by_tenant[self._tenant] += size
