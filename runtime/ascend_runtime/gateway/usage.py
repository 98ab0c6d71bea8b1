"""Read token counts out of the answers that clients get, in each dialect."""

from typing import NamedTuple

import msgspec
import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.protocol import usage as router_usage

# A router writes compact JSON, and quotes inside a string are escaped.
_HAS_USAGE = b'"usage":{'
_EVENT_END = b"\n\n"
# Only a stream's last read is searched, and `response.failed` can be longer than one.
_ERROR_EVENTS = (b'data: {"error"', b"event: error", b"event: response.failed")


class Usage(NamedTuple):
    """`prompt` includes `cached`."""

    prompt: int = 0
    cached: int = 0
    completion: int = 0


class _Answer(msgspec.Struct):
    """The rest is skipped unparsed, since logprobs can take many megabytes."""

    usage: Object | None = None


def usage_of_answer(body: bytes) -> Usage | None:
    """The usage of an unstreamed answer of text."""
    return usage_in({"usage": msgspec.json.decode(body, type=_Answer).usage})


def usage_in(answer: Object) -> Usage | None:
    """The usage of a whole answer, or of one event of a stream."""
    told = (answer.get("message") or answer.get("response") or answer).get("usage")
    if not told:
        return None
    if "prompt_tokens" in told:
        cached = (told.get("prompt_tokens_details") or {}).get("cached_tokens")
        return Usage(told["prompt_tokens"], cached or 0, told.get("completion_tokens") or 0)
    prompt, completion = told.get("input_tokens") or 0, told.get("output_tokens") or 0
    if details := told.get("input_tokens_details"):
        return Usage(prompt, details.get("cached_tokens") or 0, completion)
    # Anthropic's `input_tokens` leaves out what was read from the cache or written to it.
    cached = told.get("cache_read_input_tokens") or 0
    return Usage(
        prompt + cached + (told.get("cache_creation_input_tokens") or 0), cached, completion
    )


def usage_of_pooling(body: bytes, metadata: bytes) -> Usage | None:
    """A binary answer has it in the header `metadata`."""
    told = router_usage.usage_of_pooling(metadata) or router_usage.usage_of_pooling(body)
    return usage_in({"usage": told})


def has_error_event(events: bytes) -> bool:
    return any(event.startswith(_ERROR_EVENTS) for event in events.split(_EVENT_END))


class StreamMeter:
    """Counts a stream's events, and parses only those that have a usage."""

    def __init__(self, hides_usage: bool) -> None:
        self.events = 0
        self.usage: Usage | None = None
        # The gateway asked for the last chunk, whose lack of choices its client would not expect.
        self._hides_usage = hides_usage
        self._partial = b""

    def feed(self, data: bytes) -> bytes:
        """The whole events that the client gets for these bytes."""
        if self._partial or not data.endswith(_EVENT_END):
            data, end, self._partial = (self._partial + data).rpartition(_EVENT_END)
            data += end
        self.events += data.count(b"}\n\n")
        if _HAS_USAGE not in data:
            return data
        events = data.split(_EVENT_END)
        return _EVENT_END.join([e for e in events if _HAS_USAGE not in e or self._read(e)])

    def _read(self, event: bytes) -> bool:
        """Note an event's usage, and say whether the client gets the event."""
        parsed = orjson.loads(event.partition(b"data:")[2])
        self.usage = usage_in(parsed) or self.usage
        return not self._hides_usage or bool(parsed.get("choices"))
