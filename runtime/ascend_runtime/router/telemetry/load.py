"""What the router tells the operator's scaler. Reading it changes nothing."""

import asyncio
import time
from collections import Counter, deque
from contextlib import suppress
from typing import Final

import msgspec

from ascend_runtime.kube import Object
from ascend_runtime.router.fleet.ranks import Fleet, Rank

LOAD_PATH: Final = "/load"
LONGEST_WAIT_SECONDS: Final = 240
_KEPT_SIZES, _KEPT_PERIODS = 64, 16384


class Totals(msgspec.Struct, rename="camel"):
    """Sums since the router started. Prompts and answers count when they end."""

    # The work that was asked for, in units of one prompt and its answer. It includes what found no
    # room, here or in a gateway. It falls by one when a request turns out to be invalid.
    arrivals: int = 0
    prompts: int = 0
    prompt_tokens: int = 0
    answers: int = 0
    tokens: int = 0
    token_seconds: float = 0
    held_token_steps: float = 0
    held_token_seconds: float = 0


class LoadReport(msgspec.Struct, rename="camel"):
    """Times are Unix seconds, so that the periods of several routers can be joined."""

    now: float
    totals: Totals
    # All that have needed an engine, if only to tokenise. Each keeps the service awake.
    requests: int
    in_flight: int
    last_arrival: float
    # The uncached tokens of the latest prompts.
    prompt_sizes: list[int]
    # A rank's address, and from when to when it had a prompt of this router's.
    busy: list[tuple[str, float, float]]
    decode_ranks: int
    cache_tokens: int | None
    # By instance, the tokens that it holds or owes for this router.
    work: dict[str, int]


class LoadMeter:
    """Counts the requests that have a valid key and need an engine."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._totals = fleet, Totals()
        self._requests = self._in_flight = 0
        self._last_arrival = 0.0
        self._sizes: deque[int] = deque(maxlen=_KEPT_SIZES)
        self._busy: deque[tuple[str, float, float]] = deque(maxlen=_KEPT_PERIODS)
        # It is there only while the scaler waits for a request.
        self._arrived: asyncio.Event | None = None

    def begin_request(self) -> None:
        self._requests += 1
        self._in_flight += 1
        self._last_arrival = time.time()
        if self._arrived is not None:
            self._arrived.set()
            self._arrived = None

    def end_request(self) -> None:
        self._in_flight -= 1

    def add_arrivals(self, count: int) -> None:
        self._totals.arrivals += count

    def prompt(self, rank: Rank, sent_at: float, uncached_tokens: int) -> None:
        """Note a prompt that a rank has just computed."""
        self._totals.prompts += 1
        self._totals.prompt_tokens += uncached_tokens
        self._sizes.append(uncached_tokens)
        self._busy.append((rank.address, sent_at, time.time()))

    def answer(self, began_at: float, usage: Object) -> None:
        """Note an answer that has just ended, whole or not."""
        if tokens := usage.get("completion_tokens"):
            totals, seconds = self._totals, max(0.0, time.time() - began_at)
            held = (usage.get("prompt_tokens") or 0) + tokens / 2
            totals.answers += 1
            totals.tokens += tokens
            totals.token_seconds += seconds
            totals.held_token_steps += held * tokens
            totals.held_token_seconds += held * seconds

    async def wait_for_request(self, requests: int, seconds: float) -> None:
        """Return once more than `requests` have come, or after `seconds`."""
        if self._requests == requests:
            self._arrived = self._arrived or asyncio.Event()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._arrived.wait(), min(seconds, LONGEST_WAIT_SECONDS))

    def report(self, since: float) -> LoadReport:
        """The state now, with the busy periods that ended after `since`."""
        decoders, work = self._fleet.routable_ranks("decode"), Counter[str]()
        for rank in self._fleet.by_address.values():
            work[rank.instance[0]] += sum(rank.own_load)
        return LoadReport(
            now=time.time(),
            totals=self._totals,
            requests=self._requests,
            in_flight=self._in_flight,
            last_arrival=self._last_arrival,
            prompt_sizes=list(self._sizes),
            busy=[period for period in self._busy if period[2] > since],
            decode_ranks=len(decoders),
            cache_tokens=min((r.cache_tokens for r in decoders if r.cache_tokens), default=None),
            work=work,
        )
