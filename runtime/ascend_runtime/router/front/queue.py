"""How many requests and bodies a router holds at once, and the queue of those that wait."""

import asyncio
from dataclasses import dataclass

from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.settings import Settings, limit_field


@dataclass(eq=False)
class Reservation:
    """One request's share of the router."""

    body_bytes: int
    is_held: bool = False


class Capacity:
    """Grants reservations in order of arrival."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._requests = self._bytes = 0
        self._waiting: dict[Reservation, asyncio.Event] = {}

    async def enter(self, reservation: Reservation) -> None:
        """Wait for room, for up to `queueSeconds`. The caller always calls `leave`."""
        if not self._waiting and self._fits(reservation):
            return self._hold(reservation)
        settings = self._settings
        if not settings.queue_seconds:
            raise self._refusal()
        if len(self._waiting) >= settings.max_queued:
            message = (
                f"{settings.max_queued} requests are waiting already. "
                f"Retry shortly, or raise {limit_field('max_queued')}."
            )
            raise RequestError(429, "queue_full", message)
        admitted = self._waiting[reservation] = asyncio.Event()
        try:
            async with asyncio.timeout(settings.queue_seconds):
                await admitted.wait()
        except TimeoutError:
            if not reservation.is_held:
                raise self._refusal() from None

    def grow(self, reservation: Reservation, body_bytes: int) -> None:
        """Count more of a body whose length was not declared."""
        if body_bytes > reservation.body_bytes:
            self._bytes += body_bytes - reservation.body_bytes
            reservation.body_bytes = body_bytes
            if self._bytes > self._settings.max_buffered_bytes:
                raise self._too_many_bytes()

    def leave(self, reservation: Reservation) -> None:
        self._waiting.pop(reservation, None)
        if reservation.is_held:
            reservation.is_held = False
            self._requests -= 1
            self._bytes -= reservation.body_bytes
        while self._waiting and self._fits(first := next(iter(self._waiting))):
            self._hold(first)
            self._waiting.pop(first).set()

    def _fits(self, reservation: Reservation) -> bool:
        return (
            self._requests < self._settings.max_requests
            and self._bytes + reservation.body_bytes <= self._settings.max_buffered_bytes
        )

    def _hold(self, reservation: Reservation) -> None:
        reservation.is_held = True
        self._requests += 1
        self._bytes += reservation.body_bytes

    def _refusal(self) -> RequestError:
        if self._requests < self._settings.max_requests:
            return self._too_many_bytes()
        message = f"The router is at its limit of {self._settings.max_requests} requests."
        return RequestError(429, "too_many_requests", message + _advice("max_requests"))

    def _too_many_bytes(self) -> RequestError:
        message = f"The router holds its limit of {self._settings.max_buffered_bytes} body bytes."
        return RequestError(429, "too_many_bytes", message + _advice("max_buffered_bytes"))


def _advice(setting: str) -> str:
    return f" Retry shortly, or raise {limit_field(setting)} or {limit_field('queue_seconds')}."
