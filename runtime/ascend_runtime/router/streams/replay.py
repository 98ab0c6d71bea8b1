"""Resume a stream by generating it again, and leaving out what the client already has."""

import secrets
from collections import defaultdict
from typing import Self

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.errors import RecomputeRequestedError
from ascend_runtime.router.protocol.answers import RECOMPUTED
from ascend_runtime.router.protocol.inference import Inference
from ascend_runtime.router.streams.transcript import Channel, Transcript


def _diverged() -> RequestError:
    message = "The answer had to be generated again, and began differently. Retry."
    return RequestError(503, "resumed_answer_differs", message)


class Replay(Transcript):
    """Compares content, not events, since two runs may group the same tokens differently."""

    def __init__(self, inference: Inference) -> None:
        changes: Object = {}
        if inference.fields.get("seed") in (None, -1) and inference.fields.get("temperature") != 0:
            # Only a seeded sample can be drawn again.
            changes["seed"] = secrets.randbits(31)
        if not inference.wants_usage:
            # For the access log: these events carry no token ids to count.
            changes["stream_options"] = {"include_usage": True}
        super().__init__(inference.changed(changes))
        self._hidden_usage: Object | None = None
        self._sent_items: defaultdict[Channel, int] = defaultdict(int)
        # How far the current stream has come.
        self._position: defaultdict[Channel, int] = defaultdict(int)
        self._announced: set[Channel] = set()
        self._closed: set[int] = set()

    @classmethod
    def after(
        cls,
        inference: Inference,
        identity: Object,
        sent_text: defaultdict[Channel, bytearray],
        tokens: int,
    ) -> Self:
        """Take over a stream of one choice, of which this much was sent."""
        replay = cls(inference)
        replay._identity, replay._sent_text, replay.tokens = identity, sent_text, tokens
        replay._announce((0,))
        return replay

    def begin_again(self) -> None:
        super().begin_again()
        self._position.clear()

    def counts(self) -> Object:
        return self._hidden_usage or {"completion_tokens": self.tokens}

    def _end(self, chunks: list[Object], output: list[Object]) -> None:
        # With --enable-force-include-usage every chunk has a usage, and the last is not ours.
        ends_in_usage = len(chunks) > 1 and not chunks[-1].get("choices")
        if ends_in_usage and not self.request.wants_usage and not chunks[0].get("usage"):
            last = chunks.pop()
            self._hidden_usage = last.get("usage")
            if fingerprint := last.get("system_fingerprint"):
                chunks[0]["system_fingerprint"] = fingerprint
        super()._end(chunks, output)

    def record_text(self, field: str, texts: list[bytes], token_ids: list[bytes]) -> None:
        self._sent_text[0, field] += b"".join(texts)
        self._position[0, field] = len(self._sent_text[0, field])
        self.tokens += len(texts)

    def _take(self, chunk: Object, output: list[Object]) -> None:
        if choices := chunk.get("choices"):
            chunk["choices"] = [choice for choice in choices if self._keep_news(choice)]
            if not chunk["choices"]:
                return
        if self._resubmitted and chunk.get("prompt_token_ids"):
            chunk["prompt_token_ids"] = None
        output.append(chunk)

    def _keep_news(self, choice: Object) -> bool:
        """Cut out what was sent before, and say whether the choice is still worth sending."""
        index = choice.get("index", 0)
        if index in self._closed:
            return False
        if choice.get("stop_reason") == RECOMPUTED:
            raise RecomputeRequestedError
        delta = choice.get("delta") or {}
        opening = self._announce((index,))
        if not opening:
            delta.pop("role", None)
            if choice.get("prompt_token_ids"):
                choice["prompt_token_ids"] = None
        news = False
        for holder, name in ((choice, "text"), (delta, "content"), (delta, "reasoning")):
            if holder.get(name):
                news |= self._trim_text(holder, name, (index, name))
        if calls := delta.pop("tool_calls", None):
            calls = [call for call in calls if self._trim_tool_call(call, index)]
            if calls:
                delta["tool_calls"], news = calls, True
        if choice.get("token_ids"):
            news |= self._trim_items(choice["token_ids"], (index, "token_ids"))
        if logprobs := choice.get("logprobs"):
            for name, items in logprobs.items():
                news |= self._trim_items(items or [], (index, "logprobs", name))
        if finished := bool(choice.get("finish_reason")):
            self._check_caught_up(index)
            self._closed.add(index)
        if news and self._resubmitted:
            # New text in one field must not follow old text in another that was never repeated.
            self._check_caught_up(index)
        if news or finished:
            self.tokens += len(choice.get("token_ids") or ()) or 1
        return opening or news or finished or not self._resubmitted

    def _announce(self, channel: Channel) -> bool:
        is_new = channel not in self._announced
        self._announced.add(channel)
        return is_new

    def _trim_tool_call(self, call: Object, index: int) -> bool:
        channel = (index, "tool", call.get("index", 0))
        news = self._announce(channel)
        if not news and self._resubmitted:
            # Each run draws its own id.
            call.pop("id", None)
            call.pop("type", None)
        function = call.get("function") or {}
        for name in ("name", "arguments"):
            if function.get(name):
                news |= self._trim_text(function, name, (*channel, name))
        return news

    def _trim_text(self, holder: Object, name: str, channel: Channel) -> bool:
        text = holder[name].encode()
        sent, start = self._sent_text[channel], self._position[channel]
        self._position[channel] = end = start + len(text)
        if start < len(sent):
            repeated = sent[start:end]
            if not text.startswith(repeated):
                raise _diverged()
            text = text[len(repeated) :]
            holder[name] = text.decode()
        sent += text
        return bool(text)

    def _trim_items(self, items: list[object], channel: Channel) -> bool:
        repeated = self._sent_items[channel] - self._position[channel]
        self._position[channel] += len(items)
        self._sent_items[channel] = max(self._sent_items[channel], self._position[channel])
        del items[:repeated]
        return bool(items)

    def _check_caught_up(self, index: int) -> None:
        if self._resubmitted and any(
            channel[0] == index and self._position[channel] < len(sent)
            for channel, sent in self._sent_text.items()
        ):
            raise _diverged()
