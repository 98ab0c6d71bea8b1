"""Decode hands a request back, and the client never notices."""

import json

import pytest

from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.errors import RecomputeRequestedError
from ascend_runtime.router.protocol.requests import inference_of
from ascend_runtime.router.streams.replay import Replay
from tests.support.router_rig import (
    CHAT,
    COMPLETIONS,
    Gate,
    choices_in,
    event,
    events_in,
    replying,
    text_in,
    text_of,
)

BACK = {"finish_reason": "stop", "stop_reason": "recomputed"}
USAGE = {"include_usage": True}


def handed_back(after, **more):
    return {"end": BACK, "after": after, **more}


async def stream_handed_back(rig, decode, path, scripts, **fields):
    """The client has the first token before the first script goes on."""
    gate = Gate()
    decode.scripts = [scripts[0] | {"gate": gate}, *scripts[1:]]
    response = await rig.post(path, stream=True, **fields)
    gate.opened.set()
    return events_in(await response.read())


@pytest.mark.asyncio
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("fields", [{}, {"stop": ["x"], "return_token_ids": True}])
async def test_a_stream_arrives_whole(rig, path, fields):
    prefill, decode = await rig.start_pair()
    scripts = [handed_back(3), handed_back(0), handed_back(4, group=2), {"group": 3}]
    events = await stream_handed_back(
        rig, decode, path, scripts, max_tokens=9, stream_options=USAGE, **fields
    )
    choices = choices_in(events)
    assert (text_in(events), events[-1]) == (text_of(9), "[DONE]")
    assert [c["finish_reason"] for c in choices if c.get("finish_reason")] == ["length"]
    assert sum("role" in c.get("delta", ()) for c in choices) == (path == CHAT)
    assert [i for c in choices for i in c.get("token_ids", ())] == (
        list(range(4, 13)) if fields else []
    )
    assert [e["usage"] for e in events[:-1] if "usage" in e] == [
        {"prompt_tokens": 3, "completion_tokens": 9}
    ]
    assert len({chunk["id"] for chunk in events[:-1]}) == 1
    assert (len(prefill.bodies), await rig.metric("recomputes_total")) == (4, 3)
    assert [body["max_tokens"] for body in decode.bodies] == ([9] * 4 if fields else [9, 6, 6, 2])


@pytest.mark.asyncio
@pytest.mark.parametrize("group", [1, 3])
async def test_half_a_character_is_generated_again(rig, group):
    prefill, decode = await rig.start_pair()
    decode.half_characters = [6]
    events = await stream_handed_back(
        rig, decode, COMPLETIONS, [handed_back(3, silent=[6], group=group)], min_tokens=5
    )
    assert text_in(events) == text_of(16)
    assert prefill.bodies[1]["prompt"] == decode.bodies[1]["prompt"] == [1, 2, 3, 4, 5]
    assert decode.bodies[1]["min_tokens"] == 3


@pytest.mark.asyncio
async def test_an_unstreamed_request_starts_again_a_bounded_number_of_times(rig):
    _, decode = await rig.start_pair(max_recomputes=2)
    decode.scripts = [handed_back(2)] * 2
    assert text_in([await (await rig.post(max_tokens=5)).json()]) == text_of(5)
    decode.scripts = [handed_back(2)] * 3
    response = await rig.post()
    assert (response.status, (await response.json())["error"]["code"]) == (
        503,
        "kv_cache_exhausted",
    )


@pytest.mark.parametrize(
    "field",
    [
        '"stop": "x"',
        '"logprobs": 0',
        '"tools": [{}]',
        '"presence_penalty": 1',
        '"response_format": {"type": "json_object"}',
        '"messages": [{"content": [{"type": "image_url"}]}]',
    ],
)
def test_a_sample_that_cannot_be_continued_gets_a_seed_to_be_replayed(field):
    def parse(more=""):
        return inference_of(CHAT, json.loads(f'{{"stream": true, {field}{more}}}'), max_choices=1)

    assert not parse().continuable
    assert isinstance(Replay(parse()).request.fields["seed"], int)
    assert Replay(parse(', "seed": 0')).request.fields["seed"] == 0
    assert "seed" not in Replay(parse(', "temperature": 0')).request.fields


