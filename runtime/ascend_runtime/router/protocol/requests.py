"""Check a request for text before any engine sees it."""

from collections.abc import Iterable

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.protocol.answers import RECOMPUTED
from ascend_runtime.router.protocol.inference import CHAT, COMPLETIONS, Inference
from ascend_runtime.router.protocol.json_body import to_json
from ascend_runtime.router.protocol.prefix import prefix_of, seed_of, without_media
from ascend_runtime.router.settings import limit_field

_LONG_STRING = 256
# These make an engine connect to an address of the sender's choice.
_TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params")
_HOLD_TRANSFERS = frozenset({*_TRANSFER_FIELDS, "vllm_xargs"})
_TEXT = frozenset({"text"})
_SMALL_TYPES = frozenset({bool, int, float, type(None)})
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
    **dict.fromkeys(("seed", "truncate_prompt_tokens"), (int, "an integer")),
    **dict.fromkeys(("vllm_xargs", "stream_options"), (dict, "an object")),
    "messages": (list, "an array"),
    "model": (str, "a string"),
}
# With any of these, the answer changes if its beginning is moved into the prompt.
_TELL_PROMPT_FROM_OUTPUT = frozenset(
    {
        "bad_words",
        "echo",
        "frequency_penalty",
        "presence_penalty",
        "prompt_embeds",
        "repetition_detection",
        "response_format",
        "return_prompt_text",
        "return_token_ids",
        "stop",
        "structured_outputs",
        "tools",
        "use_beam_search",
        "vllm_xargs",
    }
)


def refuse_transfer_fields(body: Object) -> None:
    """Raise if a client tries to arrange a transfer. Empty fields of that kind are removed."""
    if _HOLD_TRANSFERS.isdisjoint(body):
        return
    extra = body.get("vllm_xargs") or {}
    if not isinstance(extra, dict):
        raise RequestError(400, "invalid_type", "Give `vllm_xargs` as an object.", "vllm_xargs")
    for prefix, holder in (("", body), ("vllm_xargs.", extra)):
        for name in _TRANSFER_FIELDS:
            if holder.pop(name, None):
                message = f"Remove `{prefix}{name}`: only the router arranges transfers."
                raise RequestError(400, "reserved_field", message, prefix + name)


def refuse_reserved_stop(stop: object, field: str) -> None:
    """Raise for the stop string that could not be told from a hand-back."""
    if RECOMPUTED in (stop if isinstance(stop, list) else [stop]):
        message = (
            f'Engines report a full KV cache as the stop string "{RECOMPUTED}". '
            f"Add or remove a character of it in `{field}`."
        )
        raise RequestError(400, "reserved_value", message, field)


def inference_of(path: str, body: Object, max_choices: int) -> Inference:
    """Check a body. Engines get only what is serialised from it, so no duplicate key slips by."""
    _check_types(body)
    refuse_transfer_fields(body)
    if stop := body.get("stop"):
        refuse_reserved_stop(stop, "stop")
    batch, embeds, choices = [], None, body.get("n") or 1
    if path == COMPLETIONS:
        batch, embeds = _batch_of(body), body.get("prompt_embeds")
        prompts = len(batch) or bool(body.get("prompt"))
        choices *= max(prompts + (len(embeds) if isinstance(embeds, list) else bool(embeds)), 1)
    _check_sampling(body, choices, max_choices)
    fields, serialised = {}, {}
    for name, value in body.items():
        if type(value) in _SMALL_TYPES or (type(value) is str and not _is_bulky(name, value)):
            fields[name] = value
        elif not (batch and name == "prompt"):
            serialised[name] = to_json(value)
    parts = _part_types(body.get("messages") or ())
    # A chat's `top_logprobs` is 0 by default, so its `echo` always asks for prompt logprobs.
    echoes_logprobs = body.get("echo") and (path == CHAT or _wants_logprobs(body))
    each_prompt = list(map(to_json, batch))
    is_text = parts <= _TEXT
    if path != CHAT:
        text = each_prompt[0] if batch else serialised.get("prompt", b"")
    else:
        chat = serialised.get("messages", b"") if is_text else without_media(body["messages"])
        # Templates put the tools before the conversation.
        text = serialised.get("tools", b"") + chat
    seed = seed_of(body)
    inference = Inference(
        path, fields, serialised, each_prompt, choices, prefix_of(text, seed), seed
    )
    inference.has_embeds = bool(embeds) or "prompt_embeds" in parts
    inference.scores_prompt = body.get("prompt_logprobs") is not None or bool(echoes_logprobs)
    if body.get("stream"):
        inference.wants_usage = bool((body.get("stream_options") or {}).get("include_usage"))
        # Token ids cannot stand in for an image or a sound.
        inference.continuable = is_text and _is_continuable(body)
    return inference


