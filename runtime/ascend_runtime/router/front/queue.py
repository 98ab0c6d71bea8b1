"""How many requests and bytes a router holds at once, and the queue of those that wait.

A request first gets room for its body, piece by piece as that arrives, and then a turn to run.
So a client that declares a large body and sends none takes nothing from the others.
"""

import asyncio
import time
from bisect import insort
from contextlib import suppress
from itertools import count
from operator import attrgetter

import msgspec

from ascend_runtime.http.bulk import LARGE_BYTES
from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.protocol import gateway_headers
from ascend_runtime.router.settings import Settings, limit_field

# Where requests can wait, room is set aside this far beyond what has arrived. Otherwise a burst
# would fill the router with the beginnings of bodies, none of which could run.
_AHEAD_FACTOR, _MOST_AHEAD_BYTES = 64, 2**20

# A body that would take more than this part of all the room is itself the reason for its refusal.
_LARGE_SHARE = 1 / 64

_by_arrival = attrgetter("arrival")


class _FullError(RequestError):
    """Any other request would be refused too, so a gateway may hold this one and send it again."""

    def header_lines(self) -> bytes:
        return super().header_lines() + gateway_headers.line(gateway_headers.FULL)


class Reservation(msgspec.Struct, eq=False):
    """One request's share of the router."""

    arrival: int
    body_bytes: int = 0
    answer_bytes: int = 0
    is_running: bool = False
    waited_seconds: float = 0
    # While it waits: the room that its body needs, and what tells it to go on.
    wanted_bytes: int = 0
    granted: asyncio.Event | None = None


