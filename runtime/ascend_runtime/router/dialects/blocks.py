"""Cut a chat answer into consecutive blocks of reasoning, text and tool calls.

The Responses and Messages APIs both present an answer so, and differ in their events.
"""

import re
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

import orjson

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.openai import Dialect

# vLLM's words for a `max_tokens` that does not fit beside the prompt (before 0.35), or at all.
_NO_ROOM = re.compile(r"you requested [1-9]\d* output tokens|request fewer output tokens")
_NO_REASONING = "thinking_token_budget is set but"

Kind = Literal["reasoning", "text", "tool"]


def new_id(prefix: str) -> str:
    """A random id, such as `msg_…`."""
    return f"{prefix}_{secrets.token_hex(16)}"


@dataclass
class Block:
    """One part of an answer. A tool call's text is its arguments."""

    kind: Kind
    index: int
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Object] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def parsed_arguments(self) -> Object | None:
        """A tool call's arguments, or None if they are no whole JSON object."""
        try:
            arguments = orjson.loads(self.text or "{}")
        except orjson.JSONDecodeError:
            return None
        return arguments if isinstance(arguments, dict) else None


class BlockDialect(Dialect, ABC):
    """Follows a chat answer, and tells its subclass where blocks open, grow and close."""

    translates = True

    def __init__(self) -> None:
        self.model = ""
        self.blocks: list[Block] = []
        self.usage: Object = {}
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        # The engines' fields that were taken out after a refusal.
        self._withdrawn: set[str] = set()
        self._events: list[bytes] = []
        self._begun = False
        # An unstreamed answer needs no events.
        self._is_whole = False
        self._open: Block | None = None
        self._tool_index: int | None = None
        # What arrives in the middle of a tool call waits for the call's end.
        self._delayed: list[tuple[Kind, str]] = []

    @property
    def is_cut_off(self) -> bool:
        """Whether the answer ran out of tokens. vLLM hides that once a tool call has begun."""
        if self.finish_reason != "tool_calls":
            return self.finish_reason == "length"
        return any(b.kind == "tool" and b.parsed_arguments() is None for b in self.blocks[-1:])

    def after_refusal(self, refusal: RequestError) -> Object:
        """In these APIs a limit is an upper bound, and a model that cannot reach it still answers.

        Without `max_tokens` the engine stops at the model's length, which comes first. An engine
        without a reasoning parser gives no thinking, so it keeps any budget.
        """
        if _NO_ROOM.search(refusal.message):
            name = "max_tokens"
        elif refusal.message.startswith(_NO_REASONING):
            name = "thinking_token_budget"
        else:
            return {}
        if name in self._withdrawn:
            return {}
        self._withdrawn.add(name)
        return {name: None}

    def answer(self, answer: Object) -> Object:
        self._is_whole = True
        choice = answer["choices"][0]
        message = choice["message"]
        calls = [call | {"index": i} for i, call in enumerate(message.get("tool_calls") or ())]
        self._take(answer | {"choices": [choice | {"delta": message | {"tool_calls": calls}}]})
        self._close_last()
        return self._whole()

    def events(self, chunks: list[Object]) -> bytes:
        for chunk in chunks:
            self._take(chunk)
        return self._take_events()

    def end(self) -> bytes:
        self._close_last()
        self._on_end()
        return self._take_events()

    def _emit(self, event: Object) -> None:
        if not self._is_whole:
            self._events.append(
                b"event: %b\ndata: %b\n\n" % (event["type"].encode(), orjson.dumps(event))
            )

    def _take_events(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)

    def _take(self, chunk: Object) -> None:
        self.usage = chunk.get("usage") or self.usage
        if not self._begun:
            self._begun, self.model = True, chunk.get("model") or self.model
            self._on_begin()
        for choice in chunk.get("choices") or ():
            delta = choice.get("delta") or {}
            if reasoning := delta.get("reasoning"):
                self._add("reasoning", reasoning)
            if text := delta.get("content"):
                self._add("text", text, (choice.get("logprobs") or {}).get("content"))
            for call in delta.get("tool_calls") or ():
                self._add_to_call(call)
            if choice.get("finish_reason"):
                self.finish_reason = choice["finish_reason"]
                self.stop_reason = choice.get("stop_reason")

    def _add(self, kind: Kind, text: str, logprobs: list[Object] | None = None) -> None:
        block = self._open
        if block and block.kind == "tool":
            return self._delayed.append((kind, text))
        if not block or block.kind != kind:
            block = self._start(kind, new_id("msg" if kind == "text" else "rs"))
        self._grow(block, text, logprobs or [])

    def _add_to_call(self, call: Object) -> None:
        index, function, block = call.get("index", 0), call.get("function") or {}, self._open
        if not block or index != self._tool_index:
            if self._tool_index is not None and index < self._tool_index:
                message = "The engine's tool parser mixed two calls. Retry without `stream`."
                raise RequestError(502, "interleaved_tool_calls", message)
            self._close_call()
            self._tool_index = index
            block = self._start("tool", call.get("id") or new_id("call"), function.get("name"))
        if arguments := function.get("arguments"):
            self._grow(block, arguments, [])

    def _start(self, kind: Kind, block_id: str, name: str | None = None) -> Block:
        self._close()
        self._open = block = Block(kind, len(self.blocks), block_id, name or "")
        self.blocks.append(block)
        self._on_open(block)
        return block

    def _grow(self, block: Block, text: str, logprobs: list[Object]) -> None:
        block.pieces.append(text)
        block.logprobs += logprobs
        self._on_text(block, text, logprobs)

    def _close(self) -> None:
        if block := self._open:
            self._open = None
            self._on_close(block)

    def _close_call(self) -> None:
        self._close()
        delayed, self._delayed = self._delayed, []
        # The line breaks between two calls are no part of the answer.
        if any(text.strip() for _, text in delayed):
            for kind, text in delayed:
                self._add(kind, text)

    def _close_last(self) -> None:
        if not self.blocks:
            self._start("text", new_id("msg"))
        self._close_call()
        self._close()

    @abstractmethod
    def _whole(self) -> Object: ...

    @abstractmethod
    def _on_begin(self) -> None: ...

    @abstractmethod
    def _on_open(self, block: Block) -> None: ...

    @abstractmethod
    def _on_text(self, block: Block, text: str, logprobs: list[Object]) -> None: ...

    @abstractmethod
    def _on_close(self, block: Block) -> None: ...

    @abstractmethod
    def _on_end(self) -> None: ...
