"""Find ranks for a request, call them, and try again when they fail."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from ascend_runtime.http.client import JSON, HttpClient
from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import CallError, RequestError, SilenceError, UnreachableError
from ascend_runtime.router.dispatch.response import Response
from ascend_runtime.router.errors import EngineRefusalError, RecomputeRequestedError
from ascend_runtime.router.fleet.balancer import Balancer, Claim, suspect
from ascend_runtime.router.fleet.probes import Prober
from ascend_runtime.router.fleet.ranks import MIXED_WEIGHTS, Fleet, Rank
from ascend_runtime.router.fleet.waking import Waking
from ascend_runtime.router.protocol import gateway_headers
from ascend_runtime.router.protocol.answers import failure_of
from ascend_runtime.router.protocol.prefix import NO_PREFIX, Prefix
from ascend_runtime.router.settings import Settings, limit_field
from ascend_runtime.router.telemetry.load import LoadMeter
from ascend_runtime.router.telemetry.metrics import Metrics

_Result = TypeVar("_Result")

# A dead engine's pod stays ready for a few seconds. A request that may wait tries it this often.
_RETRY_SECONDS = 0.5
_OTHER_WEIGHTS = "weights-differ"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """What all requests share."""

    settings: Settings
    fleet: Fleet
    balancer: Balancer
    engines: HttpClient
    prober: Prober
    metrics: Metrics
    load: LoadMeter
    waking: Waking


class _NoEngineError(Exception):
    """No routable ranks can serve the request now."""


class _OtherWeightsError(Exception):
    """The claimed ranks have turned out not to pair. The balancer now knows it."""


class Retries(msgspec.Struct, eq=False):
    """The ranks, failures and waiting time of one answer."""

    _backend: Backend
    _response: Response
    # Set once the client has part of the answer. From then on, a retry is a move.
    has_output: bool = False
    # Set once a rank may have failed on a prefix that the KV pool lists but has lost.
    must_miss_cache: bool = False
    _failed: list[Rank] = []
    _claims: list[Claim] = []
    _attempts: int = 0
    _moves: int = 0
    _recomputes: int = 0
    _most_wait: float = 0
    _may_wait: float = 0
    _calling: Rank | None = None

    def __post_init__(self) -> None:
        waking = self._backend.waking
        self._most_wait = self._backend.settings.queue_seconds or (
            waking.wait_seconds if waking.is_asleep else 0
        )
        self._may_wait = self._most_wait - self._response.record.queue_seconds

    async def run(self, submit: Callable[[], Awaitable[_Result]]) -> _Result:
        """Call `submit` until it succeeds, or a limit is reached. It claims its own ranks."""
        while True:
            pause = 0.0
            try:
                return await submit()
            except _NoEngineError:
                if self._may_wait <= 0 or self._can_go_elsewhere:
                    raise self._no_engine() from None
                pause = self._may_wait
            except CallError as error:
                pause = self._note_failure(error)
            except RecomputeRequestedError:
                self._note_recompute()
            except _OtherWeightsError:
                continue
            finally:
                while self._claims:
                    self._claims.pop().release()
            if pause:
                await self._wait_for_change(min(pause, self._may_wait))

    def claim_path(self, prefix: Prefix) -> tuple[Claim | None, Claim]:
        """Claim prefill, if the service has it, and decode, which then cannot finish draining."""
        path = self._backend.balancer.claim_path(prefix, self._failed, self._response.record.model)
        if path is None and self._backend.fleet.has_mixed_weights:
            return None, self.claim_alone(_OTHER_WEIGHTS, False, prefix)
        if path is None:
            raise _NoEngineError
        self._claims += filter(None, path)
        return path

    async def check_weights(self, prefill: Rank, decode: Rank) -> None:
        """Ask ranks that the prober has yet to hear from, and begin again if they do not pair."""
        for rank in (prefill, decode):
            if rank.owes_fingerprint:
                with closing(await self.call(rank, "/metrics")) as reply:
                    self._backend.fleet.note_fingerprint(rank, reply.headers)
        if not prefill.pairs_with(decode):
            raise _OtherWeightsError

    def claim_any(self) -> Claim:
        """Claim a rank for a call that runs no model."""
        return self._claim_one(self._ranks("decode") or self._ranks("prefill"))

    def claim_alone(self, reason: str, only_prompts: bool, prefix: Prefix = NO_PREFIX) -> Claim:
        """Claim a rank that can serve the whole request, with no KV transfer.

        Prefill never takes a decode step, and decode computes a prompt only if it is able to.
        """
        decoders = self._ranks("decode")
        if serving_both := [rank for rank in decoders if rank.pairing is None]:
            return self._claim_one(serving_both, prefix)
        # A rank whose traits are not known yet might not survive the request.
        obstacles = {rank: rank.traits.obstacle_to(reason) for rank in decoders if rank.traits}
        able = [rank for rank, obstacle in obstacles.items() if not obstacle]
        if obstacles and not able and reason == _OTHER_WEIGHTS:
            raise RequestError(503, "weights_differ", MIXED_WEIGHTS)
        if obstacles and not able and not only_prompts:
            message = (
                f"This request ({reason}) cannot go through prefill, and decode cannot serve it "
                f"alone with `{next(iter(obstacles.values()))}`. Change that setting in "
                "`decode.args`, or use a service without a prefill role."
            )
            raise RequestError(400, "needs_decode_alone", message)
        claim = self._claim_one((only_prompts and self._ranks("prefill")) or able, prefix)
        if self._response.add_header(f"X-AIS-{claim.rank.role.title()}-Alone", reason):
            self._backend.metrics.served_alone[claim.rank.role].labels(reason).inc()
        return claim

    async def check_reachable(self, rank: Rank) -> None:
        """Try a rank that has just failed, before prefill computes and holds a cache for it."""
        self._calling = rank
        (await self._backend.engines.connect(rank)).abort()

    async def call(
        self, rank: Rank, path: str, body: Sequence[bytes] = (), content_type: bytes = JSON
    ) -> Connection:
        """Call a rank, and raise unless its status is 200. The caller reads, then closes."""
        self._calling = rank
        self._response.record.note_call(rank)
        headers = self._response.forwarded_headers
        reply = await self._backend.engines.call(rank, path, body, headers, content_type)
        if reply.status != 200:
            with closing(reply):
                failure = failure_of(reply.status, await reply.read_all())
            # An unknown model's 404 has an error report, and an unknown route's has none.
            if (
                isinstance(failure, EngineRefusalError)
                and reply.status == 404
                and not failure.report
            ):
                message = f"This service's model does not serve {self._response.record.route}."
                raise RequestError(404, "unsupported_route", message)
            raise failure
        return reply

    async def fetch(self, rank: Rank, path: str, body: Sequence[bytes] = ()) -> bytes:
        reply = await self.call(rank, path, body)
        try:
            return await reply.read_all()
        finally:
            reply.close()

    async def call_decode(self, decode: Claim, path: str, body: Sequence[bytes]) -> Connection:
        """Call decode with a KV transfer, or any rank in its place that can pull the same KV."""
        while True:
            try:
                return await self.call(decode.rank, path, body)
            except UnreachableError as error:
                # The KV is untouched, and prefill would hold it for minutes if nobody pulled it.
                tried = [*self._failed, decode.rank]
                if not self._backend.balancer.move(decode, tried, self._response.record.model):
                    raise
                self._note_failure(error)

    @property
    def _can_go_elsewhere(self) -> bool:
        request = self._response.request
        return gateway_headers.HAS_ALTERNATIVE in request.headers and not request.started

    def _ranks(self, role: str) -> list[Rank]:
        ranks = self._backend.fleet.routable_ranks(role)
        return self._backend.balancer.serving(ranks, self._response.record.model)

    def _claim_one(self, ranks: list[Rank], prefix: Prefix = NO_PREFIX) -> Claim:
        if not ranks:
            raise _NoEngineError
        claim = self._backend.balancer.claim_one(ranks, self._failed, prefix)
        self._claims.append(claim)
        return claim

    def _note_failure(self, error: CallError) -> float:
        """Raise unless the request may be tried again. Returns the seconds to wait before that."""
        rank, settings = self._calling, self._backend.settings
        assert rank is not None
        log.warning("A call to %s failed: %s", rank, error)
        self._backend.metrics.engine_failures.labels(rank.role, rank.revision).inc()
        suspect(rank)
        if rank.traits and rank.traits.fails_on_lost_prefix:
            self.must_miss_cache |= not isinstance(error, UnreachableError)
        is_repeat = rank in self._failed
        if not is_repeat:
            self._failed.append(rank)
        if isinstance(error, UnreachableError):
            self._backend.prober.note_unreachable(rank, error)
            # No engine has seen the request, so looking for one that is alive costs no attempt.
            if not is_repeat and self._backend.balancer.has_reachable_path(
                self._response.record.model
            ):
                return 0
            if self._may_wait > 0:
                return _RETRY_SECONDS if is_repeat else 0
        elif self.has_output and rank.role != "prefill":
            if self._moves >= settings.max_moves:
                raise self._engine_failed(rank, error, "max_moves") from None
            self._moves += 1
            self._response.record.moves += 1
            self._backend.metrics.moves.inc()
            self._attempts, self._may_wait = 0, self._most_wait
            return 0
        self._attempts += 1
        if self._attempts >= settings.attempts:
            raise self._engine_failed(rank, error, "attempts") from None
        return 0

    def _note_recompute(self) -> None:
        self._recomputes += 1
        if self._recomputes > self._backend.settings.max_recomputes:
            message = (
                f"Decode ran out of KV cache for this request {self._recomputes} times. Retry "
                f"under less load, add decode replicas, or raise {limit_field('max_recomputes')}."
            )
            raise RequestError(503, "kv_cache_exhausted", message) from None
        self._response.record.recomputes += 1
        self._backend.metrics.recomputes.inc()

    async def _wait_for_change(self, seconds: float) -> None:
        began = time.monotonic()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._backend.fleet.changed.wait()
        waited = time.monotonic() - began
        self._may_wait -= waited
        self._response.record.queue_seconds = max(
            self._response.record.queue_seconds, self._most_wait - self._may_wait
        )

    def _engine_failed(self, rank: Rank, error: CallError, setting: str) -> RequestError:
        what = error if isinstance(error, SilenceError) else "the router's log has the cause"
        message = (
            f"Instance {rank.instance[0]} failed: {what}. "
            f"The request has reached {limit_field(setting)}. Retry."
        )
        return RequestError(502, "engine_failed", message)

    def _no_engine(self) -> RequestError:
        message = (
            "No ready instances can serve this request. Retry, check the service's status, "
            f"or let requests wait with {limit_field('queue_seconds')}."
        )
        return RequestError(503, "no_ready_engine", message)
