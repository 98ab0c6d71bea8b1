"""Check a client's request, and derive what prefill and decode are sent."""

import secrets
from dataclasses import dataclass, replace
from typing import Self

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.errors import RequestError

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HANDED_BACK = "recomputed"

_DEFAULT_COMPLETION_TOKENS = 16
# Parsed, a value of two bytes can take a hundred.
_MOST_VALUES, _MOST_FIELDS = 2_000_000, 256
# These make an engine connect to an address of the sender's choice.
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
# vLLM coerces "2" or "yes", so the router would otherwise read these differently from the engine.
_FIELD_TYPES: dict[str, tuple[type, str]] = {
    **dict.fromkeys(
        ("stream", "echo", "use_beam_search", "return_token_ids", "include_reasoning"),
        (bool, "a boolean"),
    ),
    **dict.fromkeys(
        ("n", "max_tokens", "max_completion_tokens", "min_tokens", "prompt_logprobs"),
        (int, "an integer"),
    ),
    "vllm_xargs": (dict, "an object"),
    "messages": (list, "an array"),
}
# Prefill hands its KV over only if it finishes by length, so nothing else may end it.
_ONE_TOKEN = {"stream": False, "max_tokens": 1, "min_tokens": 1, "ignore_eos": True}
_NOT_FOR_PREFILL = (
    "stream_options",
    "max_completion_tokens",
    "stop",
    "stop_token_ids",
    "repetition_detection",
    "return_token_ids",
)
_ASK_FOR_HAND_OVER = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}
# With any of these, the answer changes if its beginning is moved into the prompt.
_TELL_PROMPT_FROM_OUTPUT = frozenset(
    {
        "bad_words",
        "echo",
        "frequency_penalty",
        "presence_penalty",
        "repetition_detection",
        "response_format",
        "return_token_ids",
        "stop",
        "structured_outputs",
        "tools",
        "vllm_xargs",
    }
)


@dataclass(frozen=True)
class Inference:
    path: str
    # Arrays and objects are kept serialised: parsed, they can take many times their size.
    fields: Object
    prompt: bytes
    streamed: bool
    choices: int
    why_decode_alone: str | None
    # Whether a stream can go on from its token ids, or must be generated again.
    continuable: bool
    # Replaces a chat's messages; vLLM takes it only inside `kv_transfer_params`.
    chat_token_ids: orjson.Fragment | None = None

    def for_prefill(self) -> bytes:
        fields = self.fields | _ONE_TOKEN
        for name in _NOT_FOR_PREFILL:
            fields.pop(name, None)
        return self._serialise(fields, _ASK_FOR_HAND_OVER)

    def for_decode(self, hand_over: Object) -> bytes:
        return self._serialise(self.fields, hand_over)

    def _serialise(self, fields: Object, transfer: Object) -> bytes:
        if self.chat_token_ids:
            transfer = transfer | {"prompt_token_ids": self.chat_token_ids}
        return orjson.dumps(fields | {"kv_transfer_params": transfer} if transfer else fields)

    def continued(self, prompt_ids: list[int], output_ids: list[int]) -> Self:
        """The request for the rest of the answer. Text would not tokenise back to the same ids."""
        token_ids = orjson.Fragment(orjson.dumps(prompt_ids + output_ids))
        fields = self.fields.copy()
        fields.pop("truncate_prompt_tokens", None)
        if self.path == COMPLETIONS:
            fields["prompt"] = token_ids
            fields["max_tokens"] = fields.get("max_tokens") or _DEFAULT_COMPLETION_TOKENS
        for limit in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if fields.get(limit):
                fields[limit] = max(fields[limit] - len(output_ids), int(limit != "min_tokens"))
        return replace(self, fields=fields, chat_token_ids=token_ids if self.path == CHAT else None)


def parse_inference(path: str, raw: bytes) -> Inference:
    """Engines get only what is serialised from this, so no duplicate or escaped key slips by."""
    if len(raw) > _MOST_VALUES and sum(map(raw.count, b",[{")) > _MOST_VALUES:
        message = f"The body has over {_MOST_VALUES} commas and brackets. Split the request."
        raise RequestError(413, "body_too_large", message)
    try:
        body = orjson.loads(raw)
        _check(body)
        return _describe(path, body)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
        raise RequestError(400, "invalid_json", f"Send the body as JSON: {error}.") from None


