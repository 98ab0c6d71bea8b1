"""The tools of a Responses request, as the functions of a chat."""

from typing import Final, NamedTuple

from ascend_runtime.kube import Object
from ascend_runtime.router.dialects.reading import (
    Fields,
    named_function,
    tool_choice,
    unmet_tool_choice,
)

# A custom tool takes free text. Chat has only functions, so the text is their one argument.
CUSTOM_ARGUMENT: Final = "input"


class Tool(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    is_custom: bool = False


def function_name(item: Fields) -> str:
    """The chat's name for the tool that a call or a choice names."""
    return _joined(item.get("namespace", str), item.require("name", str))


def _joined(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _custom_function(tool: Fields) -> Object:
    text: Object = {"type": "string"}
    if (form := tool.object("format")).get("type", str) == "grammar":
        syntax, definition = form.require("syntax", str), form.require("definition", str)
        text["description"] = f"It must follow this {syntax} grammar:\n{definition}"
    schema = {
        "type": "object",
        "properties": {CUSTOM_ARGUMENT: text},
        "required": [CUSTOM_ARGUMENT],
    }
    return {**tool.given("description"), "parameters": schema}


class Tools:
    """Collects what a request offers. Tools that OpenAI defines or hosts are left out."""

    def __init__(self) -> None:
        self._functions: dict[str, Object] = {}
        self._tools: dict[str, Tool] = {}

    def add(self, holder: Fields, namespace: str | None = None) -> None:
        """Add the array `tools` of a request, an item or a namespace."""
        for tool in holder.objects("tools"):
            kind = tool.require("type", str)
            if kind == "namespace" and not namespace:
                self.add(tool, tool.require("name", str))
            elif kind in ("function", "custom"):
                known = Tool(tool.require("name", str), namespace, kind == "custom")
                plain = tool.given("description", "parameters", "strict")
                name = _joined(namespace, known.name)
                function = {"name": name, **(_custom_function(tool) if known.is_custom else plain)}
                self._functions[name] = {"type": "function", "function": function}
                self._tools[name] = known

    def called(self, function: str) -> Tool:
        """The tool behind a call in the chat's answer."""
        return self._tools.get(function) or Tool(function)

    def chat_fields(self, request: Fields) -> Object:
        """The chat's `tools`, and the fields that go with them."""
        # The engines' copy is the only one that a long stream needs.
        functions, self._functions = self._functions, {}
        choice: str | Object
        if not isinstance(request.get("tool_choice", str, dict), dict):
            choice = request.one_of("tool_choice", "auto", "none", "required", default="auto")
        elif (kind := (asked := request.object("tool_choice")).get("type", str)) == "allowed_tools":
            allowed = {function_name(t) for t in asked.objects("tools") if t.get("name", str)}
            functions = {name: found for name, found in functions.items() if name in allowed}
            choice = asked.one_of("mode", "auto", "required")
        elif kind in ("function", "custom"):
            choice = named_function(function_name(asked))
        else:
            raise unmet_tool_choice(request)
        tools = list(functions.values())
        chosen = tool_choice(request, choice, tools)
        return {"tools": tools, **chosen, **request.given("parallel_tool_calls")} if tools else {}
