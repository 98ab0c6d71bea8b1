"""Pass on the bulk of an answer unread. Parsed, logprobs take seven times their size."""

from typing import Any

import msgspec
import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.protocol.answers import check_whole, parse_whole

_BULKY_FIELDS = ("logprobs", "prompt_logprobs", "token_ids", "prompt_token_ids")
_SMALL_BYTES = 4096
_FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_CHOICES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_TOKENS = msgspec.json.Decoder(dict[str, list[msgspec.Raw] | None])
# No JSON holds this byte, so it can mark where an unread part belongs.
_GAP = b"\0"


def parse_for_relay(raw: bytearray) -> Object:
    """Like `parse_whole`, but bulky fields may stay views of `raw`. See `parsed` and `pieces`."""
    if len(raw) < _SMALL_BYTES:
        return parse_whole(raw)
    try:
        fields = _FIELDS.decode(raw)
        choices = [_all_but_bulk(choice) for choice in _CHOICES.decode(fields["choices"])]
    except (msgspec.DecodeError, KeyError):
        # It is no answer, and this raises what it is instead.
        return parse_whole(raw)
    del fields["choices"]
    return check_whole(_all_but_bulk(fields) | {"choices": choices})


def _all_but_bulk(fields: dict[str, msgspec.Raw]) -> Object:
    return {
        name: value if name in _BULKY_FIELDS and len(value) > len("null") else parsed(value)
        for name, value in fields.items()
    }


def parsed(value: object) -> Any:
    """A field of such an answer, for code that has to look inside it."""
    return msgspec.json.decode(value) if isinstance(value, msgspec.Raw) else value


def list_logprobs(answer: Object) -> None:
    """Make each chat choice's logprobs lists again, whose tokens stay unread."""
    for choice in answer.get("choices", ()):
        if isinstance(logprobs := choice.get("logprobs"), msgspec.Raw):
            choice["logprobs"] = _TOKENS.decode(logprobs)


def packed(value: Object) -> msgspec.Raw:
    """A part of an answer as JSON, for keeping. It refers to nothing that it was made from."""
    return msgspec.Raw(b"".join(pieces(value)))


def pieces(answer: Object) -> list[bytes | memoryview]:
    """An answer's JSON, in which the unread parts are not copied."""
    unread: list[memoryview] = []

    def leave_gap(part: msgspec.Raw) -> orjson.Fragment:
        unread.append(memoryview(part))
        return orjson.Fragment(_GAP)

    whole = orjson.dumps(answer, leave_gap)
    if not unread:
        return [whole]
    first, *others = whole.split(_GAP)
    found: list[bytes | memoryview] = [first]
    for pair in zip(unread, others, strict=True):
        found += pair
    return found
