"""Large bodies, overload, slow clients and bad flags."""

import asyncio

import orjson
import pytest
from aiohttp import web

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Router
from ascend_operator.render import router
from ascend_runtime.http.errors import RequestError
from ascend_runtime.router.protocol.json_body import parse_object
from ascend_runtime.router.settings import parse_settings
from tests.support.router_rig import COMPLETIONS, Gate, event


async def raw_post(rig, body, length=None, more=""):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    rig.callback(writer.close)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\n{more}"
    writer.write(f"{head}Content-Length: {length or len(body)}\r\n\r\n{body}".encode())
    return reader


@pytest.mark.asyncio
async def test_an_oversized_body_is_refused_declared_or_not(rig):
    await rig.start_pair(max_body_bytes=1000, max_buffered_bytes=2000)

    async def chunks():
        for _ in range(5):
            yield b" " * 400

    assert b" 413 " in await (await raw_post(rig, "", length=10**9)).readline()
    for _ in range(3):
        response = await rig.http.post(rig.url(COMPLETIONS), data=chunks())
        assert (response.status, (await response.json())["error"]["code"]) == (
            413,
            "body_too_large",
        )
    assert (await rig.post(prompt="x" * 900)).status == 200


@pytest.mark.parametrize(
    "body", [{"prompt": [0] * 2_000_001}, {str(name): [] for name in range(257)}]
)
def test_a_body_that_would_swell_in_memory_is_refused(body):
    with pytest.raises(RequestError) as refusal:
        parse_object(orjson.dumps(body))
    assert refusal.value.status == 413


@pytest.mark.asyncio
async def test_compressed_bodies_are_refused_and_expect_is_answered(rig):
    await rig.start_pair()
    assert (
        b" 415 " in await (await raw_post(rig, "x", more="Content-Encoding: gzip\r\n")).readline()
    )
    assert b" 100 " in await (await raw_post(rig, "", 2, "Expect: 100-continue\r\n")).readline()


@pytest.mark.asyncio
@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"max_buffered_bytes": 1000}])
async def test_overload_gets_429_until_there_is_room(rig, limit):
    _, decode = await rig.start_pair(**limit)
    decode.scripts = [{"gate": (gate := Gate()), "after": 1}]
    running = await rig.post(prompt="x" * 600, stream=True)
    refused = await rig.post(prompt="x" * 600)
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    gate.opened.set()
    await running.read()
    assert (await rig.post(prompt="x" * 600)).status == 200


@pytest.mark.asyncio
async def test_a_body_that_never_comes_gets_408(rig, clock):
    await rig.start_pair()
    reader = await raw_post(rig, "{", length=50)
    assert b" 408 " in await clock.skip_until(reader.readline(), step=10)


@pytest.mark.asyncio
async def test_a_client_that_stops_reading_holds_the_engine_back_and_is_dropped(rig, clock):
    _, decode = await rig.start_pair(engine_silence_seconds=0)
    written, ended = [], asyncio.Event()

    async def flood(request):
        response = web.StreamResponse()
        await response.prepare(request)
        try:
            for _ in range(2000):
                await response.write(event({"choices": [{"index": 0, "text": "x" * 50_000}]}))
                written.append(50_000)
        finally:
            ended.set()
        return response

    decode.scripts = [flood]
    await raw_post(rig, '{"prompt": "hi", "stream": true}')
    await clock.skip_until(ended.wait(), step=30)
    await rig.until_metric(1, "requests_total", code="408")
    # The kernel's socket buffers take most of this.
    assert sum(written) < 50_000_000


@pytest.mark.parametrize(
    ("limits", "resources", "requested"),
    [
        ({}, {}, "704Mi"),
        ({"maxBufferedBytes": 2**25}, {}, "256Mi"),
        ({}, {"limits": {"memory": "512Mi"}}, "512Mi"),
        ({}, {"requests": {"memory": "100Mi"}}, "100Mi"),
    ],
)
def test_a_routers_memory_request_follows_from_its_limits(limits, resources, requested):
    template = {"spec": {"containers": [{"name": "router", "resources": resources}]}}
    asked = Router.model_validate({"limits": limits, "podTemplate": template})
    rendered = router.objects("chat", asked, 300, Site(), "a2")
    (deployment,) = (item for item in rendered if item["kind"] == "Deployment")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["requests"]["memory"] == requested


@pytest.mark.parametrize(
    ("flag", "key", "message"),
    [
        ("--attempts=0", "k", "--attempts: must be at least 1"),
        ("--port=9000", "k", "--admin-port must differ"),
        ("--max-buffered-bytes=1", "k", "at least --max-body-bytes"),
        ("--port=1", "\n", "AIS_API_KEY is empty"),
    ],
)
def test_bad_settings_are_named(flag, key, message, monkeypatch, capsys):
    monkeypatch.setenv("AIS_API_KEY", key)
    with pytest.raises(SystemExit):
        parse_settings(["--service=s", flag])
    assert message in capsys.readouterr().err
