"""Scripted answers for agents, since a tiny model cannot call their tools."""

import json

from tests.support.router_rig import event, replying, streaming

TOO_LONG = "This model's maximum context length is 100 tokens. However, your prompt contains more."


def refusing(message):
    return replying(400, {"error": {"message": message, "type": "BadRequestError", "code": 400}})


def calling(name, arguments, *, stream=True):
    """An answer that is one call of a tool."""
    function = {"name": name, "arguments": json.dumps(arguments)}
    said = {"tool_calls": [{"index": 0, "id": "call_1", "type": "function", "function": function}]}
    choice = {"index": 0, "delta" if stream else "message": said, "finish_reason": "tool_calls"}
    answer = {"id": "c", "model": "m", "choices": [choice]}
    return streaming(event(answer), b"data: [DONE]\n\n") if stream else replying(200, answer)


def roles_of(chat):
    return [message["role"] for message in chat["messages"]]
