"""Retries before the first byte, and errors after it."""

import asyncio
import json

import pytest

from ascend_runtime.http import client
from tests.support.router_pods import free_ports, pod
from tests.support.router_rig import (
    CHAT,
    Gate,
    event,
    events_in,
    replying,
    streaming,
    text_in,
    text_of,
    until,
)

pytestmark = pytest.mark.asyncio

OPENING = event({"choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
TOKEN = event({"choices": [{"index": 0, "delta": {"content": "a"}}]})
ABORT = event({"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}]})
ERROR = event({"error": {"message": "KV load failed", "code": 500}})
DONE = b"data: [DONE]\n\n"


@pytest.mark.parametrize(
    "failure", [replying(500, {}), replying(200, {"choices": [{}]}), streaming(drop=True)]
)
async def test_a_failing_prefill_is_retried_elsewhere(rig, failure):
    bad, decode = await rig.start_pair()
    good = await rig.engine()
    bad.scripts = [failure]
    rig.set_pods(pod("prefill-0", [bad.port, good.port]), pod("decode-0", [decode.port]))
    assert text_in(await rig.stream(max_tokens=2)) == text_of(2)
    assert [body["kv_transfer_params"]["remote_port"] for body in decode.bodies] == [good.port]
    assert await rig.metric("engine_failures_total", role="prefill") == 1


@pytest.mark.parametrize(
    "failure",
    [
        replying(503, {}),
        streaming(),
        streaming(OPENING, ERROR, DONE),
        streaming(OPENING, DONE),
        streaming(OPENING, TOKEN[:20], drop=True),
    ],
)
async def test_decode_failing_before_a_token_is_retried_with_a_fresh_hand_over(rig, failure):
    prefill, bad = await rig.start_pair()
    good = await rig.engine()
    bad.scripts = [failure]
    rig.set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [bad.port, good.port]))
    events = await rig.stream(CHAT, max_tokens=2)
    assert (text_in(events), len(events)) == (text_of(2), 4)
    assert (len(prefill.bodies), len(bad.bodies), len(good.bodies)) == (2, 1, 1)


async def test_an_unreachable_decode_passes_its_hand_over_on(rig):
    prefill, decode = await rig.start_pair()
    closed = pod("decode-1", free_ports(1))
    rig.set_pods(pod("prefill-0", [prefill.port]), closed, pod("decode-0", [decode.port]))
    assert (await rig.post()).status == 200
    assert await rig.metric("engine_failures_total", role="decode") == 1
    assert len(prefill.bodies) == 1
    assert await rig.metric("requests_in_flight") == 0


async def test_a_pairing_whose_prefill_fails_is_left_for_another(rig):
    prefill, decode = await rig.start_pair()
    broken = pod("prefill-1", free_ports(1), "b"), pod("decode-1", free_ports(4), "b")
    rig.set_pods(*broken, pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port]))
    assert (await rig.post()).status == 200
    assert await rig.metric("engine_failures_total") == 1


@pytest.mark.parametrize("ending", [[], [DONE], [ERROR, DONE], [ABORT, DONE], [TOKEN[:20]], None])
async def test_a_stream_that_may_not_move_ends_in_an_error_event(rig, ending):
    _, decode = await rig.start_pair(max_moves=0)
    gate = Gate()

    async def cut_short(request):
        response = await streaming(OPENING, TOKEN, gate=gate, drop=ending is None)(request)
        for part in ending or ():
            await response.write(part)
        return response

    decode.scripts = [cut_short]
    response = await rig.post(CHAT, stream=True)
    gate.opened.set()
    events = events_in(await response.read())
    assert (text_in(events), events[-1]["error"]["code"]) == ("a", "engine_failed")
    assert len(decode.bodies) == await rig.metric("requests_total", code="502") == 1


async def test_attempts_are_bounded_and_an_aborted_answer_is_no_200(rig):
    _, decode = await rig.start_pair(attempts=2)
    decode.scripts = [{"end": {"finish_reason": "abort"}, "after": 1}] * 3
    assert ((await rig.post()).status, len(decode.bodies)) == (502, 2)


@pytest.mark.parametrize("phase", [0, 1])
async def test_an_engines_refusal_is_passed_on_without_retry(rig, phase):
    engines = await rig.start_pair()
    refusal = {"error": {"message": "too long", "code": 400}}
    engines[phase].scripts = [replying(400, refusal)]
    response = await rig.post(stream=True)
    assert (response.status, await response.json()) == (400, refusal)
    assert len(engines[phase].bodies) == 1


