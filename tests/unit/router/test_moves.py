"""A stream outlives its engine."""

import asyncio
import itertools

import pytest

from tests.support.router_pods import free_ports, pod
from tests.support.router_rig import (
    CHAT,
    COMPLETIONS,
    DIES,
    Gate,
    choices_in,
    event,
    events_in,
    streaming,
    text_in,
    text_of,
)

pytestmark = pytest.mark.asyncio


async def start_two_decodes(rig, **settings):
    prefill, first = await rig.start_pair(**settings)
    second = await rig.engine()
    decodes = pod("decode-0", [first.port]), pod("decode-1", [second.port])
    rig.set_pods(pod("prefill-0", [prefill.port]), *decodes)
    return first, second


@pytest.mark.parametrize("path", [COMPLETIONS, CHAT])
@pytest.mark.parametrize("fields", [{}, {"stop": "x"}])
@pytest.mark.parametrize("end", [DIES, {"finish_reason": "abort"}])
async def test_the_client_sees_one_answer(rig, path, fields, end):
    first, second = await start_two_decodes(rig)
    first.scripts = [{"end": end, "after": 3, "gate": (gate := Gate())}]
    usage = {"stream_options": {"include_usage": True}}
    response = await rig.post(path, stream=True, max_tokens=7, **usage, **fields)
    gate.opened.set()
    events = events_in(await response.read())
    assert (text_in(events), events[-1]) == (text_of(7), "[DONE]")
    assert [c["finish_reason"] for c in choices_in(events) if c.get("finish_reason")] == ["length"]
    assert events[-2]["usage"] == {"prompt_tokens": 3, "completion_tokens": 7}
    assert len({chunk["id"] for chunk in events[:-1]}) == 1
    assert (len(second.bodies), await rig.metric("moves_total")) == (1, 1)


async def test_an_engine_that_dies_after_its_last_token_adds_no_token(rig):
    first, _ = await start_two_decodes(rig)
    tokens = [
        {"text": "<4>", "token_ids": [4], "prompt_token_ids": [1, 2, 3]},
        {"text": "<5>", "token_ids": [5], "finish_reason": "length"},
    ]
    first.scripts = [streaming(*(event({"choices": [token]}) for token in tokens), drop=True)]
    events = await rig.stream(max_tokens=2)
    assert (text_in(events), events[-1]) == (text_of(2), "[DONE]")


async def test_a_request_that_keeps_killing_engines_is_given_up(rig):
    first, second = await start_two_decodes(rig, max_moves=2)
    first.scripts, second.scripts = ([{"end": DIES, "after": 1}] * 9 for _ in range(2))
    events = await rig.stream()
    assert text_in(events) == text_of(3)
    assert "`router.limits.maxMoves`" in events[-1]["error"]["message"]
    assert len(first.bodies) + len(second.bodies) == 3


async def test_a_stream_waits_for_its_only_instance_to_restart(rig):
    prefill, decode = await rig.start_pair(queue_seconds=60)
    decode.scripts = [{"end": DIES, "after": 2, "gate": (gate := Gate())}]
    response = await rig.post(stream=True, max_tokens=5)
    # For a while the dead engine's pod is still ready.
    rig.set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", free_ports(1)))
    gate.opened.set()
    await rig.until_metric(4, "engine_failures_total")
    assert len(prefill.bodies) == 2
    rig.set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port], epoch="2"))
    assert text_in(events_in(await response.read())) == text_of(5)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_silent_engine_loses_its_request(rig, clock, stream):
    first, second = await start_two_decodes(rig, client_timeout_seconds=1e6)
    first.scripts = [{"gate": (gate := Gate()), "after": 2}]
    asking = asyncio.create_task(rig.post(stream=stream, max_tokens=4))
    await gate.reached.wait()
    await clock.skip_until(gate.abandoned.wait(), step=225)
    assert clock.skipped >= 900
    response = await asking
    answer = events_in(await response.read()) if stream else [await response.json()]
    assert (text_in(answer), len(second.bodies)) == (text_of(4), 1)


async def test_a_long_unstreamed_answer_is_no_silence_while_the_engine_works(rig, clock):
    _, decode = await rig.start_pair(attempts=1)
    steps = itertools.count()
    decode.metrics = lambda: f"vllm:generation_tokens_total {next(steps)}"
    decode.scripts = [{"gate": (gate := Gate())}]
    asking = asyncio.create_task(rig.post())
    await gate.reached.wait()
    while decode.scrapes < 8 and not asking.done():
        await clock.skip(75)
        await rig.metric("queue_depth")
    gate.opened.set()
    assert (await asking).status == 200
