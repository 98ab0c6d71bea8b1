"""Resume a stream by moving the tokens sent so far into the prompt."""

import re
import zlib
from array import array
from collections.abc import Awaitable, Callable

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.errors import CannotContinueError, RecomputeRequestedError
from ascend_runtime.router.protocol.answers import RECOMPUTED
from ascend_runtime.router.protocol.inference import Inference
from ascend_runtime.router.protocol.usage import add_carried
from ascend_runtime.router.streams.replay import Replay
from ascend_runtime.router.streams.transcript import Transcript

Detokenize = Callable[[list[int]], Awaitable[str]]
FetchPromptIds = Callable[[], Awaitable[list[int]]]

_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')
# The ids of a longer prompt are not kept, but asked for again if the stream has to move.
_KEPT_BYTES = 32768
_CONTENT, _TEXT = (0, "content"), (0, "text")


class _PromptIds:
    """The prompt's token ids as an engine echoes them. They can be megabytes, and stay unparsed."""

    def __init__(self) -> None:
        self.complete = False
        # The latest ids. Of those before them, only the commas' count and a checksum are kept.
        self._latest = b""
        self._commas = self._checksum = 0

    @property
    def count(self) -> int:
        return self._commas + self._latest.count(b",") + 1

    @property
    def text(self) -> bytes | None:
        """All of the ids, unless they were too many to keep."""
        return None if self._commas else self._latest

    def add(self, part: bytes) -> None:
        self._latest += part
        if len(self._latest) > _KEPT_BYTES:
            self._commas, self._checksum, self._latest = self.count - 1, self._sum(), b""

    def equals(self, json_array: bytes) -> bool:
        return self.complete and self._sum() == zlib.crc32(memoryview(json_array)[1:-1])

    def _sum(self) -> int:
        return zlib.crc32(self._latest.replace(b" ", b""), self._checksum)


