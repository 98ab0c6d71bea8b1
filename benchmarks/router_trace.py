"""How much of a workload's prompts one router, four routers and vllm-router find cached.

    python -m benchmarks.router_trace [--trace FILE | --workload NAME] [--requests N]

Real router processes stand before eight scripted prefill ranks. Each rank computes one prompt at
a time, and has an LRU cache. Time is simulated: it moves on once the routers have dealt with all
that is due, so an hour's traffic takes minutes, whatever else the machine does.
Exits 1 if a goal is missed.
"""

import argparse
import asyncio
import heapq
import os
import re
import sys
from collections import Counter, OrderedDict
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import groupby, takewhile
from statistics import fmean, quantiles

import orjson
import uvloop

from ascend_operator.cli.commands.bench import trace
from ascend_operator.cli.commands.bench.trace import BLOCK_TOKENS, TracedRequest
from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.client import Endpoint, HttpClient
from ascend_runtime.http.errors import CallError
from ascend_runtime.http.server import Request, Server
from benchmarks import router_peer, router_workloads
from benchmarks.router import running
from benchmarks.router_engine import HAND_OVER
from tests.support.router_pods import free_ports, router_command

RANKS, TOKENS_A_SECOND, CACHE_TOKENS, BYTES_A_TOKEN = 8, 6000, 2_000_000, 4
# Requests this close together are sent at once, so that no router has heard of the others.
TOGETHER_MILLISECONDS = 50
MOST_SLOWDOWN_OF_FOUR = 1.1
# A block is hot if this share of the requests have it.
HOT_SHARE = 0.01
ONE, FOUR, PEER = "Ours", "Ours, 4 routers", f"vllm-router {router_peer.VERSION}, cache-aware"

_NUMBER = re.compile(rb'"user": ?"(\d+)"')
_JSON = b"Content-Type: application/json\r\n"
_CACHE_INFO = b'vllm:cache_config_info{block_size="128",num_gpu_blocks="%d"} 1.0\n' % (
    CACHE_TOKENS // 128
)


@dataclass
class ScriptedRank:
    """It knows a prompt by the trace's own ids, so it shares no code with the router's guess."""

    free_at: float = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def compute(self, request: TracedRequest) -> int:
        """Queue a prompt, and return its cached tokens. It is done at `free_at`."""
        hits = len(list(takewhile(self.blocks.__contains__, request.hash_ids)))
        cached = min(hits * BLOCK_TOKENS, request.input_length - 1)
        for block in reversed(request.hash_ids):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) * BLOCK_TOKENS > CACHE_TOKENS:
            self.blocks.popitem(last=False)
        start = max(self.free_at, request.timestamp / 1000)
        self.free_at = start + (request.input_length - cached) / TOKENS_A_SECOND
        return cached


@dataclass(frozen=True)
class Result:
    cached_tokens: int
    # What was computed to give a further rank its first copy of a hot block.
    copied_tokens: int
    mean_seconds: float
    p99_seconds: float


def copied_tokens(requests: list[TracedRequest], ranks: list[int]) -> int:
    """The tokens of all copies of hot blocks, if each request goes to the rank beside it."""
    uses = Counter(block for request in requests for block in request.hash_ids)
    copies = {
        (block, rank)
        for request, rank in zip(requests, ranks, strict=True)
        for block in request.hash_ids
        if uses[block] >= max(HOT_SHARE * len(requests), 2)
    }
    return BLOCK_TOKENS * (len(copies) - len({block for block, _ in copies}))