def _check(body: object) -> None:
    if not isinstance(body, dict):
        raise RequestError(400, "invalid_json", "Send the body as one JSON object.")
    if len(body) > _MOST_FIELDS:
        message = f"The body has over {_MOST_FIELDS} fields. Send only those of the API."
        raise RequestError(413, "body_too_large", message)
    for name in _FIELD_TYPES.keys() & body.keys():
        kind, wanted = _FIELD_TYPES[name]
        if body[name] is not None and type(body[name]) is not kind:
            raise RequestError(400, "invalid_type", f"Give `{name}` as {wanted}.", name)
    for prefix, holder in (("", body), ("vllm_xargs.", body.get("vllm_xargs") or {})):
        for name in _TRANSFER_FIELDS:
            if holder.pop(name, None):
                message = f"Remove `{prefix}{name}`: only the router arranges transfers."
                raise RequestError(400, "reserved_field", message, prefix + name)
    stop = body.get("stop")
    if HANDED_BACK in (stop if isinstance(stop, list) else [stop]):
        message = (
            f'Engines report a full KV cache as the stop string "{HANDED_BACK}". '
            "Add or remove a character of it in `stop`."
        )
        raise RequestError(400, "reserved_value", message, "stop")


def _describe(path: str, body: Object) -> Inference:
    prompts = _count_prompts(body) if path == COMPLETIONS else 1
    streamed = bool(body.get("stream"))
    why_decode_alone = _why_decode_alone(body, prompts)
    continuable = streamed and not why_decode_alone and _is_continuable(body)
    prompt_field = "messages" if path == CHAT else "prompt"
    prompt = orjson.dumps(body.get(prompt_field))
    fields = {
        name: orjson.Fragment(prompt if name == prompt_field else orjson.dumps(value))
        if name == prompt_field or isinstance(value, list | dict)
        else value
        for name, value in body.items()
    }
    if continuable:
        fields["return_token_ids"] = True
    elif streamed and body.get("seed") is None and body.get("temperature") != 0:
        # Only a seeded sample can be drawn again if decode hands it back.
        fields["seed"] = secrets.randbits(31)
    choices = prompts * (body.get("n") or 1)
    return Inference(path, fields, prompt, streamed, choices, why_decode_alone, continuable)


def _count_prompts(body: Object) -> int:
    prompt, embeds = body.get("prompt"), body.get("prompt_embeds")
    is_batch = isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], str | list)
    texts = len(prompt or ()) if is_batch else int(bool(prompt))
    return max(1, texts + (len(embeds) if isinstance(embeds, list) else bool(embeds)))


def _wants_logprobs(body: Object) -> bool:
    # For completions, 0 asks for the sampled token's alone.
    return body.get("logprobs") is not None and body["logprobs"] is not False


def _why_decode_alone(body: Object, prompts: int) -> str | None:
    """A hand-over holds one prompt's KV, can be pulled once, and carries no logits."""
    if prompts > 1:
        return "several-prompts"
    if body.get("use_beam_search"):
        return "beam-search"
    if (body.get("n") or 1) > 1:
        return "several-choices"
    if body.get("prompt_logprobs") is not None or (body.get("echo") and _wants_logprobs(body)):
        return "prompt-logprobs"
    if body.get("prompt_embeds"):
        return "prompt-embeds"
    return None


def _is_continuable(body: Object) -> bool:
    return (
        not any(body[name] for name in _TELL_PROMPT_FROM_OUTPUT.intersection(body))
        and not _wants_logprobs(body)
        and body.get("thinking_token_budget") is None
        and body.get("include_reasoning") is not False
        and all(map(_is_text, body.get("messages") or ()))
    )


def _is_text(message: object) -> bool:
    """Token ids cannot stand in for an image or a sound."""
    content = message.get("content") if isinstance(message, dict) else None
    return not isinstance(content, list) or all(
        isinstance(part, str) or (isinstance(part, dict) and part.get("type") == "text")
        for part in content
    )
