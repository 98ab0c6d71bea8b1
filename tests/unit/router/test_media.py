"""Media URLs. Addresses are judged by a pure function; every request goes to a loopback mock."""

import asyncio
import base64
import json

import pytest
from aiohttp import web
from yarl import URL

from ascend_runtime.router.front.media import addresses
from tests.support.router_pods import pod
from tests.support.router_rig import CHAT, MESSAGES, RESPONSES, replying

BYTES = b"\x89 not really an image"
ENCODED = base64.b64encode(BYTES).decode()
NOT_PUBLIC = """
    0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.1 169.254.169.254 172.16.0.1 192.168.1.1 198.18.0.1
    192.0.0.192 168.63.129.16 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1 fd00:ec2::254
    fe80::1 fec0::1 ff0e::1 ::ffff:127.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001:0:1::1
""".split()  # noqa: SIM905


@pytest.mark.parametrize("address", NOT_PUBLIC)
def test_an_address_that_is_not_public(address):
    assert not addresses.is_public(address)


def test_a_public_address_is_one_unless_the_cluster_uses_its_range():
    for address in ("11.2.3.4", "::ffff:11.2.3.4", "64:ff9b::b02:304"):
        assert addresses.is_public(address, ["11.3.0.1", "api.example", "fd00::1"])
        assert not addresses.is_public(address, ["11.2.0.1"])
    assert addresses.is_public("2606:4700::1")


@pytest.mark.parametrize(
    ("url", "entry", "is_listed"),
    [
        ("http://MinIO.svc./a", "minio.svc", True),
        ("https://minio.svc/a", "minio.svc:443", True),
        ("http://[fd00::1]:9000/a", "[fd00::1]:9000", True),
        ("http://minio.svc:9001/a", "minio.svc:9000", False),
        ("http://minio.svc@other.svc/a", "minio.svc", False),
        ("http://other.minio.svc/a", "minio.svc", False),
    ],
)
def test_an_entry_names_one_host(url, entry, is_listed):
    assert addresses.is_listed(URL(url), [entry]) == is_listed


class Store:
    """A web server on loopback."""

    async def start(self, rig):
        self.asked, self.port = [], await rig.serve(self.handle)
        self.host = f"127.0.0.1:{self.port}"
        self.url = f"http://{self.host}/a"
        return self

    async def handle(self, request):
        self.asked.append(request)
        if "to" in request.query:
            raise web.HTTPFound(request.query["to"] or request.path_qs)
        if "hang" in request.query:
            await asyncio.Event().wait()
        if "gone" in request.query:
            raise web.HTTPNotFound(text="private words")
        return web.Response(body=BYTES, headers={"Set-Cookie": "session=1"})


def said(*parts):
    return [{"role": "user", "content": list(parts)}]


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


async def refusal(rig, *urls):
    response = await rig.post(CHAT, messages=said(*map(image, urls)))
    assert response.status != 200
    error = (await response.json())["error"]
    assert "private words" not in error["message"]
    return error["code"]


def requests_naming(url):
    """Every route, dialect and spelling in which vLLM takes a URL."""
    fields = ("image_url", "audio_url", "video_url")
    parts = [
        *({"type": field, field: {"url": url}} for field in fields),
        *({field: url} for field in fields),
        {"type": "input_image", "image_url": url},
        {"type": "text", "uuid": "1", "image_url": url},
    ]
    picture = {"type": "image", "source": {"type": "url", "url": url}}
    document = {"content": [image(url)]}
    return [
        *((CHAT, {"messages": said(part)}) for part in parts),
        *((path, {"messages": said(picture)}) for path in (MESSAGES, f"{MESSAGES}/count_tokens")),
        (RESPONSES, {"input": said({"type": "input_image", "image_url": url})}),
        *(
            (path, {"messages": said(image(url))})
            for path in ("/tokenize", "/v1/embeddings", "/pooling", "/classify")
        ),
        ("/v1/embeddings", {"input": [said(image(url))]}),
        ("/v2/embed", {"images": [url]}),
        ("/v2/embed", {"inputs": [document]}),
        ("/score", {"text_1": document, "text_2": "a"}),
        ("/rerank", {"query": "a", "documents": ["b", document]}),
    ]


async def ask(rig, path, fields):
    if path in (CHAT, MESSAGES, RESPONSES):
        return await rig.post(path, **fields)
    return await rig.http.post(rig.url(path), json=fields)


