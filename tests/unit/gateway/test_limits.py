"""Limits and turns, as clients meet them."""

import asyncio
import time
from datetime import datetime

import pytest

from ascend_runtime.gateway import server
from ascend_runtime.gateway.limits.limiter import Limiter
from tests.support.gateway_rig import key, sides, tenants
from tests.support.router_rig import (
    CHAT,
    MESSAGES,
    Gate,
    events_in,
    replying,
    text_in,
    text_of,
    until,
)

pytestmark = pytest.mark.asyncio


async def test_a_refusal_has_the_wait_and_each_vendors_headers(rig):
    await rig.open_one(
        tenants=tenants(a={"requests_per_minute": 2, "tokens_per_minute": 500}, b={})
    )
    first, _, refused, anthropic = [
        await rig.ask("a", path, max_tokens=7) for path in [CHAT] * 3 + [MESSAGES]
    ]
    assert (first.status, first.headers["x-ratelimit-remaining-requests"]) == (200, "1")
    assert (refused.status, (await refused.json())["error"]["code"]) == (429, "rate_limit_exceeded")
    wait = int(refused.headers["Retry-After"])
    assert 1 < wait <= 60
    assert {name: value for name, value in refused.headers.items() if "ratelimit" in name} == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "0",
        "x-ratelimit-reset-requests": f"{wait}s",
        "x-ratelimit-limit-tokens": "500",
        "x-ratelimit-remaining-tokens": "480",
        "x-ratelimit-reset-tokens": "60s",
    }
    assert (await anthropic.json())["error"]["type"] == "rate_limit_error"
    assert anthropic.headers["anthropic-ratelimit-tokens-remaining"] == "480"
    reset = datetime.fromisoformat(anthropic.headers["anthropic-ratelimit-requests-reset"])
    assert 0 < reset.timestamp() - time.time() <= 60
    assert (await rig.ask("b")).status == 200


async def test_a_request_that_could_never_fit_is_not_retried_and_a_failed_one_is_free(rig):
    engine = await rig.open_one(tenants=tenants(a={"tokens_per_minute": 100}))
    answer = await rig.ask("a", max_tokens=30, prompt=["a", "b"], n=2)
    assert (answer.status, answer.headers["x-should-retry"]) == (429, "false")
    engine.scripts.append(replying(400, {"error": {"message": "too long"}}))
    assert [(await rig.ask("a", max_tokens=100)).status for _ in range(3)] == [400, 200, 429]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_place_is_free_by_the_time_that_its_client_has_the_answer(
    rig, valkey, monkeypatch, shared, stream
):
    monkeypatch.setenv("AIS_COUNTERS_PASSWORD", "secret\n")
    counters = valkey.address if shared else None
    engine = await rig.open_one(counters=counters, tenants=tenants(a={"concurrent_requests": 1}))
    for _ in range(20):
        answer = await rig.ask("a", stream=stream)
        assert answer.status == 200
        await (answer.content.readuntil(b"[DONE]") if stream else answer.read())
    engine.scripts.append({"gate": (gate := Gate())})
    running = asyncio.create_task(rig.ask("a"))
    await gate.reached.wait()
    assert (await rig.ask("a")).status == 429
    assert await rig.metric("counters_up") == 1
    valkey.stop()
    gate.opened.set()
    assert (await running).status == (await rig.ask("a")).status == 200
    assert await rig.metric("counters_up") == (0 if shared else 1)


