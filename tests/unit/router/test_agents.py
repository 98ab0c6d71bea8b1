"""What coding agents send, and the answers and errors on which they act."""

import json

import agents
import anthropic
import openai
import pytest
from openai.types.responses import ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.router_agents import TOO_LONG, calling, refusing, roles_of
from tests.support.router_rig import (
    CHAT,
    DIES,
    MESSAGES,
    RESPONSES,
    event,
    streaming,
    text_in,
    text_of,
)
from tests.unit.router.test_dialects import HI, SCHEMA, clients, message, respond, with_tools

pytestmark = pytest.mark.asyncio

PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: LINE+"},
}


def agent_on(rig, *tools):
    model = agents.OpenAIResponsesModel("m", clients(rig)[0])
    return agents.Agent("helper", instructions="Be brief.", model=model, tools=list(tools))


async def run_streamed(agent):
    run = agents.Runner.run_streamed(
        agent, "hi", run_config=agents.RunConfig(tracing_disabled=True)
    )
    async for _ in run.stream_events():
        pass
    return run


async def test_an_agent_calls_its_tool_though_it_also_offers_a_hosted_one(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [with_tools(stream=True), {"end": {"finish_reason": "stop"}, "after": 2}]

    @agents.function_tool
    def weather(city: str) -> str:
        return f"rain in {city}"

    run = await run_streamed(agent_on(rig, agents.WebSearchTool(), weather))
    assert run.final_output == text_of(2)
    assert [tool["function"]["name"] for tool in decode.bodies[0]["tools"]] == ["weather"]
    results = [found["content"] for found in decode.bodies[1]["messages"][-2:]]
    assert results == ["rain in Oslo", "rain in Rome"]


async def test_an_agent_learns_that_its_answer_ran_out_of_tokens(rig):
    await rig.start_pair()
    with pytest.raises(agents.ModelBehaviorError, match="incomplete"):
        await run_streamed(agent_on(rig))
    last = (await rig.stream(RESPONSES))[-1]
    assert TypeAdapter(ResponseStreamEvent).validate_python(last).type == "response.incomplete"


async def test_hosted_tools_that_are_only_offered_are_left_out(rig):
    _, decode = await rig.start_pair()
    own = {"name": "weather", "input_schema": SCHEMA}
    await rig.stream(MESSAGES, tools=[{"type": "web_search_20250305", "name": "w"}, own])
    await rig.stream(RESPONSES, tools=[{"type": "web_search"}], tool_choice="auto")
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [PATCH]}
    await rig.stream(
        RESPONSES, tools=[{"type": "function", "name": "f"}, PATCH], tool_choice=allowed
    )
    offered = [[t["function"]["name"] for t in body.get("tools", ())] for body in decode.bodies]
    assert offered == [["weather"], [], ["patch"]]
    assert [body.get("tool_choice") for body in decode.bodies] == [None, None, "required"]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_custom_tool_gets_free_text_and_returns_to_the_history(rig, stream):
    _, decode = await rig.start_pair()
    text = '*** "a"\n+é'
    decode.scripts = [calling("patch", {"input": text}, stream=stream)]
    client, _ = clients(rig)
    (call,) = (await respond(client, stream, input=HI, tools=[PATCH])).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", text)
    assert "start: LINE+" in json.dumps(decode.bodies[0]["tools"])
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "done"}
    await respond(client, stream, input=[*HI, call, result], tools=[PATCH])
    _, assistant, tool = decode.bodies[1]["messages"]
    assert json.loads(assistant["tool_calls"][0]["function"]["arguments"]) == {"input": text}
    assert tool == {"role": "tool", "tool_call_id": call.call_id, "content": "done"}


