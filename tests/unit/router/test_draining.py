"""What draining engine pods are told, and the router's own stop."""

import asyncio
import sys
from pathlib import Path

import pytest

from tests.support.router_pods import free_ports, pod, router_command
from tests.support.router_rig import Gate, events_in, text_in, text_of, until

pytestmark = pytest.mark.asyncio


async def test_nothing_is_promised_before_the_first_pod_list(rig):
    await rig.start()
    assert (await rig.admin("/ready")).status == 503
    assert (await rig.admin("/instances/decode-0/1")).status == 503
    rig.set_pods()
    assert (await rig.admin("/ready")).status == 200
    assert await rig.instance("decode-0") == (False, 0)


@pytest.mark.parametrize("stream", [True, False])
async def test_a_request_holds_prefill_until_the_pull_and_decode_throughout(rig, stream):
    prefill, decode = await rig.start_pair()
    in_prefill, in_decode = Gate(), Gate()
    prefill.scripts, decode.scripts = [{"gate": in_prefill}], [{"gate": in_decode}]
    asking = asyncio.create_task(rig.post(stream=stream))
    await in_prefill.reached.wait()
    assert await rig.metric("queue_depth") == 1
    rig.set_pods(pod("decode-0", [decode.port], terminating=True))
    assert await rig.instance("prefill-0") == await rig.instance("decode-0") == (False, 1)
    assert (await rig.post()).status == 503
    in_prefill.opened.set()
    await in_decode.reached.wait()
    assert await rig.instance("prefill-0") == await rig.instance("decode-0") == (False, 1)
    assert await rig.metric("queue_depth") == stream
    in_decode.opened.set()
    assert b"length" in await (await asking).read()
    assert await rig.instance("prefill-0") == await rig.instance("decode-0") == (False, 0)


async def test_the_first_token_frees_prefill(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [{"gate": Gate(), "after": 1}]
    response = await rig.post(stream=True)
    assert (await rig.instance("prefill-0"), await rig.instance("decode-0")) == (
        (True, 0),
        (True, 1),
    )
    assert await rig.metric("requests_in_flight", role="decode") == 1
    assert await rig.metric("queue_depth") == 0
    response.close()


@pytest.mark.parametrize("known", [True, False])
async def test_asking_about_a_starting_instance_changes_nothing(rig, known):
    decode = await rig.engine()
    await rig.start()
    rig.set_pods(*([pod("decode-0", [decode.port], None, ready=False)] if known else []))
    assert await rig.instance("decode-0") == (False, 0)
    rig.set_pods(pod("decode-0", [decode.port], None))
    assert (await rig.post()).status == 200


async def test_a_stopping_router_still_accepts_but_closes_connections(rig, clock):
    await rig.start_pair(linger_seconds=300)
    rig.stop.set()
    await asyncio.sleep(0)
    response = await rig.post()
    assert (response.status, response.headers["Connection"]) == (200, "close")
    await clock.skip(300)


async def test_a_stream_that_outlasts_the_drain_gets_an_error(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [{"gate": Gate(), "after": 1}]
    response = await rig.post(stream=True)
    rig.stop.set()
    assert events_in(await response.read())[-1]["error"]["code"] == "router_stopped"


async def test_sigterm_lets_a_stream_finish_and_exits_0(rig):
    decode = await rig.engine()
    decode.scripts = [{"gate": (gate := Gate()), "after": 1}]
    rig.port, rig.admin_port = free_ports(2)
    pods = [{"instance": "decode-0", "ports": [decode.port], "pairing": None}]
    command = router_command(sys.executable, pods, rig.port, rig.admin_port)
    router = await asyncio.create_subprocess_exec(
        *command, "--linger-seconds=0", cwd=Path(__file__).parents[3]
    )
    rig.callback(lambda: router.returncode is None and router.kill())

    async def listens(port):
        try:
            (await asyncio.open_connection("127.0.0.1", port))[1].close()
        except ConnectionError:
            return False
        return True

    async def refuses_clients():
        return not await listens(rig.port)

    while not await listens(rig.admin_port):
        assert router.returncode is None
        await asyncio.sleep(0.05)
    response = await rig.post(stream=True, max_tokens=3)
    router.terminate()
    await until(refuses_clients)
    assert (await rig.admin("/ready")).status == 503
    assert await rig.instance("decode-0") == (True, 1)
    gate.opened.set()
    assert text_in(events_in(await response.read())) == text_of(3)
    assert await router.wait() == 0
