"""One chat in each of the three dialects, through its maker's own client."""

import json
from dataclasses import dataclass, field

import anthropic
import openai

DIALECTS = ("chat", "responses", "messages")
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}


@dataclass
class Reply:
    """What a client saw. `text` grows while a stream runs."""

    text: str = ""
    calls: list = field(default_factory=list)
    # Prompt tokens, those of them that were cached, and output tokens.
    usage: tuple = ()


class Clients:
    def __init__(self, url, key="none"):
        options = {"api_key": key, "max_retries": 0}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.Anthropic(base_url=url, **options)

    def ask(self, dialect, model, text, tokens, *, stream, tools=False, reply=None, **extra):
        """Ask greedily. With `tools`, the model may call one named `weather`."""
        reply = reply or Reply()
        fields = {"model": model, "extra_body": {"temperature": 0, "ignore_eos": True} | extra}
        messages = [{"role": "user", "content": text}]
        getattr(self, f"_{dialect}")(reply, messages, tokens, stream, tools, fields)
        return reply

    def _chat(self, reply, messages, tokens, stream, tools, fields):
        fields |= {"messages": messages, "max_tokens": tokens}
        if tools:
            function = {"name": "weather", "parameters": SCHEMA}
            fields["tools"] = [{"type": "function", "function": function}]
        if stream:
            fields["stream_options"] = {"include_usage": True}
        answer = self.openai.chat.completions.create(**fields, stream=stream)
        ids, name, arguments = set(), "", ""
        for chunk in answer if stream else [answer]:
            ids.add(chunk.id)
            for choice in chunk.choices:
                said = choice.delta if stream else choice.message
                reply.text += said.content or ""
                for call in said.tool_calls or ():
                    name += call.function.name or ""
                    arguments += call.function.arguments or ""
        assert len(ids) == 1
        reply.calls = [(name, json.loads(arguments))] if name else []
        usage = chunk.usage
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
        reply.usage = usage.prompt_tokens, cached, usage.completion_tokens

    def _responses(self, reply, messages, tokens, stream, tools, fields):
        fields |= {"input": messages, "max_output_tokens": tokens}
        if tools:
            fields["tools"] = [{"type": "function", "name": "weather", "parameters": SCHEMA}]
        if stream:
            with self.openai.responses.stream(**fields) as events:
                for event in events:
                    if event.type == "response.output_text.delta":
                        reply.text += event.delta
            answer = event.response
            assert reply.text == answer.output_text
        else:
            answer = self.openai.responses.create(**fields)
        reply.text, usage = answer.output_text, answer.usage
        calls = [item for item in answer.output if item.type == "function_call"]
        reply.calls = [(call.name, json.loads(call.arguments)) for call in calls]
        cached = usage.input_tokens_details.cached_tokens
        reply.usage = usage.input_tokens, cached, usage.output_tokens

    def _messages(self, reply, messages, tokens, stream, tools, fields):
        fields |= {"messages": messages, "max_tokens": tokens}
        if tools:
            fields["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        if stream:
            with self.anthropic.messages.stream(**fields) as events:
                for text in events.text_stream:
                    reply.text += text
                answer = events.get_final_message()
        else:
            answer = self.anthropic.messages.create(**fields)
        reply.text = "".join(block.text for block in answer.content if block.type == "text")
        reply.calls = [(b.name, b.input) for b in answer.content if b.type == "tool_use"]
        usage = answer.usage
        cached = usage.cache_read_input_tokens or 0
        prompt = usage.input_tokens + cached + (usage.cache_creation_input_tokens or 0)
        reply.usage = prompt, cached, usage.output_tokens
