"""What one client, or the reader of the logs, can do to everyone else."""

import asyncio
import os
import random
import subprocess
import sys
import tracemalloc
from pathlib import Path
from unittest.mock import patch

import orjson
import pytest
from aiohttp import web

from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.log_output import LogOutput
from ascend_runtime.http.server import Request, Server
from ascend_runtime.router.front.queue import Capacity
from ascend_runtime.router.settings import Settings
from tests.support.router_pods import free_ports, router_command
from tests.support.router_rig import CHAT, COMPLETIONS, RESPONSES, Gate, until

pytestmark = pytest.mark.asyncio

MIB = 2**20
TOKEN = {"token": '}]"', "logprob": -0.123456789, "bytes": [125, 93, 34]}
SCORED_TOKEN = TOKEN | {"top_logprobs": [TOKEN] * 20}


async def upload(rig, body, length=None):
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    rig.callback(writer.close)
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}"
    writer.write(f"{head}\r\n\r\n".encode() + body)
    return reader, writer


def prompt_of(size):
    return orjson.dumps({"prompt": "x" * size})


async def hold_one_stream(rig, decode, **fields):
    decode.scripts = [{"gate": (gate := Gate()), "after": 1}]
    rig.callback((await rig.post(stream=True, **fields)).close)
    return gate


def answering_with_logprobs(tokens):
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "x"},
        "logprobs": {"content": [SCORED_TOKEN] * tokens},
        "finish_reason": "length",
    }
    usage = {"prompt_tokens": 3, "completion_tokens": tokens, "total_tokens": tokens + 3}
    body = orjson.dumps({"id": "a", "model": "m", "choices": [choice], "usage": usage})

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": "application/json"})
        await response.prepare(request)
        for start in range(0, len(body), 65536):
            await response.write(body[start : start + 65536])
        return response

    return handler


async def test_a_router_whose_output_nobody_reads_goes_on_and_counts_what_it_drops(rig):
    rig.port, rig.admin_port = free_ports(2)
    pods = [{"instance": "decode-0", "ports": [(await rig.engine()).port], "pairing": None}]
    command = router_command(sys.executable, pods, rig.port, rig.admin_port)
    router = rig.enter_context(
        subprocess.Popen(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE)
    )
    rig.callback(router.kill)
    await rig.until_ready()
    request = b"GET /none HTTP/1.1\r\nX-Request-Id: %b\r\n\r\n" % (b"i" * 512)
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    rig.callback(writer.close)
    while not await rig.metric("dropped_log_lines_total", log="access"):
        writer.write(request * 500)
        for _ in range(500):
            await reader.readuntil(b"unknown_route")
    assert ((await rig.post()).status, (await rig.admin("/ready")).status) == (200, 200)


async def test_a_log_whose_reader_is_gone_counts_its_lines():
    reading, writing = os.pipe()
    os.close(reading)
    output = LogOutput(writing)
    output.write("one\ntwo\n")
    output.close()
    os.close(writing)
    assert output.dropped_lines == 2


@pytest.mark.parametrize(
    ("limit", "size"),
    [
        ({"max_requests": 1}, 40_000),
        ({"max_requests": 1}, 4 * MIB),
        ({"max_buffered_bytes": 60_000}, 40_000),
    ],
)
async def test_a_client_that_left_frees_its_place_in_the_queue(rig, limit, size):
    _, decode = await rig.start_pair(queue_seconds=600, max_queued=4, **limit)
    gate = await hold_one_stream(rig, decode, prompt="x" * 40_000)
    leaving = [await upload(rig, prompt_of(size)) for _ in range(4)]
    await rig.until_metric(4, "queued_requests")
    for _, writer in leaving:
        writer.close()
    await rig.until_metric(0, "queued_requests")
    asking = asyncio.create_task(rig.post(prompt="x" * 40_000))
    await rig.until_metric(1, "queued_requests")
    gate.opened.set()
    assert (await asking).status == 200


@pytest.mark.parametrize("chunked", [False, True])
async def test_large_bodies_wait_for_room_with_or_without_a_length(rig, chunked):
    await rig.start_pair(queue_seconds=600, max_body_bytes=3 * MIB, max_buffered_bytes=5 * MIB)
    body = prompt_of(2 * MIB + 500_000)

    async def chunks():
        for start in range(0, len(body), 100_000):
            yield body[start : start + 100_000]

    async def post():
        return await rig.http.post(rig.url(COMPLETIONS), data=chunks() if chunked else body)

    assert [r.status for r in await asyncio.gather(*(post() for _ in range(8)))] == [200] * 8
    await rig.until_metric(0, "held_bytes")


