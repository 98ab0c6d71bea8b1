"""Translate a request of Anthropic's Messages API to a chat request."""

from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.reading import (
    SHARED_FIELDS,
    Fields,
    content_of,
    text_part,
    tool_call,
)
from ascend_runtime.router.protocol.json_body import to_json
from ascend_runtime.router.protocol.requests import refuse_reserved_stop

# Claude Code sends this as a system block. It differs in each request, and would spoil the cache.
_BILLING_LINE = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_BLOCKS = {
    "user": ("text", "image", "tool_result"),
    "assistant": ("text", "tool_use", "thinking", "redacted_thinking"),
}


def chat_prompt(request: Fields) -> Object:
    """The fields that decide the prompt's tokens, which counting and generating share."""
    request.require("messages", list)
    system, messages = _system_texts(request, "system"), []
    for message in request.objects("messages"):
        role = message.one_of("role", "user", "assistant", "system")
        if role == "system":
            # Many templates take a system message only at the start.
            system += _system_texts(message, "content")
        else:
            messages += _chat_messages(message, role)
    if system:
        messages.insert(0, {"role": "system", "content": "".join(system)})
    prompt = {"messages": messages, **request.given("model")}
    if messages and messages[-1]["role"] == "assistant" and messages[-1]["content"]:
        prompt |= {"continue_final_message": True, "add_generation_prompt": False}
    if tools := [_tool(tool) for tool in request.objects("tools")]:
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
    if (choice := request.object("tool_choice")).values and "tools" in chat:
        kind = choice.one_of("type", *_TOOL_CHOICES, "tool")
        chat["tool_choice"] = _TOOL_CHOICES.get(kind) or {
            "type": "function",
            "function": {"name": choice.require("name", str)},
        }
        chat["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use", bool)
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


def _system_texts(holder: Fields, name: str) -> list[str]:
    content = holder.get(name, str, list)
    blocks = () if isinstance(content, str) else holder.objects(name)
    texts = [content] if isinstance(content, str) else [b.require("text", str) for b in blocks]
    return [text for text in texts if text and not text.startswith(_BILLING_LINE)]


def _chat_messages(message: Fields, role: str) -> list[Object]:
    """Each result of a tool becomes a message of its own, before the rest of the user's turn."""
    if isinstance(content := message.require("content", str, list), str):
        return [{"role": role, "content": content}]
    results: list[Object] = []
    parts: list[Object] = []
    turn: Object = {"role": role}
    for block in message.objects("content"):
        kind = block.one_of("type", *_BLOCKS[role])
        if kind in ("text", "image"):
            parts.append(_part(block))
        elif kind == "thinking":
            turn["reasoning"] = turn.get("reasoning", "") + block.require("thinking", str)
        elif kind == "tool_use":
            arguments = to_json(block.get("input", dict) or {}).decode()
            call = tool_call(block.require("id", str), block.require("name", str), arguments)
            turn.setdefault("tool_calls", []).append(call)
        elif kind == "tool_result":
            result, images = _tool_result(block)
            results.append(result)
            parts += images
    if results and not parts:
        return results
    return [*results, turn | {"content": content_of(parts)}]


def _part(block: Fields) -> Object:
    kind = block.one_of("type", "text", "image", "tool_reference")
    if kind != "image":
        return text_part(block.require("text" if kind == "text" else "tool_name", str))
    source = block.object("source")
    if source.one_of("type", "base64", "url") == "url":
        url = source.require("url", str)
    else:
        url = f"data:{source.require('media_type', str)};base64,{source.require('data', str)}"
    return {"type": "image_url", "image_url": {"url": url}}


def _tool_result(block: Fields) -> tuple[Object, list[Object]]:
    """The tool's message, and its images, which only a user's message can hold."""
    content, images = block.get("content", str, list) or "", []
    if isinstance(content, list):
        parts = [_part(item) for item in block.objects("content")]
        content = "\n".join(part["text"] for part in parts if part["type"] == "text")
        images = [part for part in parts if part["type"] != "text"]
    call_id = block.require("tool_use_id", str)
    return {"role": "tool", "tool_call_id": call_id, "content": content}, images


def _tool(tool: Fields) -> Object:
    if tool.get("type", str) not in (None, "custom"):
        message = "Remove the tool at `{}`: only tools with an `input_schema` are served."
        raise tool.refusal("type", message, "unsupported_tool")
    function = {"name": tool.require("name", str), **tool.given("description", "strict")}
    function["parameters"] = schema = tool.require("input_schema", dict)
    schema.setdefault("type", "object")
    return {"type": "function", "function": function}
