"""Translate a request of OpenAI's Responses API to a chat request."""

from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.reading import (
    SHARED_FIELDS,
    Fields,
    add_message,
    content_of,
    text_part,
    tool_call,
)
from ascend_runtime.router.dialects.responses_tools import CUSTOM_ARGUMENT, Tools, function_name
from ascend_runtime.router.protocol.json_body import to_json

_NEEDS_STATE = ("previous_response_id", "conversation", "background", "prompt")
_ITEMS = (
    *("message", "reasoning", "additional_tools"),
    *("function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"),
    # A history that began at OpenAI may have these. They hold no results, so nothing is lost.
    "web_search_call",
)
_TEXT_FIELDS = {"input_text": "text", "output_text": "text", "refusal": "refusal"}


def chat_request(request: Fields, tools: Tools) -> Object:
    """The chat request. `tools` learns what is needed to name the calls in its answer."""
    for name in _NEEDS_STATE:
        if request.values.get(name):
            message = "Remove `{}`: this service stores nothing. Send the whole history in `input`."
            raise request.refusal(name, message, "unsupported_parameter")
    chat = request.given(*SHARED_FIELDS, "stop", "user")
    tools.add(request)
    chat["messages"] = _messages(request, tools)
    if (limit := request.get("max_output_tokens", int, float)) is not None:
        chat["max_tokens"] = limit
    if request.get("stream", bool):
        chat["stream_options"] = {"include_usage": True}
    if request.one_of("truncation", "auto", "disabled", default="disabled") == "auto":
        chat |= {"truncate_prompt_tokens": -1, "truncation_side": "left"}
    if effort := request.object("reasoning").get("effort", str):
        chat["reasoning_effort"] = effort
    if "message.output_text.logprobs" in (request.get("include", list) or ()):
        chat |= {"logprobs": True, "top_logprobs": request.get("top_logprobs", int) or 0}
    form = request.object("text").object("format")
    kind = form.one_of("type", "text", "json_object", "json_schema", default="text")
    if kind != "text":
        chat["response_format"] = {"type": kind}
    if kind == "json_schema":
        schema = {"name": "answer", "schema": form.require("schema", dict)}
        chat["response_format"]["json_schema"] = schema | form.given("name", "strict")
    return chat | tools.chat_fields(request)


def _messages(request: Fields, tools: Tools) -> list[Object]:
    messages: list[Object] = []
    if instructions := request.get("instructions", str):
        add_message(messages, "system", instructions)
    if isinstance(given := request.require("input", str, list), str):
        return [*messages, {"role": "user", "content": given}]
    for item in request.objects("input"):
        _refuse_reference(item)
        kind = item.one_of("type", *_ITEMS, default="message")
        if kind == "message":
            _add_message(messages, item)
        elif kind in ("function_call", "custom_tool_call"):
            call = tool_call(item.require("call_id", str), function_name(item), _arguments(item))
            _assistant_turn(messages).setdefault("tool_calls", []).append(call)
        elif kind in ("function_call_output", "custom_tool_call_output"):
            call_id, output = item.require("call_id", str), _content(item, "output")
            messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
        elif kind == "reasoning":
            parts = list(item.objects("content")) or item.objects("summary")
            if reasoning := "".join(part.require("text", str) for part in parts):
                _assistant_turn(messages, "reasoning")["reasoning"] = reasoning
        elif kind == "additional_tools":
            tools.add(item)
    return messages


def _refuse_reference(item: Fields) -> None:
    if item.values.get("type") == "item_reference" or item.values.keys() == {"id"}:
        message = (
            "`{}` names a stored item, and this service stores nothing. Set `store: false`, so "
            "that your client sends whole items."
        )
        raise item.refusal("id", message, "unsupported_parameter")


def _arguments(call: Fields) -> str:
    if call.values["type"] == "custom_tool_call":
        return to_json({CUSTOM_ARGUMENT: call.require("input", str)}).decode()
    return str(call.require("arguments", str))


def _add_message(messages: list[Object], item: Fields) -> None:
    role = item.one_of("role", "user", "assistant", "system", "developer")
    content = _content(item, "content")
    if role == "assistant":
        _assistant_turn(messages, "content")["content"] = content
    else:
        add_message(messages, "user" if role == "user" else "system", content)


def _assistant_turn(messages: list[Object], to_set: str | None = None) -> Object:
    """The message that consecutive items of reasoning, text and tool calls make up together."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(to_set or ""):
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def _content(item: Fields, name: str) -> str | list[Object]:
    if isinstance(content := item.require(name, str, list), str):
        return content
    parts = []
    for part in item.objects(name):
        kind = part.one_of("type", *_TEXT_FIELDS, "input_image")
        if kind == "input_image":
            parts.append(
                {"type": "image_url", "image_url": {"url": part.require("image_url", str)}}
            )
        else:
            parts.append(text_part(part.require(_TEXT_FIELDS[kind], str)))
    return content_of(parts)
