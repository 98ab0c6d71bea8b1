"""The Responses and Messages APIs, read by their makers' clients with strict validation."""

import json

import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.router_rig import (
    DIES,
    MESSAGES,
    RESPONSES,
    Gate,
    event,
    events_in,
    replying,
    streaming,
    text_of,
)

pytestmark = pytest.mark.asyncio

HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
USAGE = {
    "prompt_tokens": 9,
    "completion_tokens": 4,
    "prompt_tokens_details": {"cached_tokens": 9},
    "completion_tokens_details": {"reasoning_tokens": 1},
}
WEB = {"type": "web_search_20250305", "name": "w"}
HANDED_BACK = {"finish_reason": "stop", "stop_reason": "recomputed"}


def clients(rig, key="none"):
    options = {"api_key": key, "max_retries": 0, "_strict_response_validation": True}
    made = (
        openai.AsyncOpenAI(base_url=rig.url("/v1"), **options),
        anthropic.AsyncAnthropic(base_url=rig.url(""), **options),
    )
    for client in made:
        rig.push_async_callback(client.close)
    return made


def call(call_id, arguments):
    function = {"name": "weather", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function}


def with_tools(stream, last_arguments='{"city": "Rome"}'):
    """An engine's answer with reasoning, text and two tool calls."""
    head, end = {"id": "c", "model": "m"}, {"index": 0, "finish_reason": "tool_calls"}
    calls = [call("one", '{"city": "Oslo"}'), call("two", last_arguments)]
    if not stream:
        message = {"reasoning": "Hm.", "content": "Wait.", "tool_calls": calls}
        return replying(200, head | {"choices": [end | {"message": message}], "usage": USAGE})
    deltas = [
        {"role": "assistant", "content": ""},
        {"reasoning": "Hm."},
        {"content": "Wa"},
        {"content": "it."},
        {"tool_calls": [call("one", '{"city"') | {"index": 0}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": ': "Oslo"}'}}]},
        {"content": "\n"},
        {"tool_calls": [calls[1] | {"index": 1}]},
    ]
    choices = [*({"index": 0, "delta": delta} for delta in deltas), end | {"delta": {}}]
    chunks = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": USAGE}]
    return streaming(*(event(head | chunk) for chunk in chunks), b"data: [DONE]\n\n")


async def respond(client, stream, **fields):
    if not stream:
        return await client.responses.create(model="m", **fields)
    async with client.responses.stream(model="m", **fields) as events:
        return [event async for event in events][-1].response


async def message(client, stream, **fields):
    if not stream:
        return await client.messages.create(model="m", **fields)
    async with client.messages.stream(model="m", **fields) as events:
        return await events.get_final_message()


def check_second_turn(chat):
    assert chat["tools"][0]["function"] == {"name": "weather", "parameters": SCHEMA}
    system, user, assistant, *results = chat["messages"]
    assert [system, user] == [{"role": "system", "content": "Be brief."}, *HI]
    assert (assistant["reasoning"], assistant["content"]) == ("Hm.", "Wait.")
    assert [(c["id"], json.loads(c["function"]["arguments"])) for c in assistant["tool_calls"]] == [
        ("one", {"city": "Oslo"}),
        ("two", {"city": "Rome"}),
    ]
    assert results == [
        {"role": "tool", "tool_call_id": call_id, "content": "rain"} for call_id in ("one", "two")
    ]


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agents_two_turns_in_responses(rig, stream):
    prefill, decode = await rig.start_pair()
    prefill.cached_tokens, decode.scripts = 2, [with_tools(stream)]
    client, _ = clients(rig)
    tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
    fields = {"tools": [tool], "instructions": "Be brief."}
    first = await respond(client, stream, input=HI, **fields)
    kinds = [item.type for item in first.output]
    assert (first.status, kinds) == ("completed", ["reasoning", "message", *["function_call"] * 2])
    usage = first.usage
    assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (9, 2)
    assert (usage.output_tokens, usage.output_tokens_details.reasoning_tokens) == (4, 1)
    results = [
        {"type": "function_call_output", "call_id": item.call_id, "output": "rain"}
        for item in first.output[2:]
    ]
    history = [*HI, *first.output, *results]
    second = await respond(client, stream, input=history, max_output_tokens=3, **fields)
    assert (second.output_text, second.status) == (text_of(3), "incomplete")
    check_second_turn(decode.bodies[1])


@pytest.mark.parametrize("stream", [False, True])
async def test_an_agents_two_turns_in_messages(rig, stream):
    prefill, decode = await rig.start_pair(api_key="sesame")
    prefill.cached_tokens, decode.scripts = 2, [with_tools(stream)]
    _, client = clients(rig, "sesame")
    system = [{"type": "text", "text": t} for t in ("x-anthropic-billing-header: 1", "Be brief.")]
    fields = {"tools": [{"name": "weather", "input_schema": SCHEMA}], "system": system}
    first = await message(client, stream, messages=HI, max_tokens=9, **fields)
    kinds = [block.type for block in first.content]
    assert (first.stop_reason, kinds) == ("tool_use", ["thinking", "text", "tool_use", "tool_use"])
    usage = first.usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (7, 2, 4)
    results = [
        {"type": "tool_result", "tool_use_id": block.id, "content": "rain"}
        for block in first.content[2:]
    ]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = await message(client, stream, messages=HI + turns, max_tokens=3, **fields)
    assert (second.content[0].text, second.stop_reason) == (text_of(3), "max_tokens")
    check_second_turn(decode.bodies[1])


async def test_each_responses_event_is_numbered_and_fits_openais_schema(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [with_tools(stream=True)]
    events = await rig.stream(RESPONSES, tools=[{"type": "function", "name": "weather"}])
    parsed = list(map(TypeAdapter(ResponseStreamEvent).validate_python, events))
    assert [item.sequence_number for item in parsed] == list(range(len(events)))


@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_call_that_was_cut_off_does_not_look_complete(rig, stream):
    _, decode = await rig.start_pair()
    decode.scripts = [with_tools(stream, last_arguments='{"city": "Ro')] * 2
    responses, messages = clients(rig)
    assert (await respond(responses, stream, input="hi")).status == "incomplete"
    assert (await message(messages, stream, messages=HI, max_tokens=9)).stop_reason == "max_tokens"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("end", [HANDED_BACK, {"finish_reason": "abort"}])
async def test_a_handed_back_or_aborted_answer_is_made_whole(rig, stream, end):
    _, decode = await rig.start_pair()
    responses, messages = clients(rig)
    decode.scripts = [{"end": end, "after": 2}, {}] * 2
    first = await respond(responses, stream, input="hi", max_output_tokens=5)
    second = await message(messages, stream, messages=HI, max_tokens=5)
    assert first.output_text == second.content[0].text == text_of(5)
    for usage in (first.usage, second.usage):
        assert (usage.input_tokens, usage.output_tokens) == (3, 5)


async def test_a_stream_that_fails_raises_in_both_clients(rig):
    _, decode = await rig.start_pair(max_moves=0)
    responses, messages = clients(rig)
    decode.scripts = [{"end": DIES, "after": 2}] * 2
    with pytest.raises(openai.APIError, match="maxMoves"):
        await respond(responses, True, input="hi")
    with pytest.raises(anthropic.APIStatusError, match="maxMoves"):
        await message(messages, True, messages=HI, max_tokens=5)


@pytest.mark.parametrize(("path", "last"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
async def test_a_stream_that_fails_has_no_closing_event(rig, path, last):
    _, decode = await rig.start_pair(max_moves=0)
    decode.scripts = [{"end": DIES, "after": 2, "gate": (gate := Gate())}]
    response = await rig.post(path, stream=True)
    gate.opened.set()
    kinds = [item["type"] for item in events_in(await response.read())]
    assert kinds[-1] == last
    assert not {"response.completed", "message_delta", "message_stop"} & set(kinds)


async def test_messages_errors_have_anthropics_form(rig):
    prefill, _ = await rig.start_pair(api_key="sesame")
    prefill.scripts = [replying(404, {"error": {"message": "No such model.", "code": 404}})]
    for key, kind in (("wrong", "authentication_error"), ("sesame", "not_found_error")):
        answer = await (await rig.post(MESSAGES, headers={"x-api-key": key})).json()
        assert (answer["type"], answer["error"]["type"]) == ("error", kind)
    assert answer["error"]["message"] == "No such model."


async def test_tokens_are_counted_on_the_chat_that_would_be_sent(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [replying(200, {"count": 12, "tokens": []})]
    _, client = clients(rig)
    counted = await client.messages.count_tokens(model="m", messages=HI, system="Be brief.")
    await client.messages.create(model="m", messages=HI, system="Be brief.", max_tokens=1)
    assert (counted.input_tokens, decode.paths[0]) == (12, "/tokenize")
    assert decode.bodies[0]["messages"] == decode.bodies[1]["messages"]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (MESSAGES, {"max_tokens": None}, "`max_tokens`"),
        (MESSAGES, {"stop_sequences": ["recomputed"]}, "`stop_sequences`"),
        (MESSAGES, {"kv_transfer_params": {"remote_host": "h"}}, "`kv_transfer_params`"),
        (MESSAGES, {"messages": [7]}, "`messages[0]`"),
        (MESSAGES, {"messages": [{"role": ["user"]}]}, "`messages[0].role`"),
        (
            MESSAGES,
            {"messages": [{"role": "user", "content": [{"type": "document"}]}]},
            "`messages[0].content[0].source.type`",
        ),
        (MESSAGES, {"tools": [WEB], "tool_choice": {"type": "tool", "name": "w"}}, "`tool_choice`"),
        (MESSAGES, {"tools": [WEB], "tool_choice": {"type": "any"}}, "`tool_choice`"),
        (RESPONSES, {"input": None}, "`input`"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "`previous_response_id`"),
        (RESPONSES, {"background": True}, "`background`"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "`store: false`"),
        (RESPONSES, {"input": [{"id": "1"}]}, "`store: false`"),
        (RESPONSES, {"tools": [WEB], "tool_choice": {"type": "web_search"}}, "`tool_choice`"),
        (RESPONSES, {"tools": [WEB], "tool_choice": "required"}, "`tool_choice`"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "`text.format.schema`"),
    ],
)
async def test_what_cannot_be_translated_is_refused_by_field(rig, path, fields, named):
    prefill, _ = await rig.start_pair()
    response = await rig.post(path, **fields)
    assert (response.status, prefill.paths) == (400, [])
    assert named in (await response.json())["error"]["message"]
