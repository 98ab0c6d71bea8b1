"""Read what a gateway must know of a request, and write the body that a router gets.

A router gets only what is serialised here, so no duplicate or oddly spelt field slips by. It is
the router that checks the request; a malformed field is passed on for it to refuse.
"""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass

import orjson

from ascend_runtime.gateway.estimates import text_bytes
from ascend_runtime.gateway.tenants import Tenant
from ascend_runtime.http.client import JSON
from ascend_runtime.kube import Object
from ascend_runtime.router.front.media.parts import content_parts
from ascend_runtime.router.protocol.forms import parse_form
from ascend_runtime.router.protocol.inference import COMPLETIONS, DEFAULT_COMPLETION_TOKENS
from ascend_runtime.router.protocol.json_body import parse_object, to_json
from ascend_runtime.router.routes import Route, RouteKind

# No router takes a larger one, and sums of these still fit in 64 bits.
_LARGEST_COUNT = 2**24
_OPENING_CHARACTERS = 2048
# What vLLM reads as true in a form.
_TRUE = (b"1", b"on", b"t", b"true", b"y", b"yes")
# Where a route has other names than `max_tokens`. The first that is given counts.
_LIMIT_FIELDS = {
    "/v1/chat/completions": ("max_completion_tokens", "max_tokens"),
    "/v1/responses": ("max_output_tokens",),
}


@dataclass(slots=True)
class Call:
    """A request that is ready to be sent to any side of its model."""

    model: object
    # Gives the body's pieces, for the name under which a service serves the model.
    body: Callable[[str], list[bytes]]
    content_type: bytes = JSON
    # Equal for all turns of one conversation.
    conversation: bytes = b""
    prompt_bytes: int = 0
    has_media: bool = False
    # How many answers it asks for, and the most tokens of each, if it says.
    choices: int = 0
    max_tokens: int | None = None
    is_stream: bool = False
    # The gateway has asked for a stream's usage, and the client has not.
    hides_usage: bool = False


async def call_of_form(content_type: bytes, raw: bytearray) -> Call:
    """An audio request."""
    form = await parse_form(content_type, raw)
    is_stream = form.value("stream").lower() in _TRUE
    asked = {"stream_include_usage": "true"} if is_stream else {}
    return Call(
        form.model,
        lambda model: form.pieces_with({"model": model, **asked}),
        form.content_type,
        os.urandom(8),
        choices=1,
        is_stream=is_stream,
        hides_usage=is_stream and form.value("stream_include_usage").lower() not in _TRUE,
    )


def call_of_json(route: Route, raw: bytearray, tenant: Tenant) -> Call:
    """Any other request that has a body."""
    body = parse_object(raw)
    call = Call(body.pop("model", None), lambda model: [_opening_brace(model, rest), rest])
    if route.kind is RouteKind.GENERATION:
        call.conversation = hashlib.sha256(to_json([tenant.name, _conversation(body)])).digest()
        call.choices, call.max_tokens = _choices(route, body), _max_tokens(route, body)
        call.is_stream = body.get("stream") is True
        call.hides_usage = not route.dialect.translates and _ask_for_usage(body)
    else:
        call.conversation = os.urandom(8)
    if route.kind is not RouteKind.ANY_RANK:
        call.prompt_bytes = text_bytes(raw)
        call.has_media = call.prompt_bytes < len(raw)
        if tenant.name:
            _confine(body, tenant)
    rest = to_json(body)[1:]
    return call


def _opening_brace(model: str, rest: bytes) -> bytes:
    return b'{"model":%b%b' % (orjson.dumps(model), b"" if rest == b"}" else b",")


def _confine(body: Object, tenant: Tenant) -> None:
    """Keep a tenant to its own part of the caches, and to its place in the engines' queues."""
    body["cache_salt"] = tenant.private(body.get("cache_salt"))
    # vLLM serves lower numbers first, and would also read "-1" as one.
    if "priority" in body and not (type(body["priority"]) is int and body["priority"] > 0):
        del body["priority"]
    # By this id alone, vLLM gives a request the image or sound that an earlier one sent.
    for part in content_parts(body):
        if part.get("uuid") is not None:
            part["uuid"] = tenant.private(part["uuid"])


def _ask_for_usage(body: Object) -> bool:
    """Say whether the client had not."""
    options = body.get("stream_options") or {}
    if body.get("stream") is not True or not isinstance(options, dict):
        return False
    is_unasked = not options.get("include_usage")
    body["stream_options"] = (
        {"include_usage": True} if is_unasked else options | {"include_usage": True}
    )
    return is_unasked


def _positive(value: object) -> int | None:
    return (
        int(min(value, _LARGEST_COUNT)) if isinstance(value, int | float) and value >= 1 else None
    )


def _choices(route: Route, body: Object) -> int:
    prompts = 0
    if route.path == COMPLETIONS:
        prompt, embeds = body.get("prompt"), body.get("prompt_embeds")
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            prompts = len(prompt)
        prompts += len(embeds) if isinstance(embeds, list) else 0
    return max(prompts, 1) * (_positive(body.get("n")) or 1)


def _max_tokens(route: Route, body: Object) -> int | None:
    limits = (_positive(body.get(name)) for name in _LIMIT_FIELDS.get(route.path, ("max_tokens",)))
    is_default = route.path == COMPLETIONS and "max_tokens" not in body
    return next(filter(None, limits), DEFAULT_COMPLETION_TOKENS if is_default else None)


def _conversation(body: Object) -> object:
    """The id that the client gives, or else what the user said first.

    The system prompt is left out: many conversations share it, and agents change it as they go.
    """
    if given := body.get("prompt_cache_key") or body.get("session_id"):
        return given
    said = body.get("messages") or body.get("input") or body.get("prompt")
    if isinstance(said, list) and said and isinstance(said[0], dict):
        turns = (turn for turn in said if isinstance(turn, dict) and turn.get("role") == "user")
        said = next(turns, {}).get("content")
        if isinstance(said, list):
            # Agents move `cache_control` from turn to turn, so it is left out.
            parts = [part for part in said if isinstance(part, dict)]
            return "".join(str(part.get("text") or _media_of(part)) for part in parts)
        return said
    return said[:_OPENING_CHARACTERS] if "prompt" in body and isinstance(said, str | list) else said


def _media_of(part: Object) -> object:
    return [value for name, value in part.items() if name != "cache_control"]
