"""The routes that one rank answers, and those that stay closed."""

import aiohttp
import pytest
from aiohttp import web

from ascend_runtime.router.routes import ROUTES, RouteKind
from tests.support.router_pods import pod
from tests.support.router_rig import CHAT, event, events_in, replying, streaming

pytestmark = pytest.mark.asyncio

AUDIO = "/v1/audio/transcriptions"
SOUND = b"RIFF\r\n--\x00\xff\r\n" * 30_000


async def start_one(rig):
    engine = await rig.engine()
    await rig.start()
    rig.set_pods(pod("decode-0", [engine.port], pairing=None))
    return engine


def form(**fields):
    data = aiohttp.FormData(fields)
    data.add_field("file", SOUND, filename="speech.wav")
    return data


async def test_the_engines_other_routes_are_closed_and_the_404_lists_ours(rig):
    prefill, decode = await rig.start_pair()
    for path in (
        "/metrics",
        "/instances/decode-0/1",
        "/invocations",
        "/scale_elastic_ep",
        "/v1/load_lora_adapter",
        "/v1/responses/resp_1/cancel",
        "/tokenize/../sleep",
    ):
        response = await rig.post(path)
        error = (await response.json())["error"]
        assert (response.status, error["code"]) == (404, "unknown_route")
        assert all(route.path in error["message"] for route in ROUTES.values())
    assert (await rig.http.get(rig.url(CHAT))).status == 405
    assert prefill.paths == decode.paths == []


async def test_a_pooling_answer_passes_unchanged_even_if_binary(rig):
    engine = await start_one(rig)

    async def binary(_request):
        return web.Response(body=b"\x00\xff", headers={"metadata": '{"a": 1}', "server": "x"})

    for route in (route for route in ROUTES.values() if route.kind is RouteKind.POOLING):
        engine.scripts = [binary]
        response = await rig.post(route.path, input=["a"])
        assert (await response.read(), engine.paths[-1]) == (b"\x00\xff", route.path)
        assert response.content_type == "application/octet-stream"
        assert (response.headers["metadata"], response.headers.get("server")) == ('{"a": 1}', None)


@pytest.mark.parametrize("path", ["/v1/embeddings", CHAT])
async def test_a_route_that_the_model_lacks_says_so(rig, path):
    engine = await start_one(rig)
    engine.scripts = [replying(404, {"detail": "Not Found"})]
    response = await rig.post(path)
    assert (response.status, (await response.json())["error"]["code"]) == (404, "unsupported_route")


async def test_audio_reaches_decode_alone_and_whole(rig):
    prefill, decode = await rig.start_pair()

    async def transcribe(request):
        reader, fields = await request.multipart(), {}
        while part := await reader.next():
            fields[part.name] = bytes(await part.read())
        return web.json_response({"same": fields == {"model": b"m", "file": SOUND}})

    decode.scripts = [transcribe]
    response = await rig.http.post(rig.url(AUDIO), data=form(model="m"))
    assert (await response.json(), prefill.paths) == ({"same": True}, [])
    assert response.headers["X-AIS-Decode-Alone"] == "audio"


@pytest.mark.parametrize("whole", [True, False])
async def test_a_transcription_stream_ends_in_done_or_an_error(rig, whole):
    engine = await start_one(rig)
    chunk = {"choices": [{"delta": {"content": "a"}}]}
    engine.scripts = [streaming(event(chunk), *[b"data: [DONE]\n\n"] * whole)]
    response = await rig.http.post(rig.url(AUDIO), data=form(stream="true"))
    first, last = events_in(await response.read())
    assert first == chunk
    assert last == "[DONE]" if whole else last["error"]["code"] == "engine_failed"


async def test_bad_forms_are_refused(rig):
    engine = await start_one(rig)
    cut = {
        "data": b"--b\r\nContent-",
        "headers": {"Content-Type": "multipart/form-data; boundary=b"},
    }
    for code, request in (
        ("reserved_field", {"data": form(vllm_xargs='{"kv_transfer_param\\u0073": "x"}')}),
        ("invalid_form", {"json": {"file": "x"}}),
        ("invalid_form", cut),
    ):
        response = await rig.http.post(rig.url(AUDIO), **request)
        assert (response.status, (await response.json())["error"]["code"]) == (400, code)
    assert engine.paths == []


async def test_during_a_rollout_a_new_adapter_goes_only_to_ranks_that_have_it(rig):
    old, new = await rig.start_pair()
    adapters = ["--enable-lora", "--lora-modules", "a=/models/a", "sql=/models/sql", "--x=y=z"]
    rig.set_pods(
        pod("decode-0", [old.port], None), pod("decode-1", [new.port], None, args=adapters)
    )
    for model in ("sql", "sql", "sql", "base", "y"):
        assert (await rig.post(model=model)).status == 200
    assert [body["model"] for body in old.bodies] == ["base"]