async def test_without_a_compatible_prefill_decode_is_not_used(rig):
    prefill, decode = await rig.start_pair()
    rig.set_pods(pod("prefill-0", [prefill.port], "a"), pod("decode-0", [decode.port], "b"))
    response = await rig.post()
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert prefill.bodies == decode.bodies == []


async def test_a_dead_instances_other_ranks_use_up_no_attempts(rig):
    prefill, decode = await rig.start_pair(attempts=2)
    dead = pod("decode-1", free_ports(8))
    rig.set_pods(pod("prefill-0", [prefill.port]), dead, pod("decode-0", [decode.port]))
    assert (await rig.post()).status == 200


@pytest.mark.parametrize("role", ["prefill", "decode", "both"])
async def test_no_request_fails_while_half_of_the_instances_are_dead(rig, role):
    prefill, decode = await rig.start_pair(attempts=1)
    pairing, name = (None, "decode") if role == "both" else ("a", role)
    dead = [pod(f"{name}-{n}", [port], pairing) for n, port in enumerate(free_ports(8), start=1)]
    rig.set_pods(*dead, pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port], pairing))
    responses = await asyncio.gather(*(rig.post() for _ in range(32)))
    assert [response.status for response in responses] == [200] * 32


async def test_a_lost_node_costs_one_wait_until_it_is_back(rig, clock, monkeypatch):
    lost, alive = await rig.engine(), await rig.engine()
    await rig.start()
    ports = enumerate([lost.port, *free_ports(7)], start=1)
    pods = [pod(f"decode-{n}", [port], None, node="lost") for n, port in ports]
    connect, is_lost = client._connect, True

    async def time_out(plug, address):
        if is_lost and address[1] not in (alive.port, rig.port, rig.admin_port):
            raise TimeoutError
        await connect(plug, address)

    async def is_used_again():
        return (await rig.post()).status == 200 and lost.bodies

    monkeypatch.setattr(client, "_connect", time_out)
    rig.set_pods(*pods, pod("decode-0", [alive.port], None, node="alive"))
    for _ in range(3):
        assert (await rig.post()).status == 200
        await clock.skip(10)
    assert await rig.metric("engine_failures_total") == 1
    is_lost = False
    await clock.skip(1)
    await until(is_used_again)


async def test_with_nothing_alive_attempts_still_end_a_request(rig):
    await rig.start()
    rig.set_pods(*(pod(f"decode-{n}", [port], None) for n, port in enumerate(free_ports(4))))
    assert [(await rig.post()).status for _ in range(2)] == [502, 502]


@pytest.mark.parametrize(("policy", "salted"), [("fail", True), ("recompute", False)])
async def test_a_retry_avoids_a_prefix_that_the_kv_pool_may_have_lost(rig, policy, salted):
    engine, _ = await rig.start_pair()
    config = {"kv_connector": "AscendStoreConnector", "kv_load_failure_policy": policy}
    flags = [f"--kv-transfer-config={json.dumps(config)}"]
    rig.set_pods(pod("decode-0", [engine.port], None, args=flags))
    engine.scripts = [replying(500, {})]
    assert (await rig.post()).status == 200
    assert ["cache_salt" in body for body in engine.bodies] == [False, salted]


async def test_a_busy_router_does_not_blame_its_own_delay_on_an_engine(rig, clock, monkeypatch):
    _, decode = await rig.start_pair(attempts=1)
    assert (await rig.post()).status == 200
    # The idle connections are then too old to be used.
    await clock.skip(5)
    connect = client._connect

    async def connect_while_the_router_stands_still(plug, address):
        if address[1] == decode.port:
            await clock.skip(30)
        await connect(plug, address)

    monkeypatch.setattr(client, "_connect", connect_while_the_router_stands_still)
    assert (await rig.post()).status == 200
    assert clock.skipped >= 35


async def test_a_pooled_connection_that_the_engine_closes_is_no_failure(rig):
    _, decode = await rig.start_pair(attempts=1)

    async def close_unanswered(request):
        request.transport.close()
        await asyncio.Future()

    decode.scripts = [{}, close_unanswered]
    assert [(await rig.post()).status for _ in range(2)] == [200, 200]
    assert await rig.metric("engine_failures_total") == 0
