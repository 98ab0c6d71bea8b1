"""Two gateway processes, a real Valkey and a router process, before a scripted engine."""

import asyncio
import json
import subprocess
import sys
from contextlib import suppress

import aiohttp
import openai
import pytest

from ascend_runtime.gateway.config import Config, ServiceConfig
from tests.support.gateway_process import gateway_command, write_keys
from tests.support.gateway_rig import key, sides, tenants
from tests.support.router_clients import DIALECTS, Clients
from tests.support.router_pods import free_ports, router_command
from tests.support.router_rig import CHAT, Gate, events_in, text_in, text_of

pytestmark = pytest.mark.asyncio
LIMIT = 5000


async def start(rig, command, admin_port, output=subprocess.DEVNULL):
    process = subprocess.Popen(command, stdout=output)
    rig.callback(process.wait)
    rig.callback(process.kill)
    while process.poll() is None:
        with suppress(aiohttp.ClientConnectionError):
            if (await rig.http.get(f"http://127.0.0.1:{admin_port}/ready")).ok:
                return process
        await asyncio.sleep(0.05)
    raise AssertionError(f"{command} has ended")


def ask_in_every_dialect(url):
    clients = Clients(url, "key-of-search")
    assert [model.id for model in clients.openai.models.list()] == ["chat"]
    assert [model.id for model in clients.anthropic.models.list()] == ["chat"]
    with pytest.raises(openai.NotFoundError):
        clients.ask("chat", "other", "hi", 1, stream=False)
    asked = [(dialect, stream) for dialect in DIALECTS for stream in (False, True)]
    replies = [clients.ask(d, "chat", "hi", 5 + n, stream=s) for n, (d, s) in enumerate(asked)]
    assert [reply.text for reply in replies] == [text_of(5 + n) for n in range(len(asked))]
    return [reply.usage for reply in replies]


async def test_official_clients_a_token_limit_over_two_replicas_and_a_restart(
    rig, valkey, monkeypatch, tmp_path
):
    monkeypatch.setenv("AIS_COUNTERS_PASSWORD", "secret")
    engine = await rig.engine()
    engine.cached_tokens = 2
    router, router_admin, *ports = free_ports(6)
    replicas = ports[:2], ports[2:]
    config = Config(
        {"ns/v1": ServiceConfig("127.0.0.1", router)},
        {"chat": sides(v1=1), "other": sides(v1=1)},
        tenants(search={"models": ("chat",)}, batch={"tokens_per_minute": LIMIT}),
        replicas=2,
    )
    write_keys(tmp_path, config.tenants)
    pods = [{"instance": "decode-0", "ports": [engine.port], "pairing": None}]
    flags = f"--counters={valkey.address}", "--linger-seconds=0"
    log = rig.enter_context((tmp_path / "access.log").open("wb"))
    _, first, _ = await asyncio.gather(
        start(rig, router_command(sys.executable, pods, router, router_admin), router_admin),
        start(rig, gateway_command(tmp_path, config, *replicas[0], *flags), replicas[0][1], log),
        start(rig, gateway_command(tmp_path, config, *replicas[1], *flags), replicas[1][1]),
    )
    rig.port, rig.admin_port = replicas[0]

    told = await asyncio.to_thread(ask_in_every_dialect, rig.url(""))
    assert await rig.tokens(tenant="search") == tuple(map(sum, zip(*told, strict=True)))
    assert {cached for _, cached, _ in told} == {2}

    # No answer ends before all 200 have been admitted or refused.
    gate, engine.prompt_ids = Gate(), [3] * 100
    engine.scripts += [{"gate": gate, "after": 1}] * 200
    body = {"model": "chat", "messages": [{"role": "user", "content": "word " * 20}]}
    body |= {"max_tokens": 100, "stream": True, "stream_options": {"include_usage": True}}
    connector = aiohttp.TCPConnector(limit=0)
    http = await rig.enter_async_context(aiohttp.ClientSession(connector=connector))
    urls = [f"http://127.0.0.1:{port}{CHAT}" for port, _ in replicas] * 100
    answers = await asyncio.gather(*(http.post(u, json=body, headers=key("batch")) for u in urls))
    assert {answer.status for answer in answers} == {200, 429}

    # A replica that is told to stop finishes its streams.
    first.terminate()
    while (await rig.admin("/ready")).ok:
        await asyncio.sleep(0.01)
    gate.opened.set()
    streams = [events_in(await answer.read()) for answer in answers if answer.ok]
    assert {text_in(events) for events in streams} == {text_of(100)}
    usages = [events[-2]["usage"] for events in streams]
    assert LIMIT / 2 < sum(u["prompt_tokens"] + u["completion_tokens"] for u in usages) <= LIMIT
    assert await asyncio.to_thread(first.wait) == 0

    lines = map(json.loads, (tmp_path / "access.log").read_text().splitlines())
    fields = "prompt_tokens", "cached_tokens", "completion_tokens"
    counted = [line for line in lines if line["tenant"] == "search" and line["service"]]
    assert [tuple(line[field] for field in fields) for line in counted] == told
