"""Translate a request of Anthropic's Messages API to a chat request."""

from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.reading import (
    SHARED_FIELDS,
    Fields,
    add_message,
    content_of,
    named_function,
    text_part,
    tool_call,
    tool_choice,
)
from ascend_runtime.router.protocol.json_body import to_json
from ascend_runtime.router.protocol.requests import refuse_reserved_stop

# Claude Code sends this as a system block. It differs in each request, and would spoil the cache.
_BILLING_LINE = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_OWN_TOOLS = (None, "custom")
_PARTS = ("text", "image", "document", "search_result")
_BLOCKS = {
    "user": (*_PARTS, "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


def chat_prompt(request: Fields) -> Object:
    """The fields that decide the prompt's tokens, which counting and generating share."""
    request.require("messages", list)
    messages: list[Object] = []
    _add_system(messages, request, "system")
    for message in request.objects("messages"):
        role = message.one_of("role", "user", "assistant", "system")
        if role == "system":
            _add_system(messages, message, "content")
        else:
            _add_turn(messages, message, role)
    prompt = {"messages": messages, **request.given("model")}
    if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]:
        prompt |= {"continue_final_message": True, "add_generation_prompt": False}
    # The vendor's own tools have no schema to show to a model, so they are left out.
    offered = (tool for tool in request.objects("tools") if tool.get("type", str) in _OWN_TOOLS)
    if tools := list(map(_tool, offered)):
        prompt["tools"] = tools
    template = _template_settings(request) | (request.get("chat_template_kwargs", dict) or {})
    return prompt | ({"chat_template_kwargs": template} if template else {})


def chat_request(request: Fields) -> Object:
    """The whole request."""
    chat = request.given(*SHARED_FIELDS) | chat_prompt(request)
    chat["max_tokens"] = request.require("max_tokens", int, float)
    if stop := request.get("stop_sequences", list):
        refuse_reserved_stop(stop, "stop_sequences")
        chat["stop"] = stop
    if request.get("stream", bool):
        # The first event must already say how long the prompt is.
        chat["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    if (choice := request.object("tool_choice")).values:
        kind = choice.one_of("type", *_TOOL_CHOICES, "tool")
        chosen = _TOOL_CHOICES.get(kind) or named_function(choice.require("name", str))
        chat |= tool_choice(request, chosen, chat.get("tools", []))
        if "tools" in chat:
            chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use", bool)
    if (budget := request.object("thinking").get("budget_tokens", int)) is not None:
        chat["thinking_token_budget"] = budget
    output = request.object("output_config")
    if (form := output.object("format")).values:
        schema = {"name": "answer", "schema": form.require("schema", dict)}
        chat["response_format"] = {"type": "json_schema", "json_schema": schema}
    if effort := output.get("effort", str):
        chat["reasoning_effort"] = effort
    return chat


def _template_settings(request: Fields) -> Object:
    settings: Object = {}
    if effort := request.object("output_config").get("effort", str):
        settings = {"reasoning_effort": effort, "enable_thinking": True}
    if thinking := request.object("thinking").get("type", str):
        settings["enable_thinking"] = thinking != "disabled"
    return settings


def _add_system(messages: list[Object], holder: Fields, name: str) -> None:
    content = holder.get(name, str, list)
    blocks = () if isinstance(content, str) else holder.objects(name)
    texts = [content] if isinstance(content, str) else [b.require("text", str) for b in blocks]
    if text := "".join(text for text in texts if not text.startswith(_BILLING_LINE)):
        add_message(messages, "system", text)


def _add_turn(messages: list[Object], message: Fields, role: str) -> None:
    """Each result of a tool becomes a message of its own, before the rest of the user's turn."""
    content = message.require("content", str, list)
    parts = [text_part(content)] if isinstance(content, str) else []
    turn: Object = {"role": role}
    has_results = False
    for block in () if isinstance(content, str) else message.objects("content"):
        kind = block.one_of("type", *_BLOCKS[role])
        if kind in _PARTS:
            parts += _parts(block)
        elif kind == "thinking":
            turn["reasoning"] = turn.get("reasoning", "") + block.require("thinking", str)
        elif kind == "tool_use":
            arguments = to_json(block.get("input", dict) or {}).decode()
            call = tool_call(block.require("id", str), block.require("name", str), arguments)
            turn.setdefault("tool_calls", []).append(call)
        elif kind == "tool_result":
            result, images = _tool_result(block)
            messages.append(result)
            parts += images
            has_results = True
    if role == "assistant":
        messages.append(turn | {"content": content_of(parts)})
    elif parts or not has_results:
        add_message(messages, role, content_of(parts))


def _parts(block: Fields) -> list[Object]:
    kind = block.one_of("type", *_PARTS, "tool_reference")
    if kind in ("text", "tool_reference"):
        return [text_part(block.require("text" if kind == "text" else "tool_name", str))]
    if kind == "search_result":
        texts = [block.get("title", str), block.get("source", str)]
        texts += [item.require("text", str) for item in block.objects("content")]
        return [text_part(text) for text in texts if text]
    source = block.object("source")
    if kind == "document":
        if source.get("type", str) != "text":
            raise source.refusal("type", "Send the document as plain text, with `{}` set to text.")
        texts = [block.get("title", str), block.get("context", str), source.require("data", str)]
        return [text_part(text) for text in texts if text]
    if source.one_of("type", "base64", "url") == "url":
        url = source.require("url", str)
    else:
        url = f"data:{source.require('media_type', str)};base64,{source.require('data', str)}"
    return [{"type": "image_url", "image_url": {"url": url}}]


def _tool_result(block: Fields) -> tuple[Object, list[Object]]:
    """The tool's message, and its images, which only a user's message can hold."""
    content, images = block.get("content", str, list) or "", []
    if isinstance(content, list):
        parts = [part for item in block.objects("content") for part in _parts(item)]
        content = "\n".join(part["text"] for part in parts if part["type"] == "text")
        images = [part for part in parts if part["type"] != "text"]
    if block.get("is_error", bool):
        # A chat has no such flag, so the text must say it.
        content = f"Error: {content}"
    call_id = block.require("tool_use_id", str)
    return {"role": "tool", "tool_call_id": call_id, "content": content}, images


def _tool(tool: Fields) -> Object:
    function = {"name": tool.require("name", str), **tool.given("description", "strict")}
    function["parameters"] = schema = tool.require("input_schema", dict)
    schema.setdefault("type", "object")
    return {"type": "function", "function": function}
