"""A checked request for text, and what prefill and decode are sent for it."""

from collections.abc import Collection
from typing import Self

import msgspec
import orjson
from msgspec.structs import replace

from ascend_runtime.kube import Object
from ascend_runtime.router.protocol.prefix import Prefix, prefix_of

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"

DEFAULT_COMPLETION_TOKENS = 16
# Prefill hands its KV over only if it finishes by length, so nothing else may end it.
_ONE_TOKEN = {"stream": False, "max_tokens": 1, "min_tokens": 1, "ignore_eos": True}
_NOT_FOR_ONE_TOKEN = (
    "stream_options",
    "max_completion_tokens",
    "stop",
    "stop_token_ids",
    "repetition_detection",
    "return_token_ids",
)
ASK_FOR_TRANSFER = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")),
}


class Inference(msgspec.Struct):
    """A chat or completion request. It is never changed; its methods return new ones."""

    path: str
    # Numbers, booleans and short strings.
    fields: Object
    # The other fields, as JSON. Parsed, they can take many times their size; this way, all
    # calls to engines share one copy.
    serialised: dict[str, bytes]
    # Each prompt as JSON, if there are several. They are then not in `serialised`.
    prompts: list[bytes]
    choices: int
    # Of the first prompt, if there are several.
    prefix: Prefix
    prefix_seed: int
    has_embeds: bool = False
    scores_prompt: bool = False
    # Whether a stream ends with its usage.
    wants_usage: bool = False
    # Whether a stream of one choice can go on from its token ids, or must be generated again.
    continuable: bool = False
    # Replaces a chat's messages; vLLM takes it only inside `kv_transfer_params`.
    chat_token_ids: orjson.Fragment | None = None

    @property
    def streamed(self) -> bool:
        return bool(self.fields.get("stream"))

    @property
    def max_tokens(self) -> int | None:
        if self.path == COMPLETIONS:
            given: int | None = self.fields.get("max_tokens")
            return DEFAULT_COMPLETION_TOKENS if given is None else given
        return self.fields.get("max_completion_tokens") or self.fields.get("max_tokens")

    @property
    def why_no_transfer(self) -> str | None:
        """A KV transfer holds one prompt of tokens, can be pulled once, and carries no logits."""
        if self.fields.get("use_beam_search"):
            return "beam-search"
        if self.has_embeds:
            return "prompt-embeds"
        if self.scores_prompt:
            return "prompt-logprobs"
        if self.choices > 1:
            return "several-prompts" if self.prompts else "several-choices"
        return None

    @property
    def only_computes_prompts(self) -> bool:
        """Whether it takes no decode step. Each step of a beam search is a new prompt."""
        return bool(self.fields.get("use_beam_search")) or self.max_tokens in (0, 1)

    def changed(self, changes: Object, without: Collection[str] = ()) -> Self:
        """The same request, with some small fields set and others removed."""
        fields, serialised = self.fields | changes, self.serialised.copy()
        for name in fields.keys() & without:
            del fields[name]
        for name in serialised.keys() & (*without, *changes):
            del serialised[name]
        return replace(self, fields=fields, serialised=serialised)

    def for_one_token(self) -> Self:
        """The request that makes an engine compute the prompt, and stop."""
        return self.changed(_ONE_TOKEN, without=_NOT_FOR_ONE_TOKEN)

    def choice(self, index: int) -> Self:
        """The request for one choice, numbered and seeded as vLLM does it."""
        prompt, number = divmod(index, self.fields.get("n") or 1)
        seed = self.fields.get("seed")
        single = self.changed({} if seed in (None, -1) else {"seed": seed + number}, ["n"])
        if self.prompts:
            single.serialised["prompt"] = self.prompts[prompt]
            single.prefix = prefix_of(self.prompts[prompt], self.prefix_seed)
        return replace(single, prompts=[], choices=1)

    def continued(self, token_ids: bytes, generated: int) -> Self:
        """The request for the rest of the answer. Text would not tokenise back to the same ids."""
        rest = self.changed({}, without=["truncate_prompt_tokens"])
        if self.path == COMPLETIONS:
            rest.serialised["prompt"], rest.fields["max_tokens"] = token_ids, self.max_tokens
        else:
            rest.chat_token_ids = orjson.Fragment(token_ids)
        for limit in ("max_tokens", "max_completion_tokens", "min_tokens"):
            if given := rest.fields.get(limit):
                rest.fields[limit] = max(given - generated, int(limit != "min_tokens"))
        return rest

    def body(self, transfer: Object | None = None) -> list[bytes]:
        """The pieces of the JSON that an engine gets, with these `kv_transfer_params`."""
        if self.chat_token_ids:
            transfer = (transfer or {}) | {"prompt_token_ids": self.chat_token_ids}
        fields = self.fields | {"kv_transfer_params": transfer} if transfer else self.fields
        pieces, comma = [orjson.dumps(fields)[:-1]], b"," if fields else b""
        for name, value in self.serialised.items():
            pieces += b"%b%b:" % (comma, orjson.dumps(name)), value
            comma = b","
        if self.prompts:
            pieces += comma + b'"prompt":[', b",".join(self.prompts), b"]"
        pieces.append(b"}")
        return pieces
