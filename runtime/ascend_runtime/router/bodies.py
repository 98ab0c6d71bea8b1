"""Check a client's request, and derive what prefill and decode are sent."""

from dataclasses import dataclass

import orjson

from ascend_runtime.kube import Object
from ascend_runtime.router.errors import RequestError

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

# These make an engine connect to an address of the sender's choice.
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
# vLLM coerces "2" or "yes", so the router would otherwise read these differently from the engine.
_FIELD_TYPES: dict[str, tuple[type, str]] = {
    **dict.fromkeys(("stream", "echo", "use_beam_search", "return_token_ids"), (bool, "a boolean")),
    **dict.fromkeys(
        ("n", "max_tokens", "max_completion_tokens", "min_tokens", "prompt_logprobs"),
        (int, "an integer"),
    ),
    **dict.fromkeys(("vllm_xargs", "stream_options"), (dict, "an object")),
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


@dataclass(frozen=True)
class Inference:
    path: str
    body: Object

    @property
    def streamed(self) -> bool:
        return bool(self.body.get("stream"))

    def prompt_bytes(self) -> bytes:
        return orjson.dumps(self.body.get("messages" if self.path == CHAT else "prompt"))

    def why_decode_alone(self) -> str | None:
        """A hand-over holds one prompt's KV, can be pulled once, and carries no logits."""
        body = self.body
        prompt = body.get("prompt")
        if isinstance(prompt, list) and len(prompt) > 1 and isinstance(prompt[0], str | list):
            return "several-prompts"
        if body.get("prompt_embeds") is not None:
            return "prompt-embeds"
        if body.get("use_beam_search"):
            return "beam-search"
        if (body.get("n") or 1) > 1:
            return "several-choices"
        logprobs = body.get("logprobs")
        echoes_logprobs = body.get("echo") and logprobs is not None and logprobs is not False
        if echoes_logprobs or body.get("prompt_logprobs") is not None:
            return "prompt-logprobs"
        return None

    def for_prefill(self) -> bytes:
        body = {**self.body, **_ONE_TOKEN, "kv_transfer_params": _ASK_FOR_HAND_OVER}
        for name in _NOT_FOR_PREFILL:
            body.pop(name, None)
        return orjson.dumps(body)

    def for_decode(self, hand_over: Object | None) -> bytes:
        return orjson.dumps(
            {**self.body, "kv_transfer_params": hand_over} if hand_over else self.body
        )


def parse_inference(path: str, raw: bytes) -> Inference:
    """Engines get only what is serialised from this, so no duplicate or escaped key slips by."""
    try:
        body = orjson.loads(raw)
        # orjson reads deeper nesting than it writes.
        if raw.count(b"[") + raw.count(b"{") > 250:
            orjson.dumps(body)
    except (orjson.JSONDecodeError, orjson.JSONEncodeError) as error:
        raise RequestError(400, "invalid_json", f"Send the body as JSON: {error}.") from None
    if not isinstance(body, dict):
        raise RequestError(400, "invalid_json", "Send the body as one JSON object.")
    for name in _FIELD_TYPES.keys() & body.keys():
        kind, wanted = _FIELD_TYPES[name]
        if body[name] is not None and type(body[name]) is not kind:
            raise RequestError(400, "invalid_type", f"Give `{name}` as {wanted}.", name)
    for prefix, holder in (("", body), ("vllm_xargs.", body.get("vllm_xargs") or {})):
        for name in _TRANSFER_FIELDS:
            if holder.pop(name, None):
                message = f"Remove `{prefix}{name}`: only the router arranges transfers."
                raise RequestError(400, "reserved_field", message, prefix + name)
    return Inference(path, body)