async def test_a_stream_with_no_max_tokens_waits_at_the_limit_and_then_ends_whole(rig, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(server, "Limiter", lambda shared: Limiter(shared, lambda: now[0]))
    engine, gate = await rig.open_one(tenants=tenants(a={"tokens_per_minute": 1000})), Gate()
    assert (await rig.ask("a", max_tokens=597)).status == 200
    engine.scripts.append({"after": 700, "end": {"finish_reason": "stop"}, "gate": gate})
    asking = asyncio.create_task(rig.ask("a", CHAT, stream=True))
    received = bytearray()

    async def read():
        async for data in (await asking).content.iter_any():
            received.extend(data)

    reading = asyncio.create_task(read())
    await gate.reached.wait()
    gate.opened.set()
    await asyncio.wait([reading], timeout=0.5)
    assert received.count(b"\n\n") <= 400
    now[0] += 60
    await reading
    assert text_in(events_in(received)) == text_of(700)
    assert await rig.tokens() == (6, 0, 1297)


async def test_an_unstreamed_answer_with_no_max_tokens_waits_at_the_limit(rig, monkeypatch):
    now = [time.time()]
    monkeypatch.setattr(server, "Limiter", lambda shared: Limiter(shared, lambda: now[0]))
    engine = await rig.open_one(tenants=tenants(a={"tokens_per_minute": 1000}))
    usage = {"prompt_tokens": 3, "completion_tokens": 1500, "total_tokens": 1503}
    answer = {"choices": [{"text": "long", "finish_reason": "stop"}], "usage": usage}
    engine.scripts.append(replying(200, answer))
    asking = asyncio.create_task(rig.ask("a", max_tokens=None))
    await asyncio.wait([asking], timeout=0.5)
    assert not asking.done()
    now[0] += 60
    assert (await (await asking).json())["usage"] == usage
    assert await rig.tokens() == (3, 0, 1500)
    assert (await rig.ask("a", max_tokens=600)).status == 429


async def flood(rig, engine, count):
    """Requests of tenant `batch`, which end when the gate opens."""
    gate = Gate()

    async def answer(request):
        if engine.bodies[-1]["prompt"] == "batch":
            await gate.hold()
        return await replying(200, {"choices": [{"text": "", "finish_reason": "stop"}]})(request)

    engine.scripts += [answer] * 100
    return gate, asyncio.gather(*(rig.ask("batch", prompt="batch") for _ in range(count)))


async def test_a_flood_waits_in_the_gateway_where_another_tenant_overtakes_it(rig):
    engine = await rig.open_one(capacity=10, tenants=tenants(batch={}, chat={}))
    gate, answers = await flood(rig, engine, 40)
    await rig.until_metric(31, "waiting")
    assert (await rig.ask("chat")).status == 200
    assert await rig.metric("running") == 9
    gate.opened.set()
    assert {answer.status for answer in await answers} == {200}


async def test_requests_that_a_full_router_refuses_wait_their_turn(rig):
    engine = await rig.service("v1", max_requests=4)
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(batch={}, chat={}))
    gate, answers = await flood(rig, engine, 12)
    await rig.until_metric(8, "waiting")
    gate.opened.set()
    assert {answer.status for answer in await answers} == {200}


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
async def test_a_body_that_is_too_large_for_a_busy_router_does_not_make_it_full(rig, path):
    size = 2**17
    engine = await rig.service("v1", max_body_bytes=size, max_buffered_bytes=size)
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(batch={}, chat={}))
    engine.scripts.append({"gate": (gate := Gate())})
    large = {"messages": [{"role": "user", "content": "x" * (size * 2 // 3)}]}
    running = asyncio.create_task(rig.ask("batch", path, **large))
    await gate.reached.wait()
    refused = await asyncio.wait_for(rig.ask("batch", path, **large), 10)
    assert refused.status == 429 and "maxBufferedBytes" in await refused.text()
    assert (await rig.ask("chat")).status == 200
    gate.opened.set()
    assert (await running).status == 200


async def test_an_answer_that_a_router_has_no_room_for_is_not_generated_again(rig):
    size, path = 12 * 2**20, "/v1/embeddings"
    engine = await rig.service("v1", max_body_bytes=size, max_buffered_bytes=size * 3 // 2)
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(batch={}, chat={}))
    engine.scripts += [replying(200, {"data": "x" * size})] * 3
    unread = await rig.routers["v1"].post(path)
    assert (await rig.ask("batch", path)).status == 429
    assert len(engine.bodies) == 2
    await unread.read()


async def test_a_flood_can_neither_fill_the_buffer_nor_wait_for_ever(rig):
    config = {"tenants": tenants(batch={}, chat={}), "max_buffered_bytes": 20 * 32768}
    engine = await rig.open_one(capacity=3, **config)
    gate, answers = await flood(rig, engine, 30)
    await rig.until_metric(20, "requests_total", code="429")
    assert (await rig.ask("chat")).status == 200
    rig.configure(queue_seconds=0, max_buffered_bytes=2**30)
    assert (await (await rig.ask("batch")).json())["error"]["code"] == "service_full"
    gate.opened.set()
    assert sum(answer.status == 200 for answer in await answers) == 10


async def test_answers_that_a_tenant_leaves_unread_cannot_fill_the_buffer(rig):
    size, path = 12 * 2**20, "/v1/embeddings"
    config = {"tenants": tenants(batch={}, chat={}), "max_buffered_bytes": int(2.5 * size)}
    engine, gate = await rig.open_one(**config), Gate()

    async def large(request):
        await gate.opened.wait()
        return await replying(200, {"data": "x" * size, "usage": {"prompt_tokens": 5}})(request)

    async def leave_unread():
        return await rig.http.post(rig.url(path), json={"model": "chat"}, headers=key("batch"))

    async def all_have_arrived():
        return len(engine.bodies) == 3

    engine.scripts += [large] * 3
    asked = asyncio.gather(*(leave_unread() for _ in range(3)))
    await until(all_have_arrived)
    gate.opened.set()
    answers = await asked
    assert sorted(answer.status for answer in answers) == [200, 429, 429]
    assert (await rig.ask("chat")).status == 200
    for answer in answers:
        await answer.read()
    await rig.until_metric(15, "tokens_total", tenant="batch", kind="prompt")
