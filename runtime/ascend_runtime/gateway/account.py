"""One request's use of its tenant's limits, from the reservation to the usage that is counted."""

import asyncio
import math
import time

from ascend_runtime.gateway.calls import Call
from ascend_runtime.gateway.limits import headers
from ascend_runtime.gateway.limits.counts import WINDOW_SECONDS
from ascend_runtime.gateway.limits.limiter import Limiter, Reservation
from ascend_runtime.gateway.response import Response
from ascend_runtime.gateway.services import Service
from ascend_runtime.gateway.tenants import Tenant
from ascend_runtime.gateway.usage import StreamMeter, Usage
from ascend_runtime.http.errors import RequestError

# A stream that outgrows its reservation takes this many tokens more, or 1% of a small limit.
_MORE_TOKENS = 256
_FIRST_TOKENS_PER_SECOND = 50


class Account:
    """Its owner always calls `close`."""

    def __init__(self, limiter: Limiter, tenant: Tenant, call: Call, response: Response) -> None:
        self._tenant, self._call, self._response = tenant, call, response
        limits, habits = tenant.limits, tenant.habits
        self._reservation = Reservation(limiter, tenant.name, limits) if any(limits) else None
        self._prompt = habits.prompt_tokens(call.prompt_bytes)
        self._output = call.choices * (call.max_tokens or habits.answer_tokens(limits.tokens))
        # The service that is working on the request, and since when.
        self._service: Service | None = None
        self._sent_at = 0.0
        self._meter: StreamMeter | None = None

    async def admit(self) -> None:
        """Reserve the most that the request is likely to use, or raise the refusal."""
        if self._reservation is None:
            return
        response, limit = self._response, self._tenant.limits.tokens
        if limit and self._call.max_tokens and self._output > limit:
            # Both vendors' clients obey this, and no wait would help.
            response.header_lines += b"x-should-retry: false\r\n"
            message = (
                f"The request asks for up to {self._output} tokens, and tenant {self._tenant.name} "
                f"may use {limit} in a minute. Lower `max_tokens`, or split the request."
            )
            raise RequestError(429, "request_too_large", message, retry_seconds=WINDOW_SECONDS)
        standing = await self._reservation.take(self._prompt + self._output if limit else 0)
        is_anthropic = (response.record.route or "").startswith("/v1/messages")
        response.header_lines += headers.rate_limit_headers(standing, anthropic=is_anthropic)
        if standing.exceeded:
            raise headers.refusal(self._tenant.name, standing)

    def note_call(self, service: Service | None) -> None:
        """The request is with this service from now on. None if the last one did not serve it."""
        self._service, self._sent_at = service, time.monotonic()

    def note_stream(self, meter: StreamMeter) -> None:
        self._meter = meter

    @property
    def events_allowed(self) -> float:
        """How many events of the stream the reservation covers."""
        if self._call.max_tokens or not self._tenant.limits.tokens:
            return math.inf
        return self._output / self._tokens_per_event

    async def reserve_more(self) -> None:
        """Cover the stream's events so far and some more, as soon as the limit has room."""
        step = min(_MORE_TOKENS, self._hundredth_of_limit)
        await self._reserve(self._streamed_tokens - self._output + step)

    async def cover(self, usage: Usage | None) -> None:
        """Wait until the limit has room for an unstreamed answer that outgrew its reservation."""
        began = time.monotonic()
        while self._tenant.limits.tokens and usage and usage.completion > self._output:
            # Small parts take room as it comes, so that new requests cannot keep overtaking.
            await self._reserve(min(usage.completion - self._output, self._hundredth_of_limit))
        # The wait says nothing of the service's pace.
        self._sent_at += time.monotonic() - began

    async def _reserve(self, tokens: int) -> None:
        while self._reservation and (standing := await self._reservation.take(tokens)).exceeded:
            # A refund may make room before the minute does.
            await asyncio.sleep(min(standing.retry_seconds, 1))
        self._output += tokens

    @property
    def _hundredth_of_limit(self) -> int:
        return math.ceil(self._tenant.limits.tokens / 100)

    async def settle(self, usage: Usage | None) -> None:
        """Count a complete answer, before its client has it and can send the next request."""
        record = self._response.record
        if usage and self._service:
            record.usage = usage
            self._learn(usage, self._service)
        if telling := self.close():
            await asyncio.shield(telling)

    def close(self) -> asyncio.Task[None] | None:
        """End the reservation. What a service did for a request that ended early is estimated."""
        record = self._response.record
        service, has_tokens = self._service, self._prompt or self._output
        # A router may hold a request for minutes while its service has no engine.
        if not record.usage and has_tokens and service and (self._meter or service.config.is_ready):
            record.usage, record.is_estimate = self._estimate(service), True
        used = record.usage.prompt + record.usage.completion if record.usage else 0
        return self._reservation.settle(used) if self._reservation else None

    @property
    def _tokens_per_event(self) -> float:
        """Speculative decoding puts several tokens in one."""
        return max(self._service.tokens_per_event.get(1), 1) if self._service else 1

    @property
    def _streamed_tokens(self) -> int:
        return math.ceil(self._meter.events * self._tokens_per_event) if self._meter else 0

    def _estimate(self, service: Service) -> Usage:
        call = self._call
        if call.is_stream:
            completion = self._streamed_tokens
        else:
            pace = service.tokens_per_second.get(_FIRST_TOKENS_PER_SECOND)
            completion = math.ceil(pace * (time.monotonic() - self._sent_at)) * call.choices
        if call.max_tokens or not call.is_stream:
            completion = min(completion, self._output)
        told = (self._meter and self._meter.usage) or Usage()
        return Usage(told.prompt or self._prompt, told.cached, max(completion, told.completion))

    def _learn(self, usage: Usage, service: Service) -> None:
        call, habits = self._call, self._tenant.habits
        if call.prompt_bytes and not call.has_media:
            habits.tokens_per_byte.add(usage.prompt, call.prompt_bytes)
        if call.choices and usage.completion:
            seconds = time.monotonic() - self._sent_at
            service.tokens_per_second.add(usage.completion / call.choices, seconds)
            if not call.max_tokens:
                habits.tokens_per_answer.add(usage.completion, call.choices)
            if self._meter:
                service.tokens_per_event.add(usage.completion, self._meter.events)