async def test_a_custom_tools_events_fit_openais_schema(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [calling("patch", {"input": "x"})]
    events = await rig.stream(RESPONSES, tools=[PATCH])
    parsed = list(map(TypeAdapter(ResponseStreamEvent).validate_python, events))
    assert [item.type.removeprefix("response.") for item in parsed[2:]] == [
        "output_item.added",
        "custom_tool_call_input.delta",
        "custom_tool_call_input.done",
        "output_item.done",
        "completed",
    ]


@pytest.mark.parametrize(
    ("path", "field", "role"), [(RESPONSES, "input", "developer"), (MESSAGES, "messages", "system")]
)
async def test_later_instructions_keep_their_place_in_a_form_that_strict_templates_take(
    rig, path, field, role
):
    _, decode = await rig.start_pair()
    roles = [role, role, "user", "user", "assistant", role, "user"]
    await rig.stream(path, **{field: [{"role": r, "content": str(n)} for n, r in enumerate(roles)]})
    assert roles_of(decode.bodies[0]) == ["system", "user", "assistant", "user"]
    contents = [found["content"].split() for found in decode.bodies[0]["messages"]]
    assert contents == [["0", "1"], ["2", "3"], ["4"], ["5", "6"]]


async def test_a_history_past_the_models_length_gets_each_dialects_own_error(rig):
    prefill, _ = await rig.start_pair()
    prefill.scripts = [refusing(TOO_LONG)] * 4
    responses, messages = clients(rig)
    assert (await (await rig.post(CHAT)).json())["error"]["code"] == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError) as refused:
        await respond(responses, False, input="hi")
    assert refused.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        await message(messages, True, messages=HI, max_tokens=9)
    failed = (await rig.stream(RESPONSES))[-1]
    assert failed["type"] == "response.failed"
    assert failed["response"]["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "words",
    [
        "The maximum context length is 100 tokens. However, you requested 99 output tokens",
        "max_tokens cannot be greater than max_model_len. Please request fewer output tokens.",
    ],
)
async def test_a_limit_beyond_the_models_length_is_only_an_upper_bound(rig, words):
    _, decode = await rig.start_pair()
    decode.scripts = [refusing(words), {"end": {"finish_reason": "length"}, "after": 2}]
    answer = await message(clients(rig)[1], True, messages=HI, max_tokens=99)
    assert (answer.content[0].text, decode.bodies[1]["max_tokens"]) == (text_of(2), None)
    assert answer.stop_reason == "model_context_window_exceeded"
    decode.scripts = [refusing(words)] * 3
    assert [(await rig.post(path)).status for path in (CHAT, MESSAGES)] == [400, 400]


async def test_a_thinking_budget_a_failed_tool_and_a_document_reach_the_model(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [refusing("thinking_token_budget is set but reasoning_config is not")]
    failed = {"type": "tool_result", "tool_use_id": "1", "content": "no file", "is_error": True}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "rain"}}
    turn = {"role": "user", "content": [failed, document]}
    await rig.stream(MESSAGES, messages=[turn], thinking={"type": "enabled", "budget_tokens": 7})
    assert [body["thinking_token_budget"] for body in decode.bodies] == [7, None]
    contents = [found["content"] for found in decode.bodies[0]["messages"]]
    assert contents == ["Error: no file", "Notes\nrain"]


def parsed_stream(prompt, *deltas, dies=False):
    """A chat stream whose tokens a reasoning parser has put into fields."""
    chunks = [
        {"choices": [{"index": 0, "delta": {"role": "assistant"}}], "prompt_token_ids": prompt}
    ]
    for token, field, text in deltas:
        chunks.append({"choices": [{"index": 0, "delta": {field: text}, "token_ids": [token]}]})
    end = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "token_ids": [2]}]}
    ending = [] if dies is DIES else [event(end), b"data: [DONE]\n\n"]
    return streaming(*map(event, chunks), *ending, drop=dies is DIES)


@pytest.mark.parametrize(("resumes_in", "submissions"), [("reasoning", 2), ("content", 3)])
async def test_reasoning_never_becomes_the_answer_when_a_stream_moves(rig, resumes_in, submissions):
    _, decode = await rig.start_pair()
    first, second, answer = (4, "reasoning", "a"), (5, "reasoning", "b"), (6, "content", "c")
    decode.scripts = [
        parsed_stream([1], first, dies=DIES),
        parsed_stream([1, 4], (5, resumes_in, "b"), answer),
        parsed_stream([1], first, second, answer),
    ]
    deltas = [c["delta"] for chunk in (await rig.stream(CHAT))[:-1] for c in chunk["choices"]]
    said = [
        "".join(delta.get(field) or "" for delta in deltas) for field in ("reasoning", "content")
    ]
    assert (said, len(decode.bodies)) == (["ab", "c"], submissions)


async def test_the_answer_never_becomes_reasoning_when_a_stream_moves(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [
        parsed_stream([1], (4, "reasoning", "a"), (5, "content", "b"), dies=DIES),
        parsed_stream([1, 4, 5], (6, "reasoning", "c"), (7, "reasoning", "d")),
    ]
    assert text_in(await rig.stream(CHAT)) == "bcd"
