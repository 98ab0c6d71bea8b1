"""Join the streams of a request's submissions into the one stream that its client sees."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.answers import is_handed_back, parse_answer
from ascend_runtime.router.bodies import Inference
from ascend_runtime.router.errors import EngineError, HandedBackError

Detokenize = Callable[[list[int]], Awaitable[str]]

_DONE = b"[DONE]"


class Transcript(ABC):
    def __init__(self, inference: Inference) -> None:
        self.tokens = 0
        self.done = False
        self._inference = inference
        # The `id` and `created` of the first event.
        self._identity: Object = {}
        self._resubmitted = False
        self._begun: set[int] = set()
        self._finished: set[int] = set()
        self._partial = b""

    async def resubmit(self, detokenize: Detokenize) -> Inference:
        """Prepare for another stream, and return the request that produces it."""
        self._resubmitted = True
        self._partial = b""
        self._begun.clear()
        return await self._next_request(detokenize)

    def feed(self, data: bytes, output: list[bytes]) -> None:
        """Append the client's events to `output`, which stays valid if this raises."""
        *events, self._partial = (self._partial + data).split(b"\n\n")
        for event in events:
            if not event.startswith(b"data:"):
                continue
            payload = event[5:]
            if len(payload) < 9 and payload.strip() == _DONE:
                self._check_finished()
                output.append(b"data: [DONE]\n\n")
                self.done = True
                return
            chunk = parse_answer(payload)
            if not chunk.get("choices"):
                self._check_finished()
            if not self._identity:
                self._identity = {key: chunk[key] for key in ("id", "created") if key in chunk}
            elif self._resubmitted:
                chunk.update(self._identity)
            self._take(chunk, output)

    def _check_finished(self) -> None:
        if self._begun - self._finished:
            raise EngineError("its stream ended without a finish_reason")
        if len(self._finished) < self._inference.choices:
            # vLLM sends no event for a completion that is handed back before its first token.
            raise HandedBackError

    def _is_handed_back(self, choice: Object) -> bool:
        """Also tracks which choices have begun and finished."""
        index = choice.get("index", 0)
        self._begun.add(index)
        if choice.get("finish_reason"):
            if is_handed_back(choice):
                return True
            self._finished.add(index)
        return False

    @abstractmethod
    async def _next_request(self, detokenize: Detokenize) -> Inference: ...

    @abstractmethod
    def _take(self, chunk: Object, output: list[bytes]) -> None: ...


def event_of(chunk: Object) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(chunk)