@pytest.mark.asyncio
async def test_on_every_route_a_listed_host_is_fetched_and_any_other_is_not(rig):
    listed, other, engine = await Store().start(rig), await Store().start(rig), await rig.engine()
    await rig.start(media_hosts=listed.host)
    rig.set_pods(pod("decode-0", [engine.port], pairing=None))
    for path, fields in requests_naming(other.url):
        response = await ask(rig, path, fields)
        assert (response.status, "model.mediaHosts" in await response.text()) == (400, True), path
    assert other.asked == engine.bodies == []
    for path, fields in requests_naming(listed.url):
        engine.scripts = (
            [] if path in (CHAT, MESSAGES, RESPONSES) else [replying(200, {"count": 1})]
        )
        assert (await ask(rig, path, fields)).status == 200, path
        sent = json.dumps(engine.bodies[-1])
        assert (f";base64,{ENCODED}" in sent, listed.host in sent) == (True, False), path
    assert not any("Cookie" in request.headers for request in listed.asked)


@pytest.mark.asyncio
async def test_prefill_and_decode_get_the_bytes_of_one_fetch(rig):
    store = await Store().start(rig)
    prefill, decode = await rig.start_pair(media_hosts=store.host)
    kept = [image("file:///images/a.png"), image("DATA:image/png;base64,AA==")]
    asked = said(image(store.url), image(store.url), *kept)
    assert (await rig.post(CHAT, messages=asked)).status == 200
    expected = said(*[image(f"data:image/octet-stream;base64,{ENCODED}")] * 2, *kept)
    assert [prefill.bodies[0]["messages"], decode.bodies[0]["messages"]] == [expected] * 2
    assert len(store.asked) == 1


@pytest.mark.asyncio
async def test_neither_a_redirect_nor_a_name_leads_inside(rig, monkeypatch):
    listed, other = await Store().start(rig), await Store().start(rig)
    await rig.start_pair(media_hosts=listed.host)
    by_name = f"http://localhost:{other.port}/a"
    for url in (f"{listed.url}?to={other.url}", by_name, f"http://{listed.host}@{other.host}/"):
        assert await refusal(rig, url) == "media_host_not_allowed"
    # Now only the address that the name resolves to stands in the way.
    monkeypatch.setattr(addresses, "is_local_name", lambda _host: False)
    assert await refusal(rig, by_name) == "media_host_not_allowed"
    assert other.asked == []


@pytest.mark.asyncio
async def test_a_public_host_needs_no_entry_unless_the_engines_flag_lists_others(rig, monkeypatch):
    store = await Store().start(rig)
    monkeypatch.setattr(addresses, "is_public", lambda address, _known: address == "127.0.0.1")
    await rig.start_pair()
    assert (await rig.post(CHAT, messages=said(image(f"{store.url}?to=/b")))).status == 200
    assert [request.path for request in store.asked] == ["/a", "/b"]
    await rig.start_pair(media_domains="localhost")
    assert await refusal(rig, store.url) == "media_host_not_allowed"
    by_name = image(f"http://localhost:{store.port}/")
    assert (await rig.post(CHAT, messages=said(by_name))).status == 200


@pytest.mark.asyncio
async def test_a_proxy_is_used_and_is_no_way_inside(rig, monkeypatch):
    proxy, listed, other = [await Store().start(rig) for _ in range(3)]
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
    await rig.start_pair(media_hosts=listed.host)
    assert await refusal(rig, other.url) == "media_host_not_allowed"
    assert (await rig.post(CHAT, messages=said(image(listed.url)))).status == 200
    assert ([request.raw_path for request in proxy.asked], listed.asked) == ([listed.url], [])


@pytest.mark.asyncio
async def test_limits_and_failures_are_named(rig):
    store = await Store().start(rig)
    await rig.start_pair(media_hosts=store.host, max_media_bytes=len(BYTES))
    assert await refusal(rig, store.url, store.url) == "media_too_large"
    assert await refusal(rig, *[store.url] * 1001) == "media_too_large"
    for query in ("gone", "to="):
        assert await refusal(rig, f"{store.url}?{query}") == "media_unavailable"
    for url in ("/a.png", "http://", f"httpx://{store.host}/", f"{store.url}?to=file:///a"):
        assert await refusal(rig, url) == "invalid_media_url"
    await rig.start_pair(media_hosts=store.host, media_seconds=0.05)
    assert await refusal(rig, f"{store.url}?hang") == "media_timeout"
