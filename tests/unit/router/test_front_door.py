"""Keys, the queue, the access log, and HTTP as clients really speak it."""

import asyncio
import json
import socket

import pytest

from ascend_operator.api.spec import RouterLimits
from ascend_runtime import contract
from ascend_runtime.router.settings import Settings, limit_field, parse_settings
from tests.support.router_pods import pod
from tests.support.router_rig import COMPLETIONS, Gate, replying, text_of

BODY = b'{"prompt": "hi", "max_tokens": 2, "stream": true}'


def raw_request(more=b"", version=b"1.1", body=BODY):
    head = b"POST %b HTTP/%b\r\nHost: x\r\n%b" % (COMPLETIONS.encode(), version, more)
    return b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)


async def send_raw(rig, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    rig.callback(writer.close)
    writer.write(data)
    return reader


def test_every_limit_of_the_manifest_is_a_flag_with_the_same_default():
    for name, field in RouterLimits.model_fields.items():
        flag = f"--{name.replace('_', '-')}={field.default}"
        assert parse_settings(["--service=s", flag]) == Settings("s")
        assert limit_field(name) == f"`router.limits.{field.alias}`"


def test_beside_a_file_of_keys_the_variable_counts_for_nothing(monkeypatch):
    monkeypatch.setenv(contract.API_KEY, "withdrawn")
    monkeypatch.setenv(contract.API_KEY_FILE, "/keys")
    assert parse_settings(["--service=s"]) == Settings("s", api_key_file="/keys")


@pytest.mark.asyncio
async def test_several_keys_are_valid_and_change_with_no_restart(rig, clock, tmp_path):
    keys = tmp_path / "keys"
    keys.write_bytes(b"\xef\xbb\xbfold\r\n\r\n  second \r\n")
    await rig.start_pair(api_key_file=str(keys))

    async def valid():
        found = set()
        for key in ("old", "second", "new", ""):
            ways = {"x-api-key": key}, {"Authorization": f"Bearer {key}".strip()}
            if all([(await rig.post(headers=way)).status == 200 for way in ways]):
                found.add(key)
        return found

    assert await valid() == {"old", "second"}
    for text, expected in (("second\nnew", {"second", "new"}), ("", set())):
        keys.write_text(text)
        await clock.skip(1)
        assert await valid() == expected


@pytest.mark.asyncio
@pytest.mark.parametrize("limit", [{"max_requests": 1}, {"max_buffered_bytes": 300_000}])
async def test_a_burst_waits_in_order(rig, limit):
    prefill, decode = await rig.start_pair(queue_seconds=60, max_queued=4, **limit)
    decode.scripts = [{"gate": (gate := Gate()), "after": 1}]
    first = await rig.post(prompt="x" * 200_000, stream=True, user="0")
    waiting = []
    for number in range(1, 5):
        waiting.append(asyncio.create_task(rig.post(prompt="x" * 200_000, user=str(number))))
        await rig.until_metric(number, "queued_requests")
    refused = await rig.post()
    assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
    assert "`router.limits.maxQueued`" in await refused.text()
    gate.opened.set()
    await first.read()
    assert [response.status for response in await asyncio.gather(*waiting)] == [200] * 4
    assert [body["user"] for body in prefill.bodies] == list("01234")


@pytest.mark.asyncio
async def test_requests_wait_through_a_restart(rig):
    prefill, decode = await rig.start_pair(queue_seconds=60)
    rig.set_pods(pod("prefill-0", [prefill.port]))
    waiting = [asyncio.create_task(rig.post()) for _ in range(3)]
    await rig.until_metric(3, "queue_depth")
    waiting.pop().cancel()
    await rig.until_metric(2, "queue_depth")
    rig.set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port]))
    assert [response.status for response in await asyncio.gather(*waiting)] == [200] * 2
    assert len(prefill.bodies) == 2


@pytest.mark.asyncio
async def test_a_wait_that_is_over_names_its_limits(rig, clock):
    _, decode = await rig.start_pair(queue_seconds=30, max_requests=1, client_timeout_seconds=1e6)
    decode.scripts = [{"gate": (gate := Gate()), "after": 1}]
    running = await rig.post(stream=True)
    assert "`router.limits.maxRequests`" in await (await clock.skip_until(rig.post(), 30)).text()
    gate.opened.set()
    await running.read()
    rig.set_pods()
    response = await clock.skip_until(rig.post(), 30)
    assert (response.status, response.headers["Retry-After"]) == (503, "1")
    assert "`router.limits.queueSeconds`" in await response.text()


