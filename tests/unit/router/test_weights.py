"""Ranks that have loaded different weights from one path exchange no KV."""

import asyncio

import pytest
from aiohttp import web

from ascend_runtime import contract
from ascend_runtime.guard import fingerprint
from tests.support.router_pods import pod
from tests.support.router_rig import Engine, text_in, text_of, until

pytestmark = pytest.mark.asyncio


async def start(rig, weights, first_scrape=None, decode_args=()):
    """An instance for each name. With None for its weights, an earlier release started it."""
    engines, pods = {}, []
    for name, loaded in weights.items():
        engine = engines[name] = Engine()

        async def handle(request, engine=engine, loaded=loaded):
            answer = await engine.handle(request)
            if request.path != "/metrics" or not loaded:
                return answer
            if first_scrape and engine.scrapes == 1:
                await first_scrape.wait()
            return web.Response(headers={fingerprint.HEADER.decode(): loaded})

        engine.port = await rig.serve(handle)
        pods.append(pod(name, [engine.port], args=decode_args * name.startswith("decode")))
        if loaded:
            pods[-1]["metadata"]["annotations"][contract.FINGERPRINTED_ANNOTATION] = "true"
    await rig.start()
    rig.set_pods(*pods)

    async def all_were_asked():
        return all(engine.scrapes for engine in engines.values())

    await until(all_were_asked)
    return engines


def senders(decode):
    return {body.get("kv_transfer_params", {}).get("remote_port") for body in decode.bodies}


@pytest.mark.parametrize("probes_are_late", [False, True])
async def test_each_decode_takes_kv_of_its_own_weights(rig, probes_are_late):
    weights = {"prefill-0": "old", "prefill-1": "new", "decode-0": "new", "decode-1": "old"}
    engines = await start(rig, weights, asyncio.Event() if probes_are_late else None)
    for number in range(8):
        assert text_in(await rig.stream(prompt=str(number), max_tokens=2)) == text_of(2)
    assert senders(engines["decode-0"]) == {engines["prefill-1"].port}
    assert senders(engines["decode-1"]) == {engines["prefill-0"].port}


@pytest.mark.parametrize("probes_are_late", [False, True])
async def test_a_decode_with_no_such_prefill_serves_alone(rig, probes_are_late, caplog):
    weights = {"prefill-0": "new", "decode-0": "old"}
    engines = await start(rig, weights, asyncio.Event() if probes_are_late else None)
    response = await rig.post()
    assert (response.status, response.headers["X-AIS-Decode-Alone"]) == (200, "weights-differ")
    assert (engines["prefill-0"].bodies, senders(engines["decode-0"])) == ([], {None})
    assert "aisctl restart" in caplog.text


async def test_a_decode_that_cannot_serve_alone_gives_the_fix(rig):
    weights = {"prefill-0": "new", "decode-0": "old"}
    await start(rig, weights, decode_args=("--max-num-batched-tokens=64",))
    response = await rig.post()
    error = (await response.json())["error"]
    assert (response.status, error["code"]) == (503, "weights_differ")
    assert "aisctl restart" in error["message"]


async def test_a_rank_that_an_earlier_release_started_still_pairs(rig):
    engines = await start(rig, {"prefill-0": "new", "decode-0": None})
    assert (await rig.post()).status == 200
    assert senders(engines["decode-0"]) == {engines["prefill-0"].port}
