"""One request's way through prefill and decode, with its retries and resubmissions."""

import logging
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.answers import check_whole, failure_of, hand_over_of, parse_answer
from ascend_runtime.router.balance import Balancer, Claim, suspect
from ascend_runtime.router.bodies import Inference
from ascend_runtime.router.connection import Connection
from ascend_runtime.router.continuation import Continuation
from ascend_runtime.router.engines import Engines
from ascend_runtime.router.errors import (
    EngineError,
    EngineUnreachableError,
    HandedBackError,
    RequestError,
)
from ascend_runtime.router.fleet import Rank
from ascend_runtime.router.metrics import Metrics
from ascend_runtime.router.relay import Relay
from ascend_runtime.router.replay import Replay
from ascend_runtime.router.settings import Settings
from ascend_runtime.router.transcript import Transcript

DECODE_ALONE_HEADER = "X-AIS-Decode-Alone"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """What all exchanges share."""

    settings: Settings
    balancer: Balancer
    engines: Engines
    metrics: Metrics

    def record_failure(self, rank: Rank, error: EngineError) -> None:
        log.warning("A call to %s failed: %s", rank, error)
        self.metrics.engine_failures.labels(rank.role).inc()
        suspect(rank)


def _no_engine() -> RequestError:
    message = "No ready instances can serve this request. Retry, or check the service's status."
    return RequestError(503, "no_ready_engine", message)


def _engine_failed(rank: Rank) -> RequestError:
    message = f"Instance {rank.instance[0]} failed; the router's log has the cause. Retry."
    return RequestError(502, "engine_failed", message)


class Exchange:
    def __init__(
        self, backend: Backend, inference: Inference, headers: dict[str, str], relay: Relay
    ) -> None:
        self._backend = backend
        self._inference = inference
        self._headers = headers
        self._relay = relay
        self._failed: list[Rank] = []
        self._claims: list[Claim] = []
        self._transcript: Transcript | None = None
        self._sent_from_this_call = False
        self._calling: Rank

    async def run(self) -> None:
        recomputes = 0
        while True:
            try:
                return await self._submit()
            except EngineError as error:
                self._note_failure(error)
            except HandedBackError:
                recomputes += 1
                if recomputes > self._backend.settings.max_recomputes:
                    message = (
                        f"Decode ran out of KV cache for this request {recomputes} times. "
                        "Retry under less load, or add decode replicas."
                    )
                    raise RequestError(503, "kv_cache_exhausted", message) from None
                self._backend.metrics.recomputes.inc()
            finally:
                while self._claims:
                    self._claims.pop().release()

    def _note_failure(self, error: EngineError) -> None:
        """Raises unless the request may be tried again."""
        self._backend.record_failure(self._calling, error)
        self._failed.append(self._calling)
        if self._sent_from_this_call or len(self._failed) >= self._backend.settings.attempts:
            raise _engine_failed(self._calling) from None

    async def _submit(self) -> None:
        self._sent_from_this_call = False
        prefill, decode = self._claim_ranks()
        inference = self._inference
        if self._transcript and self._relay.started:
            inference = await self._transcript.resubmit(partial(self._detokenize, decode.rank))
        elif inference.streamed:
            self._transcript = (Continuation if inference.continuable else Replay)(inference)

        hand_over: Object = {}
        if prefill:
            with closing(await self._call(prefill.rank, inference.for_prefill())) as reply:
                hand_over = hand_over_of(await reply.read_all())
            prefill.lighten_to(0)
            if not inference.streamed:
                self._relay.leave_queue()
        body = inference.for_decode(hand_over)
        with closing(await self._call_decode(decode, body, bool(prefill))) as reply:
            if self._transcript:
                await self._relay_stream(reply, self._transcript, prefill, decode)
                return
            answer = await reply.read_all()
        check_whole(answer)
        await self._relay.send_whole(answer)

    def _claim_ranks(self) -> tuple[Claim | None, Claim]:
        """Decode is claimed before prefill runs, so that it cannot finish draining meanwhile."""
        balancer, prompt = self._backend.balancer, self._inference.prompt
        prefill = decode = None
        if reason := self._inference.why_decode_alone:
            decode = balancer.claim_decode(self._failed, prompt)
            if decode and decode.rank.pairing and DECODE_ALONE_HEADER not in self._relay.headers:
                self._relay.headers[DECODE_ALONE_HEADER] = reason
                self._backend.metrics.decode_alone.labels(reason).inc()
        elif path := balancer.claim_path(prompt, self._failed):
            prefill, decode = path
        if decode is None:
            raise _no_engine()
        self._claims = [prefill, decode] if prefill else [decode]
        return prefill, decode

    async def _call_decode(self, decode: Claim, body: bytes, has_hand_over: bool) -> Connection:
        while True:
            try:
                return await self._call(decode.rank, body)
            except EngineUnreachableError as error:
                # The KV is untouched, and prefill would hold it for minutes if nobody pulled it.
                tried = [*self._failed, decode.rank]
                if not has_hand_over or not self._backend.balancer.move(decode, tried):
                    raise
                self._note_failure(error)

    async def _detokenize(self, rank: Rank, token_ids: list[int]) -> str:
        body = orjson.dumps({"tokens": token_ids})
        with closing(await self._call(rank, body, "/detokenize")) as reply:
            text: str = parse_answer(await reply.read_all())["prompt"]
        return text

    async def _call(self, rank: Rank, body: bytes, path: str | None = None) -> Connection:
        self._calling = rank
        path = path or self._inference.path
        reply = await self._backend.engines.call(rank, "POST", path, self._headers, body)
        if reply.status != 200:
            with closing(reply):
                raise failure_of(reply.status, await reply.read_all())
        return reply

    async def _relay_stream(
        self, reply: Connection, transcript: Transcript, prefill: Claim | None, decode: Claim
    ) -> None:
        relay = self._relay
        events: list[bytes] = []
        waiting = True
        while not transcript.done:
            data = await reply.read_some()
            if not data:
                raise EngineError("its stream ended without [DONE]")
            try:
                transcript.feed(data, events)
            except (EngineError, HandedBackError, RequestError):
                # The transcript counts these as sent. Before the first byte it is begun anew.
                if events and relay.started:
                    self._sent_from_this_call = True
                    await relay.send_events(b"".join(events))
                raise
            # A chat's opening event comes even if the KV pull fails, so it waits for a token.
            if not events or not (transcript.tokens or transcript.done):
                continue
            if waiting:
                waiting, self._sent_from_this_call = False, True
                decode.lighten_to(1)
                if prefill:
                    prefill.release()
            await relay.send_events(b"".join(events), last=transcript.done)
            events.clear()
        reply.release()
        relay.record_pace(transcript.tokens // self._inference.choices)


async def list_models(backend: Backend) -> bytes:
    failed: list[Rank] = []
    while len(failed) < backend.settings.attempts:
        claim = backend.balancer.claim_decode(failed)
        if claim is None:
            raise _no_engine()
        try:
            with closing(await backend.engines.call(claim.rank, "GET", "/v1/models", {})) as reply:
                answer = await reply.read_all()
            if reply.status != 200:
                raise failure_of(reply.status, answer)
            return answer
        except EngineError as error:
            backend.record_failure(claim.rank, error)
            failed.append(claim.rank)
        finally:
            claim.release()
    raise _engine_failed(failed[-1])
