"""Read a request that is to be translated, and name the field whenever it is malformed."""

from collections.abc import Iterator
from typing import Any

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object

_KINDS = {
    str: "a string",
    list: "an array",
    dict: "an object",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
}
# vLLM's additions to the chat API, which mean the same in every dialect.
_ENGINE_FIELDS = (
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "include_reasoning",
    "include_stop_str_in_output",
    "logit_bias",
    "media_io_kwargs",
    "min_p",
    "min_tokens",
    "mm_processor_kwargs",
    "presence_penalty",
    "priority",
    "repetition_penalty",
    "seed",
    "session_id",
    "skip_special_tokens",
    "structured_outputs",
    "thinking_token_budget",
    "vllm_xargs",
    "watermarking",
)
SHARED_FIELDS = ("model", "stream", "temperature", "top_k", "top_p", *_ENGINE_FIELDS)


class Fields:
    """A JSON object, and its place in the request."""

    def __init__(self, values: Object, place: str = "") -> None:
        self.values, self._place = values, place

    def get(self, name: str, *kinds: type) -> Any:
        """The field's value, or None if it is absent."""
        value = self.values.get(name)
        if value is not None and type(value) not in kinds:
            raise self._wrong_kind(name, kinds)
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if (value := self.get(name, *kinds)) is None:
            raise self._wrong_kind(name, kinds)
        return value

    def one_of(self, name: str, *choices: str, default: str | None = None) -> str:
        value: str = self.values.get(name) or default or ""
        if value not in choices:
            raise self.refusal(name, f"Give `{{}}` as one of: {', '.join(choices)}.")
        return value

    def object(self, name: str) -> "Fields":
        """A nested object, which is empty if it is absent."""
        return Fields(self.get(name, dict) or {}, f"{self._place}{name}.")

    def objects(self, name: str) -> Iterator["Fields"]:
        """The objects in an array, which may be absent."""
        for index, item in enumerate(self.get(name, list) or ()):
            if type(item) is not dict:
                raise self._wrong_kind(f"{name}[{index}]", (dict,))
            yield Fields(item, f"{self._place}{name}[{index}].")

    def given(self, *names: str) -> Object:
        """Those of these fields that have a value. The engine checks them."""
        return {name: self.values[name] for name in names if self.values.get(name) is not None}

    def refusal(self, name: str, message: str, code: str = "invalid_value") -> RequestError:
        """An error about one field, whose whole name replaces `{}` in the message."""
        return RequestError(400, code, message.format(self._place + name), self._place + name)

    def _wrong_kind(self, name: str, kinds: tuple[type, ...]) -> RequestError:
        wanted = " or ".join(_KINDS[kind] for kind in kinds)
        return self.refusal(name, f"Give `{{}}` as {wanted}.", "invalid_type")


def text_part(text: str) -> Object:
    """A piece of text in a chat message."""
    return {"type": "text", "text": text}


def content_of(parts: list[Object]) -> str | list[Object]:
    """A chat message's content. Text alone is a string, which every template takes."""
    if all(part["type"] == "text" for part in parts):
        # vLLM joins parts in the same way for a template that takes no list.
        return "\n".join(part["text"] for part in parts)
    return parts


def _parts_of(content: str | list[Object]) -> list[Object]:
    return [text_part(content)] if isinstance(content, str) else content


def add_message(messages: list[Object], role: str, content: str | list[Object]) -> None:
    """Add a system or user message, in a form that strict chat templates take too.

    They allow one system message, at the start, and no two user messages in a row. Later
    instructions stay in their place as the user's, so the history before them is still cached.
    """
    if messages and messages[-1]["role"] != "system":
        role = "user"
    if not messages or messages[-1]["role"] != role:
        messages.append({"role": role, "content": content})
    elif isinstance(earlier := messages[-1]["content"], str) and isinstance(content, str):
        messages[-1]["content"] = f"{earlier}\n\n{content}"
    else:
        messages[-1]["content"] = _parts_of(earlier) + _parts_of(content)


def tool_call(call_id: str, name: str, arguments: str) -> Object:
    """An earlier call of a tool, as a chat message holds it."""
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def named_function(name: str) -> Object:
    """The `tool_choice` of a chat that demands this function."""
    return {"type": "function", "function": {"name": name}}


def tool_choice(request: Fields, choice: str | Object, tools: list[Object]) -> Object:
    """A chat's `tool_choice`. Tools that the vendor hosts are not among `tools`."""
    if isinstance(choice, str):
        can_be_met = bool(tools) or choice != "required"
    else:
        can_be_met = any(tool["function"]["name"] == choice["function"]["name"] for tool in tools)
    if not can_be_met:
        raise unmet_tool_choice(request)
    return {"tool_choice": choice} if tools else {}


def unmet_tool_choice(request: Fields) -> RequestError:
    message = "Let `{}` demand only a tool that you define in `tools`: this service hosts none."
    return request.refusal("tool_choice", message, "unsupported_tool")
