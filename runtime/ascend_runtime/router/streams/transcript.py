"""Join the streams of a request's submissions into the one stream that its client sees."""

from abc import ABC, abstractmethod
from collections import defaultdict

from ascend_runtime.http.errors import CallError
from ascend_runtime.kube import Object
from ascend_runtime.router.errors import RecomputeRequestedError
from ascend_runtime.router.protocol.answers import is_handed_back, parse_answer
from ascend_runtime.router.protocol.inference import Inference

# A choice's index, then the way to a value that grows from event to event.
Channel = tuple[int | str, ...]

_DONE = b"[DONE]"


class Transcript(ABC):
    """Remembers enough of a stream to resume it on another engine."""

    # Whether events have token ids that the client did not ask for.
    hides_ids = False

    def __init__(self, inference: Inference) -> None:
        # What engines are asked, unless the stream is continued.
        self.request = inference
        self.tokens = 0
        self.done = False
        # Whether the next event may come through `record_text` instead of `feed`.
        self.allows_plain_text = False
        # The `id` and `created` of the first event.
        self._identity: Object = {}
        self._sent_text: defaultdict[Channel, bytearray] = defaultdict(bytearray)
        self._resubmitted = False
        self._begun: set[int] = set()
        self._finished: set[int] = set()
        self._partial = b""
        # The answer's end is held until `[DONE]`, so that a failure leaves something to resume.
        self._ending: list[Object] = []

    def begin_again(self) -> None:
        """Prepare for the stream of another submission."""
        self._resubmitted, self.allows_plain_text = True, False
        self._partial = b""
        self._ending.clear()
        self._begun.clear()
        self._finished.clear()

    def feed(self, data: bytes, output: list[Object]) -> None:
        """Append the client's chunks to `output`, which stays valid if this raises."""
        events = (self._partial + data).split(b"\n\n")
        self._partial = events.pop()
        for event in events:
            if not event.startswith(b"data:"):
                continue
            if len(event) < 14 and event[5:].strip() == _DONE:
                self._check_finished()
                self._end(self._ending, output)
                self.done = True
                return
            chunk = parse_answer(event[5:])
            if not self._identity:
                self._identity = {key: chunk[key] for key in ("id", "created") if key in chunk}
            elif self._resubmitted:
                chunk.update(self._identity)
            if choices := chunk.get("choices"):
                for choice in choices:
                    self._begun.add(choice.get("index", 0))
                    if choice.get("finish_reason") and not is_handed_back(choice):
                        self._finished.add(choice.get("index", 0))
            else:
                self._check_finished()
            if self._finished and len(self._finished) >= self.request.choices:
                self._ending.append(chunk)
            else:
                self._take(chunk, output)
        self.allows_plain_text = not (self._resubmitted or self._finished or self._partial)

    def _check_finished(self) -> None:
        if self._begun - self._finished:
            raise CallError("its stream ended without a finish_reason")
        if len(self._finished) < self.request.choices:
            # vLLM sends no event for a completion that is handed back before its first token.
            raise RecomputeRequestedError

    def _end(self, chunks: list[Object], output: list[Object]) -> None:
        for chunk in chunks:
            self._take(chunk, output)

    @abstractmethod
    def counts(self) -> Object:
        """The tokens counted so far, for a stream that brings no usage or ends early."""

    @abstractmethod
    def _take(self, chunk: Object, output: list[Object]) -> None: ...

    @abstractmethod
    def record_text(self, field: str, texts: list[bytes], token_ids: list[bytes]) -> None:
        """Note what `feed` would have noted of events with these texts and lists of ids."""