def prompt_of(request: TracedRequest) -> str:
    text = "".join(
        f"{block:15} "[::-1] * (BLOCK_TOKENS * BYTES_A_TOKEN // 16) for block in request.hash_ids
    )
    return text[: request.input_length * BYTES_A_TOKEN]


def tokens_of(request: TracedRequest) -> bytes:
    """Each block begins with two tokens that tell it from all others."""
    blocks = (
        b"%d,%d," % divmod(block % 2**32, 2**16) + b"0," * (BLOCK_TOKENS - 2)
        for block in request.hash_ids
    )
    unused = len(request.hash_ids) * BLOCK_TOKENS - request.input_length
    return b"".join(blocks).rsplit(b",", unused + 1)[0]


class Replay:
    """The clients and the ranks of one run."""

    def __init__(self, requests: list[TracedRequest]) -> None:
        self._requests, self._bulk = requests, BulkScheduler()
        self._client = HttpClient(self._bulk)
        self._tokens = lru_cache(16)(lambda number: tokens_of(requests[number]))
        # By a request's number: the rank that got it, and what lets that rank answer.
        self._arrivals: dict[int, asyncio.Future[tuple[ScriptedRank, asyncio.Event]]] = {}

    async def listen(self, port: int, rank: ScriptedRank | None) -> asyncio.Server:
        """Without a rank it is decode, which takes no time."""
        server = Server(partial(self._answer, rank), self._bulk, 3600)
        return await asyncio.get_running_loop().create_server(server.accept, "127.0.0.1", port)

    async def _answer(self, rank: ScriptedRank | None, call: Request) -> None:
        await call.read_body(lambda _received: asyncio.sleep(0, 2**30))
        if not (found := _NUMBER.search(call.body)):
            return call.respond(200, b"", _CACHE_INFO if call.path == b"/metrics" else b"{}")
        number = int(found[1])
        if call.path.endswith(b"/render"):
            # vllm-router has every engine tokenise each prompt. Here that takes no time.
            return call.respond(200, _JSON, b'[{"token_ids":[%b]}]' % self._tokens(number))
        if rank:
            self._arrivals.pop(number).set_result((rank, computed := asyncio.Event()))
            await computed.wait()
        answer = {
            "choices": [{"index": 0, "text": "x", "finish_reason": "length"}],
            "usage": {"prompt_tokens": self._requests[number].input_length, "completion_tokens": 1},
            "kv_transfer_params": HAND_OVER if rank else None,
        }
        call.respond(200, _JSON, orjson.dumps(answer))

    async def wait_for(self, router: Endpoint) -> None:
        async with asyncio.timeout(120):
            while True:
                try:
                    return (await self._client.connect(router)).abort()
                except CallError:
                    await asyncio.sleep(0.2)

    async def _ask(self, router: Endpoint, number: int) -> None:
        fields = {"model": "scripted", "user": str(number), "max_tokens": 1}
        body = orjson.dumps(fields | {"prompt": prompt_of(self._requests[number])})
        with closing(await self._client.call(router, "/v1/completions", [body])) as reply:
            answer = await reply.read_all()
            if reply.status != 200:
                raise RuntimeError(f"Request {number} got {reply.status}: {answer!r}")

    async def run(self, routers: list[Endpoint]) -> Result:
        requests, loop = self._requests, asyncio.get_running_loop()
        computing: list[tuple[float, int, asyncio.Event, asyncio.Task[None]]] = []
        cached, waits, chosen = 0, [], []

        async def finish_until(seconds: float) -> None:
            while computing and computing[0][0] <= seconds:
                *_, computed, asking = heapq.heappop(computing)
                computed.set()
                await asking

        async with asyncio.TaskGroup() as clients:
            for _, together in groupby(
                range(len(requests)), lambda n: requests[n].timestamp // TOGETHER_MILLISECONDS
            ):
                numbers = list(together)
                await finish_until(requests[numbers[0]].timestamp / 1000)
                arrivals = {number: loop.create_future() for number in numbers}
                self._arrivals |= arrivals
                tasks = [
                    clients.create_task(self._ask(routers[n % len(routers)], n)) for n in numbers
                ]
                for number, asking in zip(numbers, tasks, strict=True):
                    rank, computed = await arrivals[number]
                    cached += rank.compute(requests[number])
                    chosen.append(id(rank))
                    waits.append(rank.free_at - requests[number].timestamp / 1000)
                    heapq.heappush(computing, (rank.free_at, number, computed, asking))
            await finish_until(float("inf"))
        copied = copied_tokens(requests, chosen)
        return Result(cached, copied, fmean(waits), quantiles(waits, n=100)[-1])


def commands_for(target: str, prefills: list[int], decode: int) -> dict[int, list[str]]:
    """Each router's command, by its port."""
    count = 4 if target == FOUR else 1
    free = free_ports(2 * count)
    ports = dict(zip(free[:count], free[count:], strict=True))
    if target == PEER:
        command = router_peer.command(prefills, decode, *free)
        return {free[0]: [*command, "--prefill-policy=cache_aware"]}
    pods = [
        {"instance": "prefill-0", "ports": prefills},
        {"instance": "decode-0", "ports": [decode]},
        *({"admin_port": admin} for admin in ports.values()),
    ]
    return {port: router_command(sys.executable, pods, port, ports[port]) for port in ports}


async def measure(target: str, requests: list[TracedRequest]) -> Result:
    replay, (decode, *prefills) = Replay(requests), free_ports(RANKS + 1)
    with ExitStack() as stack:
        for port in (decode, *prefills):
            listening = await replay.listen(port, None if port == decode else ScriptedRank())
            stack.callback(listening.close)
        commands = commands_for(target, prefills, decode)
        for command in commands.values():
            stack.enter_context(running(command, max(os.sched_getaffinity(0))))
        routers = [Endpoint("127.0.0.1", port) for port in commands]
        for router in routers:
            await replay.wait_for(router)
        return await replay.run(routers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--trace", metavar="FILE", help="of Mooncake's format")
    source.add_argument("--workload", choices=router_workloads.WORKLOADS, default="conversations")
    parser.add_argument("--requests", type=int, help="default: the whole trace, or 4000")
    arguments = parser.parse_args()
    if arguments.trace:
        requests = trace.load(arguments.trace)[: arguments.requests]
    else:
        requests = router_workloads.generate(arguments.workload, arguments.requests or 4000)
    print(f"{arguments.trace or arguments.workload}: {len(requests)} requests\n")
    print("| | Prompt tokens cached | Hot copies | Mean time to first token | 99th percentile |")
    print("|---|--:|--:|--:|--:|")
    results, total = {}, sum(request.input_length for request in requests)
    for target in (ONE, FOUR, PEER):
        got = results[target] = uvloop.run(measure(target, requests))
        shares = f"{got.cached_tokens / total:.2%} | {got.copied_tokens / total:.2%}"
        times = f"{got.mean_seconds:.2f} s | {got.p99_seconds:.1f} s"
        print(f"| {target} | {shares} | {times} |", flush=True)
    one, four, peer = results.values()
    slowdown = four.mean_seconds / one.mean_seconds
    goals = {
        f"four take {slowdown:.2f} times as long as one (at most {MOST_SLOWDOWN_OF_FOUR})": (
            slowdown <= MOST_SLOWDOWN_OF_FOUR
        ),
        # Both can reach what one endless cache finds, less their copies, so a tie meets it.
        "as much cached as with vllm-router, apart from copies of hot prefixes": (
            one.cached_tokens + one.copied_tokens >= peer.cached_tokens + peer.copied_tokens
        ),
        "sooner than with vllm-router": one.mean_seconds < peer.mean_seconds,
    }
    print()
    for goal, met in goals.items():
        print(f"{'Met' if met else 'MISSED'}: {goal}")
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
