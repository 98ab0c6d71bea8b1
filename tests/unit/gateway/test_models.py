"""Choosing a service for a request, and passing its answer on."""

import asyncio
import json
from collections import Counter

import aiohttp
import pytest
from aiohttp import web

from ascend_runtime.gateway.config import ServiceConfig
from ascend_runtime.gateway.services import Service, Side, choose
from ascend_runtime.router.routes import ROUTES, RouteKind
from tests.support.gateway_rig import key, sides, tenants
from tests.support.router_agents import refusing
from tests.support.router_pods import free_ports
from tests.support.router_rig import (
    CHAT,
    COMPLETIONS,
    DIES,
    MESSAGES,
    RESPONSES,
    Gate,
    event,
    events_in,
    replying,
    streaming,
    text_in,
    text_of,
)

pytestmark = pytest.mark.asyncio


async def test_weights_share_conversations_and_a_change_moves_only_those_that_it_must():
    old, new = (Service(name, ServiceConfig("", 0), b"") for name in ("old", "new"))

    def on_new(weight):
        both = Side(old, "m", 100 - weight), Side(new, "m", weight)
        return {n for n in range(4000) if choose(both, b"%d" % n).service is new}

    tenth, half = on_new(10), on_new(50)
    assert (len(tenth), len(half)) == pytest.approx((400, 2000), abs=80)
    assert tenth < half


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
async def test_a_conversation_stays_on_one_side(rig, path):
    engines = [await rig.service(name) for name in ("v1", "v2")]
    await rig.open(models={"chat": sides(v1=1, v2=1)})
    marked = {"type": "input_text"} if path == RESPONSES else {"type": "text", "cache_control": {}}
    for number in range(20):
        opening = f"topic {number}"
        later = [{"role": "assistant", "content": "yes"}, {"role": "user", "content": "go on"}]
        for turns in (
            [{"role": "user", "content": [marked | {"text": opening}]}],
            [{"role": "user", "content": opening}, *later],
        ):
            said = {"input" if path == RESPONSES else "messages": turns}
            assert (await rig.post(path, model="chat", **said)).status == 200
    for name, engine in zip(("v1", "v2"), engines, strict=True):
        topics = Counter(
            json.dumps(body["messages"][0]).split("topic")[1][:3] for body in engine.bodies
        )
        assert set(topics.values()) == {2}
        assert {body["model"] for body in engine.bodies} == {f"served-by-{name}"}
        served = await rig.metric("service_requests_total", ais_service=f"ns/{name}", code="200")
        assert served == len(engine.bodies)


async def test_moving_weights_from_0_to_100_fails_no_request(rig):
    old, new = [await rig.service(name) for name in ("v1", "v2")]
    await rig.open(models={"chat": sides(v1=100)})
    old.scripts.append({"gate": (gate := Gate()), "after": 2})
    long = asyncio.create_task(rig.stream(model="chat"))
    await gate.reached.wait()
    for weight in range(10, 100, 10):
        streams = asyncio.gather(
            *(rig.stream(model="chat", prompt=f"{weight} {n}") for n in range(5))
        )
        rig.configure(models={"chat": sides(v1=100 - weight, v2=weight)})
        assert {text_in(events) for events in await streams} == {text_of(16)}
    rig.configure(models={"chat": sides(v2=100)}, services={"ns/v2": rig.config.services["ns/v2"]})
    gate.opened.set()
    assert text_in(await long) == text_of(16)
    assert len(old.bodies) > 10 < len(new.bodies)


@pytest.mark.parametrize("fault", ["status says so", "no engine", "no router"])
async def test_a_side_with_nothing_ready_gets_no_traffic(rig, fault):
    working, broken = [await rig.service(name) for name in ("v1", "v2")]
    await rig.open(models={"chat": sides(v1=1, v2=1000)})
    if fault == "status says so":
        rig.set_ready("v2", False)
    elif fault == "no engine":
        rig.routers["v2"].set_pods()
    else:
        rig.routers["v2"].stop.set()
        await rig.routers["v2"].router
    assert [(await rig.post(model="chat", prompt=str(n))).status for n in range(5)] == [200] * 5
    assert (len(working.bodies), broken.bodies) == (5, [])
    failures = await rig.metric("service_requests_total", ais_service="ns/v2")
    assert failures == (0 if fault == "status says so" else 5)


async def test_a_model_with_nothing_ready_is_left_to_its_router(rig):
    async def asleep(_request):
        return web.json_response({"error": "waking"}, status=503, headers={"Retry-After": "480"})

    rig.config.services["ns/v1"] = ServiceConfig("localhost", await rig.serve(asleep), False)
    await rig.open(models={"chat": sides(v1=1)})
    answer = await rig.post(model="chat")
    assert (answer.status, answer.headers["Retry-After"]) == (503, "480")
    assert await answer.json() == {"error": "waking"}


async def test_a_missing_service_harms_no_other_model(rig):
    await rig.service("v1")
    rig.config.services["ns/down"] = ServiceConfig("127.0.0.1", *free_ports(1))
    await rig.open(models={"chat": sides(v1=1), "missing": (), "down": sides(down=1)})
    names = ("chat", "missing", "down", "unknown", None, 7)
    answers = [await rig.post(model=name) for name in names]
    assert [answer.status for answer in answers] == [200, 503, 502, 404, 400, 400]
    assert answers[1].headers["Retry-After"] == answers[2].headers["Retry-After"] == "1"
    assert await rig.metric("requests_total", model="") == 3