@pytest.mark.asyncio
async def test_each_request_has_one_line_in_the_access_log(rig, capfd):
    prefill, decode = await rig.start_pair(api_key="sesame")
    key = {"x-api-key": "sesame", "X-Request-Id": "mine"}
    for fields in ({}, {"stream": True}, {"stream": True, "stop": "x"}):
        asked = {"model": 'm"\n\x1b', "prompt": "secret", "max_tokens": 5, **fields}
        await (await rig.post(headers=key, **asked)).read()
    await rig.post("/sesame", headers=key)
    rig.stop.set()
    await rig.router
    written = capfd.readouterr().out
    *served, unknown = map(json.loads, written.splitlines())
    expected = {
        "id": "mine",
        "route": COMPLETIONS,
        "model": 'm"\n\x1b',
        "status": 200,
        "prefill": [f"prefill-0 (127.0.0.1:{prefill.port})"],
        "decode": [f"decode-0 (127.0.0.1:{decode.port})"],
        "revision": "first",
        "prefill_revision": "first",
        "prompt_tokens": 3,
        "completion_tokens": 5,
    }
    assert [{name: line[name] for name in expected} for line in served] == [expected] * 3
    assert 0 < served[1]["first_token_seconds"] <= served[1]["seconds"]
    assert (unknown["route"], unknown["status"], unknown["error"]) == (None, 404, "unknown_route")
    assert "secret" not in written and "sesame" not in written


@pytest.mark.asyncio
async def test_a_canary_can_be_told_from_the_rest_in_the_metrics(rig):
    prefill, decode = await rig.start_pair()
    canary = await rig.engine()
    decodes = pod("decode-0", [decode.port]), pod("decode-1", [canary.port], revision="new")
    rig.set_pods(pod("prefill-0", [prefill.port]), *decodes)
    canary.scripts = [{}, replying(500, {})]
    for _ in range(4):
        await rig.stream()
    for name in ("requests_total", "time_to_first_token_seconds_count"):
        assert await rig.metric(name, revision="new", prefill_revision="first") == 1
    assert await rig.metric("time_per_token_seconds_count", revision="first") == 3
    assert await rig.metric("engine_failures_total", revision="new") == 1


@pytest.mark.asyncio
async def test_a_slow_but_steady_reader_gets_its_whole_answer(rig, clock):
    _, decode = await rig.start_pair()
    decode.scripts = [replying(200, {"choices": [{"text": "x" * 8_000_000}]})]
    loop, received = asyncio.get_running_loop(), 0
    with socket.create_connection(("127.0.0.1", rig.port)) as client:
        client.setblocking(False)
        await loop.sock_sendall(client, raw_request(b"Connection: close\r\n", body=b"{}"))
        while part := await loop.sock_recv(client, 100_000):
            received += len(part)
            await clock.skip(6)
    assert received > 8_000_000


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("data", "answers"),
    [
        pytest.param(raw_request(version=b"1.0"), 1, id="http-1.0"),
        pytest.param(raw_request() * 2 + raw_request(b"Connection: close\r\n"), 3, id="pipelined"),
        pytest.param(
            raw_request(b"Connection: Upgrade, close\r\nUpgrade: h2c\r\n"), 1, id="offers-http-2"
        ),
    ],
)
async def test_other_ways_to_speak_http_are_answered(rig, data, answers):
    await rig.start_pair()
    received = (await (await send_raw(rig, data)).read()).decode()
    assert received.count("200 OK") == received.count("[DONE]") == answers
    assert received.count(text_of(1)) == answers


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("data", "status"),
    [
        pytest.param(b"\x16\x03\x01 not http", 400, id="tls"),
        pytest.param(raw_request(b"Transfer-Encoding: chunked\r\n"), 400, id="two-lengths"),
        pytest.param(b"GET / HTTP/1.1\r\nA: " + b"a" * 66_000, 431, id="endless-header"),
    ],
)
async def test_what_is_not_http_is_refused_and_closed(rig, data, status):
    prefill, _ = await rig.start_pair()
    received = await (await send_raw(rig, data)).read()
    assert (received.split()[1], prefill.paths) == (b"%d" % status, [])


@pytest.mark.asyncio
async def test_a_head_that_never_ends_loses_its_connection(rig, clock):
    await rig.start_pair()
    reader = await send_raw(rig, b"POST /v1/comp")
    assert await clock.skip_until(reader.read(), step=30) == b""


@pytest.mark.asyncio
async def test_a_refusal_reaches_a_client_that_is_still_sending(rig):
    await rig.start_pair(api_key="sesame")
    reader = await send_raw(rig, raw_request(body=b" " * 8_000_000))
    assert b"invalid_api_key" in await reader.read()


@pytest.mark.asyncio
async def test_a_comment_or_a_labelled_line_is_no_key(rig, tmp_path, caplog):
    (keys := tmp_path / "keys").write_text("# team search\n#old\nvalid\nsecret # of ops\n")
    await rig.start_pair(api_key_file=str(keys))
    for key in ("# team search", "#old", "valid", "secret", "secret # of ops"):
        response = await rig.post(headers={"x-api-key": key})
        assert response.status == (200 if key == "valid" else 401)
    assert "Line 4 of" in caplog.text
    assert "of ops" not in caplog.text
