"""Keys, what tenants may see and share, and what they are told that they have used."""

import asyncio
import re

import pytest

from ascend_runtime.router.front.gateway_keys import authorization, new_pair
from ascend_sandbox.sandbox import bundled
from tests.support.gateway_rig import key, logged, sides, tenants
from tests.support.router_pods import pod
from tests.support.router_rig import CHAT, COMPLETIONS, DIES, MESSAGES, RESPONSES, Gate, until

pytestmark = pytest.mark.asyncio


async def test_a_tenant_cannot_tell_a_model_that_it_may_not_use_from_none(rig):
    await rig.service("v1")
    models = {"chat": sides(v1=1), "secret": sides(v1=1)}
    await rig.open(models=models, tenants=tenants(a={"models": ("chat",)}, b={}))

    async def listed(headers):
        answer = await rig.http.get(rig.url("/v1/models"), headers=headers)
        return [m["id"] for m in (await answer.json())["data"]] if answer.ok else answer.status

    assert await listed(key("a")) == ["chat"]
    assert await listed({"x-api-key": "key-of-b"}) == ["chat", "secret"]
    assert await listed({}) == await listed(key("nobody")) == 401
    hidden, absent = [await rig.ask("a", model=name) for name in ("secret", "absent")]
    assert hidden.status == absent.status == 404
    assert (await hidden.text()).replace("secret", "absent") == await absent.text()
    refusal = await (await rig.ask("nobody", MESSAGES)).json()
    assert refusal["error"]["type"] == "authentication_error"


async def test_keys_and_tenants_change_while_it_runs(rig):
    await rig.open_one(tenants=tenants(a={}, b={}, c={}))
    (rig.folder / "a").write_bytes(b"\xef\xbb\xbf# key-of-a\r\nkey-of-new\r\nkey-of-both\r\n")
    (rig.folder / "b").write_text("key-of-b\nkey-of-both")
    (rig.folder / "c").unlink()

    async def statuses(*names):
        return [(await rig.ask(name)).status for name in names]

    async def has_changed():
        return await statuses("a", "new", "b", "both", "c") == [401, 200, 200, 401, 401]

    await until(has_changed)
    rig.configure(tenants=tenants(a={"requests_per_minute": 1}, d={}))
    assert await statuses("new", "new", "b", "d") == [200, 429, 401, 200]
    assert await rig.metric("tokens_total", tenant="b") == 0


async def test_only_a_trusted_gateway_with_tenants_enters_a_service_that_has_keys(rig):
    engine = await rig.service("v1", api_key="of-the-service")
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(a={}))
    assert (await rig.ask("a")).status == 200
    assert "key-of-a" not in str(engine.headers)
    own = (rig.folder / "private").read_text()
    for private, service, status in (
        (own, "ns/v1", 200),
        (own, "ns/v2", 401),
        (new_pair()[0], "ns/v1", 401),
    ):
        headers = {"Authorization": authorization(private, service).decode()}
        assert (await rig.routers["v1"].post(headers=headers)).status == status
    rig.configure(tenants={})
    assert (await rig.post()).status == 502
    rig.configure(tenants=tenants(a={}))
    rig.trusted["v1"].update([])
    assert (await rig.ask("a")).status == 502


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES, "/v1/embeddings"])
async def test_tenants_share_a_cache_only_within_a_group(rig, path):
    group = {"cache_group": "a"}
    engine = await rig.open_one(tenants=tenants(a={}, b={}, c=group, d=group))

    async def salt(tenant, **fields):
        assert (await rig.ask(tenant, path, **fields)).status == 200
        return engine.bodies[-1]["cache_salt"]

    a, b, c, d = [await salt(tenant) for tenant in "abcd"]
    assert a == await salt("a") and c == d
    chosen = [await salt("b", cache_salt=given) for given in (a, "a", "None")]
    assert len({a, b, c, *chosen}) == 6


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, MESSAGES, RESPONSES])
async def test_every_call_to_prefill_and_decode_has_the_tenants_salt(rig, path):
    decode, prefill = await rig.service("v1"), await rig.engine()
    rig.routers["v1"].set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port]))
    await rig.open(models={"chat": sides(v1=1)}, tenants=tenants(a={}, b={}))
    salts = []
    for tenant in "ab":
        # The first is resumed after its engine has died.
        decode.scripts.append({"after": 3, "end": DIES})
        for fields in ({"stream": True}, {}, {"n": 2}):
            assert b'error":{' not in await (await rig.ask(tenant, path, **fields)).read()
        assert len(prefill.bodies) >= len(decode.bodies) >= 4
        (salt,) = {body["cache_salt"] for body in prefill.bodies + decode.bodies}
        salts.append(salt)
        prefill.bodies, decode.bodies = [], []
    assert salts[0] != salts[1]