async def test_every_json_route_of_one_rank_works_and_pooling_is_counted(rig):
    engine = await rig.open_one(tenants=tenants(a={}))
    kinds = (RouteKind.POOLING, RouteKind.ANY_RANK)
    routes = [route for route in ROUTES.values() if route.kind in kinds and route.method == b"POST"]
    for route in routes:
        answer = {"count": 5, "prompt": "", "usage": {"prompt_tokens": 5}}
        if route.path == "/v2/embed":
            answer = {"meta": {"billed_units": {"input_tokens": 5}}}
        if route.path != "/detokenize":
            engine.scripts.append(replying(200, answer))
        fields = {"messages": [{"role": "user", "content": "hi"}], "tokens": [1]}
        assert (await rig.ask("a", route.path, **fields)).status == 200, route.path
        assert engine.paths[-1] == (route.engine_path or route.path)
    pooling = sum(route.kind is RouteKind.POOLING for route in routes)
    assert await rig.tokens(tenant="a") == (5 * pooling, 0, 0)
    assert await rig.metric("estimated_tokens_total") == 0


async def test_binary_embeddings_keep_their_layout_and_are_counted(rig):
    engine, metadata = await rig.open_one(), json.dumps({"usage": {"prompt_tokens": 9}})

    async def binary(_request):
        return web.Response(body=bytes(range(256)) * 2000, headers={"metadata": metadata})

    engine.scripts.append(binary)
    answer = await rig.post("/v1/embeddings")
    assert (await answer.read(), answer.headers["metadata"]) == (bytes(range(256)) * 2000, metadata)
    assert await rig.tokens() == (9, 0, 0)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_upload_reaches_the_service_under_its_served_name(rig, stream):
    engine, audio, seen = await rig.open_one(tenants=tenants(a={})), bytes(range(256)) * 4000, {}
    said = {"choices": [{"delta": {"content": "hello"}}]}
    usage = {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 1}}

    async def transcribe(request):
        async for part in await request.multipart():
            seen.setdefault(part.name, []).append(await part.read_chunk(2**21))
            while not part.at_eof():
                seen[part.name][-1] += await part.read_chunk(2**21)
        events = streaming(event(said), event(usage), b"data: [DONE]\n\n")
        return await (events if stream else replying(200, {"text": "hello"}))(request)

    engine.scripts.append(transcribe)
    form = aiohttp.FormData([("model", "other"), ("stream", str(stream)), ("model", "chat")])
    form.add_field("file", audio, filename="a.wav")
    answer = await rig.http.post(rig.url("/v1/audio/transcriptions"), data=form, headers=key("a"))
    body = await answer.read()
    assert (seen["model"], seen["file"]) == ([b"served-by-v1"], [audio])
    if stream:
        assert (events_in(body), seen["stream_include_usage"]) == ([said, "[DONE]"], [b"true"])
    else:
        assert json.loads(body) == {"text": "hello"}
    assert await rig.tokens() == ((7, 0, 1) if stream else (0, 0, 0))


@pytest.mark.parametrize("path", [COMPLETIONS, MESSAGES, RESPONSES])
@pytest.mark.parametrize("dying", ["engine", "router"])
async def test_a_stream_that_breaks_ends_in_an_error_and_counts_against_its_side(rig, path, dying):
    engine, gate = await rig.service("v1", max_moves=0), Gate()
    engine.scripts.append({"gate": gate, "after": 3, "end": DIES})
    if dying == "router":
        port = await rig.serve(streaming(event({"n": 1}), b'data: {"ha', gate=gate, drop=True))
        rig.config.services["ns/v1"] = ServiceConfig("127.0.0.1", port)
    await rig.open(models={"chat": sides(v1=1)})
    answer = await rig.post(path, stream=True)
    gate.opened.set()
    events = events_in(await answer.read())
    assert sum("error" in each for each in events) == 1 and "[DONE]" not in events
    assert sum(each.get("type") == "response.created" for each in events) <= (dying == "engine")
    assert await rig.metric("service_requests_total", code="502") == 1


async def test_a_prompt_that_is_refused_in_a_stream_costs_no_tokens_and_is_no_failure(rig):
    engine = await rig.open_one(tenants=tenants(a={}))
    engine.scripts += [refusing("The maximum context length is 100 tokens.")] * 2
    answer = await rig.ask("a", RESPONSES, stream=True)
    failed = events_in(await answer.read())[-1]
    assert (answer.status, failed["response"]["error"]["code"]) == (200, "context_length_exceeded")
    await rig.until_metric(1, "service_requests_total")
    assert await rig.metric("service_requests_total", code="400") == 1
    assert await rig.tokens(tenant="a") == (0, 0, 0)


async def test_a_stream_whose_last_event_is_long_still_counts_as_failed(rig):
    engine = await rig.service("v1", max_moves=0)
    engine.scripts.append({"after": 3, "end": DIES})
    await rig.open(models={"chat": sides(v1=1)})
    await (await rig.post(RESPONSES, stream=True, metadata={"note": "x" * 2**20})).read()
    await rig.until_metric(1, "service_requests_total")
    assert await rig.metric("service_requests_total", code="502") == 1


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"{}", 200),
        (b'{"messages": [], "prompt": [], "n": "x", "stream_options": 1, "stream": true}', 400),
        (b'{"messages": [{"role": "user", "content": [1, {"uuid": {}}]}, 2], "n": 1e300}', 400),
        (b'{"prompt": "%b"}' % (b"x" * 2000), 413),
    ],
)
async def test_an_odd_body_gets_a_clear_answer(rig, body, status):
    await rig.open_one(tenants=tenants(a={"tokens_per_minute": 10**9}), max_body_bytes=1000)
    assert (await rig.http.post(rig.url(CHAT), data=body, headers=key("a"))).status == status