def replayed(first, second, **fields):
    """The choices that the client gets from two streams, which arrive a byte at a time."""
    transcript, output = Replay(inference_of(CHAT, fields, max_choices=2)), []

    def feed(choices, end=b""):
        for byte in b"".join(event({"choices": [choice]}) for choice in choices) + end:
            transcript.feed(bytes([byte]), output)

    with pytest.raises(RecomputeRequestedError):
        feed([*first, {"index": 0, "delta": {}, **BACK}])
    transcript.begin_again()
    feed(second, b"data: [DONE]\n\n" if second[-1].get("finish_reason") else b"")
    return choices_in(output)


def said(text, index=0, **more):
    return {"index": index, "delta": {"content": text}, **more}


def test_replay_joins_a_tool_call_in_its_middle():
    def call(function, **more):
        return {"index": 0, "delta": {"tool_calls": [{"index": 0, "function": function, **more}]}}

    first = [call({"name": "f"}, id="one"), call({"arguments": '{"é'})]
    second = [call({"name": "f"}, id="two"), call({"arguments": '{"é": 1}'})]
    assert replayed(first, second) == [*first, call({"arguments": '": 1}'})]


def test_replay_keeps_choices_apart_and_logprobs_in_step():
    first = [said("a", logprobs={"content": [1]}), said("x", 1, finish_reason="stop")]
    second = [said("x", 1, finish_reason="stop"), said("ab", logprobs={"content": [1, 2]})]
    expected = [*first, said("b", logprobs={"content": [2]})]
    assert replayed(first, second, n=2) == expected


@pytest.mark.parametrize("second", [said("axc"), said("a", finish_reason="stop")])
def test_replay_never_splices_two_different_answers(second):
    with pytest.raises(RequestError, match="began differently"):
        replayed([said("ab")], [second])


def test_replay_never_puts_new_text_after_reasoning_that_was_not_repeated():
    with pytest.raises(RequestError, match="began differently"):
        replayed([{"index": 0, "delta": {"reasoning": "hm"}}], [said("a")])


@pytest.mark.asyncio
async def test_an_engine_that_ignores_a_chats_token_ids_gets_a_replay(rig):
    prefill, decode = await rig.start_pair()
    prefill.takes_chat_ids = decode.takes_chat_ids = False
    events = await stream_handed_back(
        rig, decode, CHAT, [handed_back(2)], max_tokens=5, stream_options=USAGE
    )
    assert (text_in(events), events[-1]) == (text_of(5), "[DONE]")
    assert events[-2]["usage"] == {"prompt_tokens": 3, "completion_tokens": 5}
    assert len({chunk["id"] for chunk in events[:-1]}) == 1
    assert [body["max_tokens"] for body in decode.bodies] == [5, 3, 5]


@pytest.mark.asyncio
async def test_such_an_engines_other_sample_is_an_error_and_no_splice(rig):
    _, decode = await rig.start_pair()
    decode.takes_chat_ids = False
    events = await stream_handed_back(rig, decode, CHAT, [handed_back(2), {}, {"silent": [4]}])
    assert (text_in(events), events[-1]["error"]["code"]) == (text_of(2), "resumed_answer_differs")


@pytest.mark.asyncio
async def test_a_stream_that_has_outgrown_prefill_is_replayed(rig):
    prefill, decode = await rig.start_pair()
    prefill.scripts = [{}, replying(400, {"error": {"message": "too long"}})]
    events = await stream_handed_back(rig, decode, COMPLETIONS, [handed_back(2)], max_tokens=5)
    assert (text_in(events), events[-1]) == (text_of(5), "[DONE]")


@pytest.mark.asyncio
@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
async def test_a_long_prompts_ids_are_asked_for_again(rig, path):
    prefill, decode = await rig.start_pair()
    prefill.prompt_ids = decode.prompt_ids = [7] * 100_000 + [3]
    events = await stream_handed_back(rig, decode, path, [handed_back(2)], max_tokens=5)
    assert (text_in(events), decode.bodies[1]["max_tokens"]) == (text_of(5), 3)
    assert ["kv_transfer_params" in body for body in prefill.bodies] == [True, False, True]
