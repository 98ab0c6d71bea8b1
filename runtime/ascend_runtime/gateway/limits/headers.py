"""Tell a client where it stands, in the headers that its vendor's client and tools read."""

from datetime import UTC, datetime, timedelta

from ascend_runtime.gateway.limits.counts import WINDOW_SECONDS, Standing
from ascend_runtime.http.errors import RequestError

_REFUSALS = {
    "requests": "{0.requests} requests a minute",
    "tokens": "{0.tokens} tokens a minute, which counts what running requests may still use",
    "concurrency": "{0.concurrency} requests at once",
}


def rate_limit_headers(standing: Standing, *, anthropic: bool) -> bytes:
    """The header lines for the limits that the tenant has."""
    lines = []
    for name, limit, used in (
        ("requests", standing.limits.requests, standing.requests),
        ("tokens", standing.limits.tokens, standing.tokens),
    ):
        if not limit:
            continue
        seconds = standing.retry_seconds if standing.exceeded == name else WINDOW_SECONDS
        values: dict[str, object] = {"limit": limit, "remaining": max(limit - used, 0)}
        if anthropic:
            values["reset"] = f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y-%m-%dT%H:%M:%SZ}"
            lines += [f"anthropic-ratelimit-{name}-{of}: {v}\r\n" for of, v in values.items()]
        else:
            values["reset"] = f"{seconds}s"
            lines += [f"x-ratelimit-{of}-{name}: {v}\r\n" for of, v in values.items()]
    return "".join(lines).encode()


def refusal(tenant: str, standing: Standing) -> RequestError:
    """The error for a demand that a limit refused."""
    limit = _REFUSALS[standing.exceeded or "tokens"].format(standing.limits)
    message = f"Tenant {tenant} is at its limit of {limit}. Retry in {standing.retry_seconds} s."
    return RequestError(429, "rate_limit_exceeded", message, retry_seconds=standing.retry_seconds)