class Capacity:
    """Gives out room and turns in order of arrival."""

    def __init__(self, settings: Settings) -> None:
        self.body_bytes = self.answer_bytes = 0
        # Those that have had to wait, and do not run yet.
        self.queued: set[Reservation] = set()
        self._settings, self._most_bytes = settings, settings.max_buffered_bytes
        self._arrivals = count()
        self._running = 0
        self._for_room: list[Reservation] = []
        self._for_turn: list[Reservation] = []
        # What the unfinished bodies in `_for_room` hold. If only they are in the way, none would
        # ever make room, so one of them may go beyond the limit.
        self._stuck_bytes = 0
        self._may_overdraw: Reservation | None = None

    def arrive(self, declared_bytes: int) -> Reservation:
        """Refuse at once what has no room and cannot wait. The caller always calls `leave`."""
        if not self._settings.queue_seconds:
            if self._running >= self._settings.max_requests:
                raise self._too_many_requests()
            if self.body_bytes + declared_bytes > self._most_bytes:
                raise self._no_room_for_body(declared_bytes)
        return Reservation(next(self._arrivals))

    def start_at_once(self, held: Reservation, body_bytes: int) -> bool:
        """Give a whole body its room and its turn, unless any request would have to wait."""
        is_full = self.queued or self._running >= self._settings.max_requests
        if is_full or self.body_bytes + body_bytes > self._most_bytes:
            return False
        self.body_bytes += body_bytes
        self._running += 1
        held.body_bytes, held.is_running = body_bytes, True
        return True

    async def make_room(self, held: Reservation, most_bytes: int, received: int) -> int:
        """Count the bytes of a body that has at most `most_bytes`. Returns how far it may grow."""
        if received < held.body_bytes <= most_bytes:
            return held.body_bytes
        if not self._settings.queue_seconds:
            room = self._most_bytes - self.body_bytes + held.body_bytes
            if received > room:
                raise self._no_room_for_body(received)
            self._resize(held, min(2 * received, received + LARGE_BYTES * 4, most_bytes, room))
            return held.body_bytes
        ahead = min(received * _AHEAD_FACTOR, _MOST_AHEAD_BYTES)
        held.wanted_bytes = min(received + ahead, most_bytes, self._most_bytes)
        is_next = not self._for_room or held.arrival < self._for_room[0].arrival
        needs_no_more = held.wanted_bytes <= held.body_bytes or held is self._may_overdraw
        if needs_no_more or (is_next and self._fits(held)):
            self._resize(held, held.wanted_bytes)
            self._grant()
        elif not await self._wait(held, self._for_room):
            raise self._no_room_for_body(held.wanted_bytes)
        return held.body_bytes

    async def start(self, held: Reservation) -> None:
        """Wait for a turn to run."""
        if not self._for_turn and self._running < self._settings.max_requests:
            self._start(held)
        elif not await self._wait(held, self._for_turn):
            raise self._too_many_requests()

    def count_media(self, held: Reservation, more_bytes: int) -> None:
        """Count media that joins a running request's body."""
        self._resize(held, held.body_bytes + more_bytes)
        if self.body_bytes > self._most_bytes:
            raise self._too_many_bytes("body")

    def count_answer(self, held: Reservation, more_bytes: int) -> None:
        """Count more of an unstreamed answer. A small one is never refused for others' sake."""
        held.answer_bytes += more_bytes
        self.answer_bytes += more_bytes
        is_large = more_bytes > 0 and held.answer_bytes >= LARGE_BYTES
        if is_large and held.answer_bytes > self._most_bytes:
            message = (
                f"The answer is over {self._most_bytes} bytes. Stream it, ask for fewer choices "
                f"or logprobs, or raise {limit_field('max_buffered_bytes')}."
            )
            raise RequestError(400, "answer_too_large", message)
        if is_large and self.answer_bytes > self._most_bytes:
            raise self._too_many_bytes("answer")

    def leave(self, held: Reservation) -> None:
        if held.is_running:
            self._running -= 1
        self.answer_bytes -= held.answer_bytes
        self.body_bytes -= held.body_bytes
        if self.queued:
            self.queued.discard(held)
            self._grant()

    async def _wait(self, held: Reservation, line: list[Reservation]) -> bool:
        """Wait in a line for what is left of `queueSeconds`, and say whether that sufficed."""
        settings, began = self._settings, time.monotonic()
        if held.waited_seconds >= settings.queue_seconds:
            return False
        if held not in self.queued and len(self.queued) >= settings.max_queued:
            message = (
                f"{settings.max_queued} requests are waiting already. "
                f"Retry shortly, or raise {limit_field('max_queued')}."
            )
            raise _FullError(429, "queue_full", message)
        self.queued.add(held)
        granted = held.granted = asyncio.Event()
        insort(line, held, key=_by_arrival)
        if line is self._for_room:
            self._stuck_bytes += held.body_bytes
        try:
            self._grant()
            with suppress(TimeoutError):
                async with asyncio.timeout(settings.queue_seconds - held.waited_seconds):
                    await granted.wait()
        finally:
            held.waited_seconds += time.monotonic() - began
            if not granted.is_set():
                self._take_out(held, line)
        return granted.is_set()

    def _grant(self) -> None:
        while self._for_room:
            first = self._for_room[0]
            if not self._fits(first):
                needed = self.body_bytes - self._stuck_bytes + first.wanted_bytes
                if max(needed, self.body_bytes) > self._most_bytes:
                    break
                self._may_overdraw = first
            self._take_out(first, self._for_room).set()
            self._resize(first, first.wanted_bytes)
        while self._for_turn and self._running < self._settings.max_requests:
            first = self._for_turn[0]
            self._take_out(first, self._for_turn).set()
            self._start(first)

    def _take_out(self, held: Reservation, line: list[Reservation]) -> asyncio.Event:
        line.remove(held)
        if line is self._for_room:
            self._stuck_bytes -= held.body_bytes
        assert held.granted
        return held.granted

    def _fits(self, held: Reservation) -> bool:
        return self.body_bytes - held.body_bytes + held.wanted_bytes <= self._most_bytes

    def _resize(self, held: Reservation, body_bytes: int) -> None:
        self.body_bytes += body_bytes - held.body_bytes
        held.body_bytes = body_bytes

    def _start(self, held: Reservation) -> None:
        self.queued.discard(held)
        held.is_running = True
        self._running += 1

    def _too_many_requests(self) -> RequestError:
        message = f"The router is at its limit of {self._settings.max_requests} requests."
        return _FullError(429, "too_many_requests", message + _advice("max_requests"))

    def _no_room_for_body(self, size: int) -> RequestError:
        is_large = size > self._most_bytes * _LARGE_SHARE
        return self._too_many_bytes("body", RequestError if is_large else _FullError)

    def _too_many_bytes(self, kind: str, error: type[RequestError] = RequestError) -> RequestError:
        message = f"The router holds its limit of {self._most_bytes} {kind} bytes."
        return error(429, "too_many_bytes", message + _advice("max_buffered_bytes"))


def _advice(setting: str) -> str:
    return f" Retry shortly, or raise {limit_field(setting)} or {limit_field('queue_seconds')}."
