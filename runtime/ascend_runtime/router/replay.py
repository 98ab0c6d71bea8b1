"""Resume a stream by generating it again, and leaving out what the client already has."""

from collections import Counter, defaultdict

from ascend_runtime.kube import Object
from ascend_runtime.router.bodies import Inference
from ascend_runtime.router.errors import HandedBackError, RequestError
from ascend_runtime.router.transcript import Detokenize, Transcript, event_of

# A choice's index, then the way to a value that grows from event to event.
_Channel = tuple[int | str, ...]


def _diverged() -> RequestError:
    message = "Decode ran out of KV cache, and its second answer began differently. Retry."
    return RequestError(503, "resumed_answer_differs", message)


class Replay(Transcript):
    """Compares content, not events, since two runs may group the same tokens differently."""

    def __init__(self, inference: Inference) -> None:
        super().__init__(inference)
        self._sent_text: defaultdict[_Channel, bytearray] = defaultdict(bytearray)
        self._sent_items: Counter[_Channel] = Counter()
        # How far the current stream has come.
        self._position: Counter[_Channel] = Counter()
        self._announced: set[_Channel] = set()

    async def _next_request(self, detokenize: Detokenize) -> Inference:
        self._position.clear()
        return self._inference

    def _take(self, chunk: Object, output: list[bytes]) -> None:
        if choices := chunk.get("choices"):
            chunk["choices"] = [choice for choice in choices if self._keep_news(choice)]
            if not chunk["choices"]:
                return
        output.append(event_of(chunk))

    def _keep_news(self, choice: Object) -> bool:
        """Cut out what was sent before, and say whether the choice is still worth sending."""
        index = choice.get("index", 0)
        if index in self._finished:
            return False
        if self._is_handed_back(choice):
            raise HandedBackError
        delta = choice.get("delta") or {}
        opening = self._announce((index,))
        if not opening:
            delta.pop("role", None)
            if choice.get("prompt_token_ids"):
                choice["prompt_token_ids"] = None
        news = self._trim_text(choice, "text", (index,))
        for name in ("content", "reasoning"):
            news |= self._trim_text(delta, name, (index,))
        if calls := delta.pop("tool_calls", None):
            calls = [call for call in calls if self._trim_tool_call(call, index)]
            if calls:
                delta["tool_calls"], news = calls, True
        news |= self._trim_items(choice, "token_ids", (index,))
        for name in choice.get("logprobs") or ():
            news |= self._trim_items(choice["logprobs"], name, (index, "logprobs"))
        if finished := index in self._finished:
            self._check_caught_up(index)
        if news or finished:
            self.tokens += len(choice.get("token_ids") or ()) or 1
        return opening or news or finished or not self._resubmitted

    def _announce(self, channel: _Channel) -> bool:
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
            news |= self._trim_text(function, name, channel)
        return news

    def _trim_text(self, holder: Object, name: str, owner: _Channel) -> bool:
        if not holder.get(name):
            return False
        channel, text = (*owner, name), holder[name].encode()
        sent, start = self._sent_text[channel], self._position[channel]
        self._position[channel] += len(text)
        if repeated := sent[start : start + len(text)]:
            if not text.startswith(repeated):
                raise _diverged()
            text = text[len(repeated) :]
            holder[name] = text.decode()
        sent += text
        return bool(text)

    def _trim_items(self, holder: Object, name: str, owner: _Channel) -> bool:
        if not holder.get(name):
            return False
        channel = (*owner, name)
        repeated = self._sent_items[channel] - self._position[channel]
        self._position[channel] += len(holder[name])
        self._sent_items[channel] = max(self._sent_items[channel], self._position[channel])
        del holder[name][:repeated]
        return bool(holder[name])

    def _check_caught_up(self, index: int) -> None:
        if self._resubmitted and any(
            channel[0] == index and self._position[channel] < len(sent)
            for channel, sent in self._sent_text.items()
        ):
            raise _diverged()