async def test_a_client_can_neither_raise_its_priority_nor_name_anothers_image(rig):
    engine = await rig.open_one(tenants=tenants(a={}, b={}))
    for priority in (-5, "-5", -5.0, 7):
        await rig.ask("a", priority=priority)
    assert [body.get("priority") for body in engine.bodies] == [None, None, None, 7]
    image = {"type": "image_url", "image_url": None, "uuid": "photo"}
    for tenant in "aab":
        await rig.ask(tenant, CHAT, messages=[{"role": "user", "content": [image]}])
    first, again, other = (body["messages"][0]["content"][0]["uuid"] for body in engine.bodies[4:])
    assert first == again != other


async def test_a_stream_is_counted_though_its_client_asked_for_no_usage(rig):
    engine = await rig.open_one()
    engine.cached_tokens = 2
    events = await rig.stream(CHAT, max_tokens=5)
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in events[:-1])
    assert await rig.tokens() == (3, 2, 5)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_ends_the_work_and_is_counted(rig, capfd, stream):
    limits = {"tokens_per_minute": 1000, "concurrent_requests": 1}
    engine, gate = await rig.open_one(tenants=tenants(a=limits)), Gate()
    engine.scripts.append({"gate": gate, "after": 40})
    asking = asyncio.create_task(rig.ask("a", max_tokens=500, stream=stream))
    await gate.reached.wait()
    if stream:
        answer = await asking
        await answer.content.readuntil(b"<43>")
        answer.close()
    asking.cancel()
    await gate.abandoned.wait()
    (line,) = await logged(capfd, 1)
    assert (line["status"], line["estimated"], line["tenant"]) == (499, True, "a")
    prompt, _, completion = await rig.tokens(tenant="a", model="chat")
    assert (prompt, completion) == (line["prompt_tokens"], line["completion_tokens"])
    assert prompt > 0 and (completion == 40 if stream else 0 < completion <= 500)
    refusal = await rig.ask("a", max_tokens=1000)
    assert int(refusal.headers["x-ratelimit-remaining-tokens"]) == 1000 - prompt - completion
    assert (await rig.ask("a")).status == 200


async def test_the_dashboard_asks_only_for_series_that_exist(rig):
    await rig.open_one()
    await rig.stream()
    text = bundled("charts/ascend-operator/files/gateway-dashboard.json").read_text()
    asked = set(re.findall(r"ais_gateway_\w+", text))
    assert asked and asked <= set(re.findall(r"\w+", await (await rig.admin("/metrics")).text()))


async def test_a_client_that_gives_up_on_a_service_with_no_engine_pays_nothing(rig):
    await rig.service("v1", queue_seconds=60)
    rig.routers["v1"].set_pods()
    await rig.open(models={"chat": sides(v1=1)})
    rig.set_ready("v1", False)
    asking = asyncio.create_task(rig.post())
    await rig.routers["v1"].until_metric(1, "queue_depth")
    asking.cancel()
    await rig.until_metric(1, "requests_total", code="499")
    assert await rig.tokens() == (0, 0, 0)
