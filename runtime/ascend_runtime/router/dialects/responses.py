"""OpenAI's Responses API, without stored state: its answers and events."""

import time

import orjson

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.blocks import Block, BlockDialect, new_id
from ascend_runtime.router.dialects.reading import Fields
from ascend_runtime.router.dialects.responses_request import chat_request
from ascend_runtime.router.dialects.responses_tools import CUSTOM_ARGUMENT, Tools
from ascend_runtime.router.errors import CONTEXT_LENGTH_EXCEEDED
from ascend_runtime.router.protocol.json_body import to_json

# The fields of a request that its response repeats, with their defaults.
_REPEATED: Object = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": None,
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
    "truncation": "disabled",
    "user": None,
}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "tool": "response.function_call_arguments",
}


def _part(block: Block) -> Object:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {
        "type": "output_text",
        "text": block.text,
        "annotations": [],
        "logprobs": block.logprobs,
    }


def _custom_input(block: Block) -> str:
    """If the model broke the schema, the tool gets what it wrote, and can say what is wrong."""
    text = (block.parsed_arguments() or {}).get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else block.text


class Responses(BlockDialect):
    """`/v1/responses`."""

    def __init__(self) -> None:
        super().__init__()
        self._id, self._created = new_id("resp"), int(time.time())
        self._repeated: Object = {}
        self._tools = Tools()
        self._is_streamed = False
        self._closed_items: list[Object] = []
        self._sequence_number = 0

    def request(self, body: Object) -> Object:
        request = Fields(body)
        chat = chat_request(request, self._tools)
        self.model, self._is_streamed = request.get("model", str) or "", bool(chat.get("stream"))
        given = request.given(*_REPEATED)
        self._repeated = _REPEATED | {n: orjson.Fragment(to_json(v)) for n, v in given.items()}
        return chat

    def reports_in_stream(self, error: RequestError) -> bool:
        # Codex looks for this code only in a `response.failed` event.
        return self._is_streamed and error.code == CONTEXT_LENGTH_EXCEEDED

    def error_event(self, error: RequestError) -> bytes:
        if not self._sequence_number:
            self._on_begin()
        report = {"code": error.code, "message": error.message, "param": error.param}
        # OpenAI's client raises only on an event that has an `error`.
        self._emit({"type": "error", **report, **self.error(error)})
        code = error.code if error.code == CONTEXT_LENGTH_EXCEEDED else "server_error"
        failure = {"code": code, "message": error.message}
        self._emit(
            {"type": "response.failed", "response": self._response("failed") | {"error": failure}}
        )
        return self._take_events()

    def _emit(self, event: Object) -> None:
        event["sequence_number"] = self._sequence_number
        self._sequence_number += 1
        super()._emit(event)

    def _response(self, status: str) -> Object:
        return {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": self._closed_items,
            "store": False,
            "usage": None,
            **self._repeated,
        }

    def _whole(self) -> Object:
        response = self._response("incomplete" if self.is_cut_off else "completed")
        if self.is_cut_off:
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response | {"usage": self._usage()}

    def _usage(self) -> Object:
        prompt, output = (self.usage.get(f"{side}_tokens", 0) for side in ("prompt", "completion"))
        cache = self.usage.get("prompt_tokens_details") or {}
        reasoning = (self.usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
        return {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": cache.get("cached_tokens") or 0,
                "cache_write_tokens": cache.get("created_cache_tokens") or 0,
            },
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": reasoning or 0},
            "total_tokens": prompt + output,
        }

    def _item(self, block: Block, status: str) -> Object:
        item: Object = {"id": self._item_id(block), "status": status}
        if block.kind == "tool":
            tool = self._tools.called(block.name)
            item |= {"call_id": block.id, "name": tool.name}
            if tool.namespace:
                item["namespace"] = tool.namespace
            if tool.is_custom:
                return item | {"type": "custom_tool_call", "input": _custom_input(block)}
            return item | {"type": "function_call", "arguments": block.text}
        item["content"] = [] if status == "in_progress" else [_part(block)]
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "tool" and self._tools.called(block.name).is_custom

    @staticmethod
    def _item_id(block: Block) -> str:
        return f"fc_{block.id}" if block.kind == "tool" else block.id

    def _emit_about(self, block: Block, kind: str, **fields: object) -> None:
        place: Object = {"item_id": self._item_id(block), "output_index": block.index}
        if block.kind != "tool":
            place["content_index"] = 0
        self._emit({"type": kind, **place, **fields})

    def _on_begin(self) -> None:
        for kind in ("response.created", "response.in_progress"):
            self._emit({"type": kind, "response": self._response("in_progress")})

    def _on_open(self, block: Block) -> None:
        added = {"output_index": block.index, "item": self._item(block, "in_progress")}
        self._emit({"type": "response.output_item.added", **added})
        if block.kind != "tool":
            self._emit_about(block, "response.content_part.added", part=_part(block))

    def _on_text(self, block: Block, text: str, logprobs: list[Object]) -> None:
        if self._is_custom(block):
            # Its input is known only once the JSON around it is whole.
            return
        more = {"logprobs": logprobs} if block.kind == "text" else {}
        self._emit_about(block, f"{_EVENTS[block.kind]}.delta", delta=text, **more)

    def _on_close(self, block: Block) -> None:
        item = self._item(block, "incomplete" if self.is_cut_off else "completed")
        self._closed_items.append(item)
        done = f"{_EVENTS[block.kind]}.done"
        if self._is_custom(block):
            self._emit_about(block, "response.custom_tool_call_input.delta", delta=item["input"])
            self._emit_about(block, "response.custom_tool_call_input.done", input=item["input"])
        elif block.kind == "tool":
            self._emit_about(block, done, name=item["name"], arguments=block.text)
        else:
            more = {"logprobs": block.logprobs} if block.kind == "text" else {}
            self._emit_about(block, done, text=block.text, **more)
            self._emit_about(block, "response.content_part.done", part=_part(block))
        self._emit({"type": "response.output_item.done", "output_index": block.index, "item": item})

    def _on_end(self) -> None:
        response = self._whole()
        self._emit({"type": f"response.{response['status']}", "response": response})