@pytest.mark.parametrize("seed", range(20))
async def test_uploads_in_any_order_all_finish_within_the_bound(seed):
    settings = Settings("s", queue_seconds=600, max_requests=3, max_buffered_bytes=8 * MIB)
    capacity, dice, largest = Capacity(settings), random.Random(seed), 6 * MIB

    async def request(size, declared):
        held, received = capacity.arrive(declared), 0
        while received < size:
            allowed = await capacity.make_room(held, declared or largest, received)
            assert capacity.body_bytes <= settings.max_buffered_bytes + largest
            received = min(size, max(received + 1, min(allowed, received + dice.randrange(MIB))))
            await asyncio.sleep(0)
        await capacity.make_room(held, size, size)
        await capacity.start(held)
        for _ in range(dice.randrange(20)):
            await asyncio.sleep(0)
        capacity.leave(held)

    sizes = [dice.randrange(1, largest) for _ in range(30)]
    async with asyncio.timeout(60):
        await asyncio.gather(*(request(size, dice.choice([0, size])) for size in sizes))
    assert (capacity.body_bytes, capacity.queued) == (0, set())


@pytest.mark.parametrize("queue_seconds", [0, 600])
async def test_idle_uploads_take_nothing_from_others_and_end_early(rig, clock, queue_seconds):
    await rig.start_pair(max_requests=4, queue_seconds=queue_seconds)
    idle = [await upload(rig, b" " * MIB, length=32 * MIB) for _ in range(8)]
    await rig.until_metric(8, "queue_depth")
    assert (await rig.post(prompt="x" * MIB)).status == 200
    for reader, _ in idle:
        assert b" 408 " in await clock.skip_until(reader.readline(), step=5)
    assert clock.skipped < Settings("s").client_timeout_seconds


async def test_a_slow_but_steady_upload_is_served(rig, clock):
    await rig.start_pair()
    body = prompt_of(5000)
    reader, writer = await upload(rig, b"", length=len(body))
    for start in range(0, len(body), 600):
        await clock.skip(4)
        writer.write(body[start : start + 600])
        # The router has read that piece by the time that it has answered this.
        await rig.metric("queue_depth")
    assert b" 200 " in await reader.readline()


@pytest.mark.parametrize(("choices", "tokens"), [(32, 100), (1, 3000)])
async def test_a_large_answer_takes_less_than_twice_its_size(rig, choices, tokens):
    _, decode = await rig.start_pair()
    decode.scripts = [answering_with_logprobs(tokens)] * choices * 2
    answer = orjson.loads(await (await rig.post(CHAT, n=choices, logprobs=True)).read())
    assert [choice["index"] for choice in answer["choices"]] == list(range(choices))
    assert answer["choices"][-1]["logprobs"] == {"content": [SCORED_TOKEN] * tokens}
    # Unlike uvloop, which the router runs on, asyncio's own loop copies what is written.
    peaks, respond = [], Request.respond

    def measure_and_respond(*arguments):
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        respond(*arguments)

    tracemalloc.start()
    rig.callback(tracemalloc.stop)
    with patch.object(Request, "respond", measure_and_respond):
        size = len(await (await rig.post(CHAT, n=choices, logprobs=True)).read())
    assert size < peaks[0] < 2 * size


async def test_unread_logprobs_are_translated_too(rig):
    _, decode = await rig.start_pair()
    decode.scripts = [answering_with_logprobs(100)]
    answer = await (await rig.post(RESPONSES, include=["message.output_text.logprobs"])).json()
    assert answer["output"][0]["content"][0]["logprobs"] == [SCORED_TOKEN] * 100


async def test_answers_count_against_a_limit(rig):
    _, decode = await rig.start_pair(max_buffered_bytes=MIB)
    gate, large = Gate(), answering_with_logprobs(500)

    async def never_ends(request):
        await large(request)
        await gate.hold()

    decode.scripts = [answering_with_logprobs(1000), never_ends, large]
    refused = await rig.post(CHAT)
    assert (refused.status, (await refused.json())["error"]["code"]) == (400, "answer_too_large")
    holding = asyncio.create_task(rig.post(CHAT))

    async def mostly_full():
        return await rig.metric("held_bytes", kind="answers") > MIB / 2

    await until(mostly_full)
    assert [(await rig.post(CHAT)).status for _ in range(2)] == [429, 200]
    holding.cancel()
    await rig.until_metric(0, "held_bytes")


async def test_beyond_its_connections_a_server_closes_the_longest_idle(rig):
    gate = Gate()

    async def handle(request):
        await gate.hold()
        request.respond(200, b"", b"")

    server = Server(handle, BulkScheduler(), 60, most_clients=3)
    port = await asyncio.get_running_loop().create_server(server.accept, "127.0.0.1", 0)
    rig.push_async_callback(server.close)
    rig.callback(port.close)

    async def connect():
        reader, writer = await asyncio.open_connection(*port.sockets[0].getsockname())
        rig.callback(writer.close)
        return reader, writer

    busy = await connect()
    busy[1].write(b"GET / HTTP/1.1\r\n\r\n")
    await gate.reached.wait()
    oldest, _, newest = [await connect() for _ in range(3)]
    assert await oldest[0].read() == b""
    newest[1].write(b"GET / HTTP/1.1\r\n\r\n")
    gate.opened.set()
    assert [await reader.readline() for reader, _ in (busy, newest)] == [b"HTTP/1.1 200 OK\r\n"] * 2