def _is_bulky(name: str, text: str) -> bool:
    return name == "prompt" or (len(text) > _LONG_STRING and name != "model")


def _check_types(body: Object) -> None:
    for name in _FIELD_TYPES.keys() & body.keys():
        (kind, wanted), value = _FIELD_TYPES[name], body[name]
        if type(value) is kind or value is None:
            continue
        if not (kind is int and type(value) is float and value.is_integer() and abs(value) < 2**63):
            raise RequestError(400, "invalid_type", f"Give `{name}` as {wanted}.", name)
        body[name] = int(value)


def _check_sampling(body: Object, choices: int, max_choices: int) -> None:
    """Refuse here what an engine no longer can, once the request has been split up."""
    n = body.get("n")
    if n is not None and n < 1:
        raise RequestError(400, "invalid_value", "Give `n` as 1 or more.", "n")
    if choices > max_choices:
        message = (
            f"The request asks for {choices} answers, and the limit is {max_choices}. "
            f"Split it, or raise {limit_field('max_choices')}."
        )
        raise RequestError(400, "too_many_choices", message, "n")
    if n and n > 1 and body.get("temperature") == 0 and not body.get("use_beam_search"):
        message = "Greedy sampling has one answer. Set `n` to 1, or `temperature` above 0."
        raise RequestError(400, "invalid_value", message, "n")
    if body.get("prompt_logprobs") and body.get("stream"):
        message = "A stream cannot carry `prompt_logprobs`. Remove it, or `stream`."
        raise RequestError(400, "invalid_value", message, "prompt_logprobs")


def _batch_of(body: Object) -> list[object]:
    """A completion's prompts, if it has several."""
    prompt = body.get("prompt")
    if not isinstance(prompt, list) or len(prompt) < 2 or not isinstance(prompt[0], str | list):
        return []
    if not all(isinstance(p, str) or (type(p) is list and p and type(p[0]) is int) for p in prompt):
        message = "Give each item of `prompt` as a string, or as an array of token ids."
        raise RequestError(400, "invalid_type", message, "prompt")
    return prompt


def _wants_logprobs(body: Object) -> bool:
    # For completions, 0 asks for the sampled token's alone.
    return body.get("logprobs") is not None and body["logprobs"] is not False


def _is_continuable(body: Object) -> bool:
    return (
        not any(body[name] for name in _TELL_PROMPT_FROM_OUTPUT.intersection(body))
        and not _wants_logprobs(body)
        and body.get("thinking_token_budget") is None
        and body.get("include_reasoning") is not False
    )


def _part_types(messages: Iterable[object]) -> set[str]:
    """The types of the content parts in a chat. vLLM also knows a part by its key alone."""
    types = set()
    for message in messages:
        content = message.get("content") if isinstance(message, dict) else None
        for part in content if isinstance(content, list) else ():
            if isinstance(part, dict):
                types.add("prompt_embeds" if "prompt_embeds" in part else str(part.get("type")))
    return types
