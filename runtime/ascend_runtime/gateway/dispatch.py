"""Choose a side for a request, wait for room there, and try again if it does not serve it."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field

from ascend_runtime.gateway.account import Account
from ascend_runtime.gateway.calls import Call
from ascend_runtime.gateway.fairness import Seat
from ascend_runtime.gateway.relay import StreamRelay, passed_headers, relay_whole
from ascend_runtime.gateway.response import Response
from ascend_runtime.gateway.services import Side, choose
from ascend_runtime.gateway.telemetry import Telemetry
from ascend_runtime.gateway.tenants import Tenant
from ascend_runtime.http.client import HttpClient
from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import CallError, RequestError
from ascend_runtime.router.protocol import gateway_headers
from ascend_runtime.router.routes import Route, RouteKind

_ATTEMPTS = 3
# A Service sends connections to a dead router until its endpoints have changed.
_RETRY_SECONDS = 0.25
# A router has no more of one request's choices under way.
_LARGEST_SEAT = 32

log = logging.getLogger(__name__)


@dataclass(slots=True)
class Dispatch:
    """One admitted request's way to an answer."""

    routers: HttpClient
    telemetry: Telemetry
    route: Route
    tenant: Tenant
    call: Call
    account: Account
    response: Response
    forwarded_headers: bytes
    # Is told of the memory that an answer takes.
    hold: Callable[[int], None]
    # How long it may still wait for room. None if it has no other tenant to take turns with.
    may_wait: float | None
    _failed: list[Side] = field(default_factory=list)
    _arrived_at: set[Side] = field(default_factory=set)

    async def run(self, sides: tuple[Side, ...]) -> None:
        record = self.response.record
        while not self.response.request.answered:
            side = choose(sides, self.call.conversation, self._failed)
            others = [other for other in sides if other != side and other not in self._failed]
            record.service = side.service.name
            try:
                await self._try(side, any(other.service.config.is_ready for other in others))
            except CallError as error:
                log.warning("A call to %s failed: %s", side.service.name, error)
                self.account.note_call(None)
                if len(self._failed) + 1 >= _ATTEMPTS:
                    message = "The model's service cannot be reached. Retry, or check its status."
                    raise RequestError(502, "service_failed", message) from None
                self._pass_over(side, 502)
                if not others:
                    await asyncio.sleep(_RETRY_SECONDS)

    async def _try(self, side: Side, has_alternative: bool) -> None:
        queue, tenant = side.service.queue, self.tenant
        seat = Seat(tenant.name, tenant.weight, min(max(self.call.choices, 1), _LARGEST_SEAT))
        if self.route.kind is RouteKind.ANY_RANK:
            return await self._call(side, None, has_alternative)
        if side not in self._arrived_at:
            self._arrived_at.add(side)
            side.service.untold_arrivals += 1
        granted = queue.enter(seat)
        try:
            if granted:
                await self._wait(granted)
            await self._call(side, seat, has_alternative)
        finally:
            queue.leave(seat)

    async def _wait(self, granted: asyncio.Event) -> None:
        record, began = self.response.record, time.monotonic()
        try:
            async with asyncio.timeout((self.may_wait or 0) - record.queue_seconds):
                await granted.wait()
        except TimeoutError:
            message = (
                "The model's service is full. Retry shortly, add instances to it, or raise the "
                "gateway's `limits.queueSeconds`."
            )
            raise RequestError(429, "service_full", message) from None
        finally:
            record.queue_seconds += time.monotonic() - began

    async def _call(self, side: Side, seat: Seat | None, has_alternative: bool) -> None:
        service, call, response = side.service, self.call, self.response
        endpoint = await service.endpoint()
        # Without its key, a gateway that anyone may call cannot open a service that has keys.
        headers = self.forwarded_headers + (service.key if self.tenant.name else b"")
        if seat:
            headers += service.tell_arrivals()
        if has_alternative:
            headers += gateway_headers.line(gateway_headers.HAS_ALTERNATIVE)
        self.account.note_call(service)
        reply = await self.routers.call(
            endpoint, self.route.path, call.body(side.served_name), headers, call.content_type
        )
        with closing(reply):
            if reply.status != 200 or gateway_headers.REFUSAL in reply.headers:
                self.account.note_call(None)
                await self._take_refusal(reply, side, seat, has_alternative)
            elif reply.headers.get(b"content-type", b"").startswith(b"text/event-stream"):
                await StreamRelay(reply, response, self.account, call.hides_usage).run()
            else:
                await relay_whole(reply, self.route.kind, response, self.account, self.hold)

    async def _take_refusal(
        self, reply: Connection, side: Side, seat: Seat | None, has_alternative: bool
    ) -> None:
        body = await reply.read_all()
        if reply.status == 401:
            # Passed on, it would tell the client that its own key is wrong.
            raise CallError("its router does not accept this gateway's key")
        if reply.status == 503 and has_alternative:
            return self._pass_over(side, 503)
        if gateway_headers.FULL in reply.headers and seat and self.may_wait is not None:
            return side.service.queue.note_refusal(seat)
        await self.account.settle(None)
        self.response.record.error = "service_refused"
        self.response.send(reply.status, passed_headers(reply), body)
        self.response.record.status = int(reply.headers.get(gateway_headers.REFUSAL, reply.status))

    def _pass_over(self, side: Side, status: int) -> None:
        """The side's metrics show the failure, though the client may never see it."""
        self._failed.append(side)
        # A side that this call has woken has not failed.
        if not (status == 503 and side.service.config.is_asleep):
            self.telemetry.count_call(self.response.record.model, side.service.name, status)
