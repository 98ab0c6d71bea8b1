"""One request's way through prefill and decode, with its retries."""

import logging
from contextlib import closing
from dataclasses import dataclass

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.balance import Balancer, suspect
from ascend_runtime.router.bodies import Inference
from ascend_runtime.router.engines import Engines, Reply
from ascend_runtime.router.errors import (
    EngineError,
    EngineRefusalError,
    RequestError,
)
from ascend_runtime.router.fleet import Rank
from ascend_runtime.router.metrics import Metrics
from ascend_runtime.router.relay import Relay
from ascend_runtime.router.settings import Settings

DECODE_ALONE_HEADER = "X-AIS-Decode-Alone"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Backend:
    """What all exchanges share."""

    settings: Settings
    balancer: Balancer
    engines: Engines
    metrics: Metrics


class Exchange:
    def __init__(
        self, backend: Backend, inference: Inference, headers: dict[str, str], relay: Relay
    ) -> None:
        self._backend = backend
        self._inference = inference
        self._headers = headers
        self._relay = relay
        self._failed: list[Rank] = []

    async def run(self) -> None:
        recomputes = 0
        while not await self._attempt():
            recomputes += 1
            if recomputes > 8:
                raise RequestError(503, "kv_cache_exhausted", "Decode's KV cache stays full.")

    async def _attempt(self) -> bool:
        backend, inference = self._backend, self._inference
        prefill = None
        if reason := inference.why_decode_alone():
            decode = backend.balancer.claim_decode(self._failed)
            self._relay.headers[DECODE_ALONE_HEADER] = reason
            backend.metrics.decode_alone.labels(reason).inc()
        else:
            prefill, decode = backend.balancer.claim_path(
                inference.prompt_bytes(), self._failed
            ) or (None, None)
        if decode is None:
            raise RequestError(503, "no_ready_engine", "No engine is ready. Retry shortly.")
        rank = decode.rank
        try:
            hand_over: Object | None = None
            if prefill:
                rank = prefill.rank
                with closing(await self._call(rank, inference.for_prefill())) as reply:
                    hand_over = orjson.loads(await reply.read_all()).get("kv_transfer_params")
                if not hand_over:
                    raise EngineError("no hand-over")
                rank = decode.rank
            with closing(await self._call(rank, inference.for_decode(hand_over))) as reply:
                if not inference.streamed:
                    answer = await reply.read_all()
                    if b'"stop_reason":"recomputed"' in answer:
                        return False
                    await self._relay.send_whole(answer)
                    return True
                while data := await reply.read_some():
                    if prefill:
                        prefill.release()
                    if b'"stop_reason":"recomputed"' in data:
                        raise EngineError("recomputed")
                    await self._relay.send_events(data)
                await self._relay.send_events(b"", last=True)
                return True
        except EngineError as error:
            log.warning("%s failed: %s", rank, error)
            suspect(rank)
            self._failed.append(rank)
            if self._relay.response is not None or len(self._failed) >= backend.settings.attempts:
                raise RequestError(
                    502, "engine_failed", f"The {rank.role} engine failed."
                ) from None
            return False
        finally:
            decode.release()
            if prefill:
                prefill.release()

    async def _call(self, rank: Rank, body: bytes) -> Reply:
        reply = await self._backend.engines.call(
            rank, "POST", self._inference.path, self._headers, body
        )
        if reply.status == 200:
            return reply
        with closing(reply):
            answer = await reply.read_all()
        if reply.status < 500:
            raise EngineRefusalError(reply.status, answer)
        raise EngineError(f"status {reply.status}")


async def list_models(backend: Backend) -> bytes:
    failed: list[Rank] = []
    while len(failed) < backend.settings.attempts:
        claim = backend.balancer.claim_decode(failed)
        if claim is None:
            raise RequestError(503, "no_ready_engine", "No engine is ready. Retry shortly.")
        try:
            with closing(await backend.engines.call(claim.rank, "GET", "/v1/models", {})) as reply:
                if reply.status == 200:
                    return await reply.read_all()
        except EngineError as error:
            log.warning("%s failed: %s", claim.rank, error)
        finally:
            claim.release()
        failed.append(claim.rank)
    raise RequestError(502, "engine_failed", "The decode engine failed.")
