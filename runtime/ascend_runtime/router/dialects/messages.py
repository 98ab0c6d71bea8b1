"""Anthropic's Messages API: its answers, events and errors."""

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.blocks import Block, BlockDialect, new_id
from ascend_runtime.router.dialects.messages_request import chat_prompt, chat_request
from ascend_runtime.router.dialects.openai import Dialect
from ascend_runtime.router.dialects.reading import Fields
from ascend_runtime.router.errors import CONTEXT_LENGTH_EXCEEDED

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
# For each kind of block, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool": ("input_json_delta", "partial_json"),
}
_CACHE_FIELDS = {
    "cached_tokens": "cache_read_input_tokens",
    "created_cache_tokens": "cache_creation_input_tokens",
}


def _error_of(error: RequestError) -> Object:
    other = "api_error" if error.status >= 500 else "invalid_request_error"
    kind = _ERROR_TYPES.get(error.status, other)
    # Agents shorten their history on these words.
    lead = "prompt is too long. " if error.code == CONTEXT_LENGTH_EXCEEDED else ""
    return {"type": "error", "error": {"type": kind, "message": lead + error.message}}


def _content_block(block: Block) -> Object:
    if block.kind == "tool":
        arguments = block.parsed_arguments() or {}
        return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments}
    if block.kind == "reasoning":
        # Clients require a signature and send it back; nothing here checks it.
        signature = block.id if block.pieces else ""
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


class Messages(BlockDialect):
    """`/v1/messages`."""

    def __init__(self) -> None:
        super().__init__()
        self._id = new_id("msg")
        self._limit = 0

    def request(self, body: Object) -> Object:
        chat = chat_request(Fields(body))
        self._limit = chat["max_tokens"]
        return chat

    def error(self, error: RequestError) -> Object:
        return _error_of(error)

    def error_event(self, error: RequestError) -> bytes:
        self._emit(_error_of(error))
        return self._take_events()

    def _whole(self) -> Object:
        return self._message(list(map(_content_block, self.blocks))) | self._stop()

    def _message(self, content: list[Object]) -> Object:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> Object:
        if self.is_cut_off:
            is_full = (
                self.finish_reason == "length" and self._usage()["output_tokens"] < self._limit
            )
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
            return {"stop_reason": reason, "stop_sequence": None}
        if any(block.kind == "tool" for block in self.blocks):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        return {"stop_reason": "end_turn", "stop_sequence": None}

    def _usage(self) -> Object:
        """Here `input_tokens` leaves out what was read from the cache or written to it."""
        details = self.usage.get("prompt_tokens_details") or {}
        cache = {
            ours: details[name]
            for name, ours in _CACHE_FIELDS.items()
            if details.get(name) is not None
        }
        return {
            "input_tokens": max(self.usage.get("prompt_tokens", 0) - sum(cache.values()), 0),
            "output_tokens": self.usage.get("completion_tokens") or 0,
            **cache,
        }

    def _on_begin(self) -> None:
        self._emit({"type": "message_start", "message": self._message([])})

    def _on_open(self, block: Block) -> None:
        start = {"index": block.index, "content_block": _content_block(block)}
        self._emit({"type": "content_block_start", **start})

    def _on_text(self, block: Block, text: str, logprobs: list[Object]) -> None:
        kind, name = _DELTAS[block.kind]
        self._emit_delta(block, {"type": kind, name: text})

    def _on_close(self, block: Block) -> None:
        if block.kind == "reasoning":
            self._emit_delta(block, {"type": "signature_delta", "signature": block.id})
        self._emit({"type": "content_block_stop", "index": block.index})

    def _on_end(self) -> None:
        self._emit({"type": "message_delta", "delta": self._stop(), "usage": self._usage()})
        self._emit({"type": "message_stop"})

    def _emit_delta(self, block: Block, delta: Object) -> None:
        self._emit({"type": "content_block_delta", "index": block.index, "delta": delta})


class TokenCount(Dialect):
    """`/v1/messages/count_tokens`, which tokenises the chat that `Messages` would send."""

    translates = True

    def request(self, body: Object) -> Object:
        return chat_prompt(Fields(body))

    def answer(self, answer: Object) -> Object:
        return {"input_tokens": answer["count"]}

    def error(self, error: RequestError) -> Object:
        return _error_of(error)