class Continuation(Transcript):
    """The transcript of one choice of plain text."""

    hides_ids = True

    def __init__(self, inference: Inference) -> None:
        super().__init__(inference.changed({"return_token_ids": True}))
        self._inference = inference
        self._prompt_ids: _PromptIds | None = None
        # Of the current submission.
        self._echo: _PromptIds | None = None
        self._submitted_ids: bytes | None = None
        self._output_ids = array("i")
        # Later tokens have shown no text, being half a character, say. They are generated again.
        self._shown = 0
        # The last of these came with text, but may still be half a character.
        self._doubtful = 0
        self._carried = self._reasoning_tokens = self._carried_reasoning = 0
        self._ids_missing = False
        # Whether the last text was reasoning, and whether a resubmission has yet to show any.
        self._was_reasoning = self._is_at_seam = False
        # The parser takes the rest of the answer for reasoning.
        self._is_all_content = False

    async def next_request(self, detokenize: Detokenize, fetch: FetchPromptIds) -> Inference:
        """The request for the rest of the stream."""
        echoed = self._prompt_ids
        if self._ids_missing or echoed is None or not echoed.complete:
            raise CannotContinueError("decode gave no token ids")
        if echoed.text is not None:
            prompt_ids = orjson.loads(b"[%b]" % echoed.text)
        elif not echoed.equals(orjson.dumps(prompt_ids := await fetch())):
            raise CannotContinueError("the prompt now has other tokens")
        del self._output_ids[self._shown :]
        # After a prompt that ends inside a character, vLLM emits the whole prompt as output.
        while self._doubtful and (await detokenize(self._output_ids.tolist())).endswith("\ufffd"):
            self._output_ids.pop()
            self._doubtful -= 1
            self._shown -= 1
        self._doubtful, self._echo, self._is_at_seam = 0, None, True
        self.tokens = self._carried = self._shown
        self._carried_reasoning = self._reasoning_tokens
        self._submitted_ids = orjson.dumps(prompt_ids + self._output_ids.tolist())
        return self.request.continued(self._submitted_ids, self._carried)

    def as_replay(self) -> Replay:
        """A transcript that generates the answer again, and checks it against what was sent."""
        return Replay.after(self._inference, self._identity, self._sent_text, self.tokens)

    def counts(self) -> Object:
        prompt_tokens = self._prompt_ids and self._prompt_ids.count
        return {"prompt_tokens": prompt_tokens, "completion_tokens": self.tokens}

    def feed(self, data: bytes, output: list[Object]) -> None:
        if self._echo is None or not self._echo.complete:
            data = self._cut_echo(data)
        Transcript.feed(self, data, output)

    def _cut_echo(self, data: bytes) -> bytes:
        """Take the prompt's ids out of the stream as they pass, and leave `null` in their place."""
        before = b""
        if self._echo is None:
            data, self._partial = self._partial + data, b""
            if not (found := _PROMPT_IDS.search(data)):
                return data
            before, data = data[: found.end() - 1] + b"null", data[found.end() :]
            self._echo = _PromptIds()
            if not self._resubmitted:
                self._prompt_ids = self._echo
        ids, bracket, after = data.partition(b"]")
        self._echo.add(ids)
        self._echo.complete = bool(bracket)
        return before + after

    def record_text(self, field: str, texts: list[bytes], token_ids: list[bytes]) -> None:
        ids = orjson.loads(b"[%b]" % b",".join(token_ids))
        self._output_ids.extend(ids)
        self.tokens += len(ids)
        self._shown, self._doubtful = len(self._output_ids), token_ids[-1].count(b",")
        self._sent_text[0, field] += b"".join(texts)
        self._was_reasoning = field == "reasoning"
        if field == "reasoning":
            self._reasoning_tokens += len(ids)

    def _mend_seam(self, delta: Object) -> None:
        """A parser that cannot read its state from the prompt resumes in the wrong field."""
        if self._is_at_seam and (delta.get("reasoning") or delta.get("content")):
            self._is_at_seam = False
            if bool(delta.get("reasoning")) != self._was_reasoning:
                # Once the answer has begun, the rest belongs to it. Where reasoning ends, only
                # the parser can tell.
                if self._was_reasoning or not self._sent_text[_CONTENT].strip():
                    raise CannotContinueError("the reasoning parser did not resume in its field")
                self._is_all_content = True
        if self._is_all_content and (text := delta.pop("reasoning", None)):
            delta["content"] = text + (delta.get("content") or "")

    def _take(self, chunk: Object, output: list[Object]) -> None:
        if self._submitted_ids:
            # vLLM 0.23 ignores the ids given with a chat, and would begin a second answer.
            if not (self._echo and self._echo.equals(self._submitted_ids)):
                raise CannotContinueError("decode did not take the token ids as its prompt")
            self._submitted_ids = None
        chunk.pop("prompt_token_ids", None)
        if self._carried and (usage := chunk.get("usage")):
            if self._is_all_content and (details := usage.get("completion_tokens_details")):
                details["reasoning_tokens"] = 0
            add_carried(usage, self._carried, self._carried_reasoning)
        if not (choices := chunk.get("choices")):
            return output.append(chunk)
        choice = choices[0]
        choice.pop("prompt_token_ids", None)
        ids, delta = choice.pop("token_ids", None), choice.get("delta")
        if delta is None:
            text, channel, reasoning = choice.get("text"), _TEXT, None
        else:
            self._mend_seam(delta)
            text, channel, reasoning = delta.get("content"), _CONTENT, delta.get("reasoning")
            if not text and not reasoning and delta.get("role"):
                return None if self._resubmitted else output.append(chunk)

        if text or reasoning:
            self._was_reasoning = not text
        handed_back = choice.get("stop_reason") == RECOMPUTED
        if ids:
            self._output_ids.extend(ids)
            self.tokens += len(ids)
        elif not handed_back:
            self._ids_missing = True
            self.tokens += 1
        if text:
            self._sent_text[channel] += text.encode()
        if reasoning:
            self._sent_text[0, "reasoning"] += reasoning.encode()
            self._reasoning_tokens += len(ids or ())
        shows_text = text or (delta and any(delta.values()))
        if shows_text:
            if ids:
                self._doubtful = len(ids) - 1
            else:
                self._doubtful += len(self._output_ids) - self._shown
            self._shown = len(self._output_ids)
        if handed_back:
            if shows_text:
                choice["finish_reason"] = choice["stop_reason"] = None
                output.append(chunk)
            raise RecomputeRequestedError
        output.append(chunk)
