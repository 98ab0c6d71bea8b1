"""Our gateway beside LiteLLM's proxy, under a flood, and with many tenants, on a scripted engine.

    python -m benchmarks.gateway [--rounds N] [--parts speed flood memory]

The proxy under test has one core; the engine and the client share another.
Exits 1 if a goal is missed.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import aiohttp
import orjson
import psutil
import uvloop

from ascend_runtime.gateway.config import Config, ServiceConfig, SideConfig, TenantConfig
from ascend_runtime.gateway.limits.counts import WINDOW_SECONDS
from benchmarks import gateway_peer
from benchmarks.gateway_engine import TOKEN_TEXT
from benchmarks.router import Client, Target, running
from tests.support.gateway_process import gateway_command, write_keys
from tests.support.router_pods import free_ports, router_command
from tests.support.valkey import Valkey

DIRECT, OURS, SHARED, PEER = "direct", "ours", "ours with Valkey", "LiteLLM"
MOST_OF_PEER, MOST_SLOWDOWN, MOST_GROWTH = 0.2, 2, 1.05
SLOTS = 32
# LiteLLM asks that its key begin so.
KEY = "sk-benchmark"
# Every limit is checked, and none is reached.
LIMITS = {"requests_per_minute": 10**8, "tokens_per_minute": 10**9, "concurrent_requests": 10**5}
# By name: clients, requests of each, and the request's fields.
LOADS: dict[str, tuple[int, int, dict[str, Any]]] = {
    "unstreamed": (1, 60, {"max_tokens": 1}),
    "streamed": (1, 60, {"max_tokens": 1, "stream": True}),
    # Slow enough for both proxies to read and write every chunk by itself.
    "paced": (8, 1, {"max_tokens": 100, "stream": True, "step_seconds": 0.02}),
}
Goals = dict[str, bool]


def chat(**fields: Any) -> dict[str, Any]:
    return {"model": "scripted", "messages": [{"role": "user", "content": "word " * 256}], **fields}


def request_of(body: dict[str, Any], key: str = KEY) -> bytes:
    sent = orjson.dumps(body)
    return (
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer %b\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
    ) % (key.encode(), len(sent), sent)


async def ask_all(target: Target, requests: list[list[bytes]], tokens: int) -> list[float]:
    """Send each list on a connection of its own, check the answers, and return the latencies."""

    async def ask(own: list[bytes]) -> list[float]:
        _, client = await asyncio.get_running_loop().create_connection(
            Client, "127.0.0.1", target.port
        )
        latencies = []
        for request in own:
            began = time.perf_counter()
            answer = await client.ask(request)
            latencies.append(time.perf_counter() - began)
            if not answer.startswith(b"HTTP/1.1 200") or answer.count(TOKEN_TEXT) != tokens:
                sys.exit(f"{target.name} answered wrongly: {answer[:100]!r} {answer[-400:]!r}")
        client.transport.close()
        return latencies

    return [seconds for own in await asyncio.gather(*map(ask, requests)) for seconds in own]


async def wait_until_serving(target: Target, key: str = KEY) -> None:
    async with asyncio.timeout(180):
        while True:
            try:
                await ask_all(target, [[request_of(chat(max_tokens=1), key)] * 20], 1)
                return
            except ConnectionRefusedError:
                await asyncio.sleep(0.2)


class Bench(ExitStack):
    """Starts processes, and ends them all."""

    def __init__(self, load_core: int, proxy_core: int) -> None:
        super().__init__()
        self.load_core, self.proxy_core = load_core, proxy_core

    def folder(self) -> Path:
        return Path(self.enter_context(tempfile.TemporaryDirectory()))

    def start(self, name: str, port: int, command: list[str], core: int, key: str = KEY) -> Target:
        target = Target(name, port, self.enter_context(running(command, core)))
        uvloop.run(wait_until_serving(target, key))
        return target

    def engine(self, slots: int) -> Target:
        (port,) = free_ports(1)
        command = [sys.executable, "-m", "benchmarks.gateway_engine", str(port), str(slots)]
        return self.start(DIRECT, port, command, self.load_core)

    def gateway(
        self, name: str, service: ServiceConfig, tenants: int, models: int, *flags: str
    ) -> Target:
        """Its tenants are numbered. The first has `KEY`, and the first model is `scripted`."""
        names = ["scripted", *map(str, range(1, models))]
        config = Config(
            {f"ns/{model}": service for model in names},
            {model: (SideConfig(f"ns/{model}", "scripted"),) for model in names},
            {str(number): TenantConfig(str(number), None, **LIMITS) for number in range(tenants)},
        )
        folder, (port, admin_port) = self.folder(), free_ports(2)
        write_keys(folder, config.tenants)
        (folder / "0").write_text(f"{KEY}\nkey-of-0")
        command = gateway_command(folder, config, port, admin_port, *flags)
        return self.start(name, port, command, self.proxy_core)


async def compare(targets: list[Target], rounds: int) -> Goals:
    figures: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for turn in range(rounds):
        first = turn % len(targets)
        for load, (clients, each, fields) in LOADS.items():
            for target in targets[first:] + targets[:first]:
                requests, cpu = (
                    [[request_of(chat(**fields))] * each] * clients,
                    target.cpu_seconds(),
                )
                latencies = await ask_all(target, requests, fields["max_tokens"])
                chunks = len(latencies) * fields["max_tokens"]
                figures["cpu", load, target.name].append((target.cpu_seconds() - cpu) / chunks)
                figures["latency", load, target.name].append(median(latencies))

    def row(title: str, figure: str, load: str) -> float:
        direct = figures[figure, load, DIRECT] if figure == "latency" else [0.0] * rounds
        ours, shared, peer = (
            [a - b for a, b in zip(figures[figure, load, name], direct, strict=True)]
            for name in (OURS, SHARED, PEER)
        )
        ratios = [a / b for a, b in zip(ours, peer, strict=True)]
        cells = " | ".join(f"{median(each) * 1e6:,.0f}" for each in (ours, shared, peer))
        print(
            f"| {title} | {cells} | {median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f}) |"
        )
        return median(ratios)

    print(f"| µs | Ours | With Valkey | LiteLLM {gateway_peer.VERSION} | Ours to LiteLLM (range) |")
    print("|---|--:|--:|--:|--:|")
    added = [row(f"Added latency, {load}", "latency", load) for load in ("unstreamed", "streamed")]
    for load in ("unstreamed", "streamed"):
        row(f"CPU for a request, {load}", "cpu", load)
    paced = row("CPU for a paced chunk", "cpu", "paced")
    return {
        f"added latency at most {MOST_OF_PEER} of LiteLLM's": max(added) <= MOST_OF_PEER,
        f"CPU for a paced chunk at most {MOST_OF_PEER} of LiteLLM's": paced <= MOST_OF_PEER,
    }


def speed(bench: Bench, rounds: int) -> Goals:
    engine, valkey = bench.engine(SLOTS), bench.enter_context(Valkey())
    service, (port,) = ServiceConfig("127.0.0.1", engine.port), free_ports(1)
    peer = gateway_peer.command(bench.folder(), engine.port, port, KEY)
    targets = [
        engine,
        bench.gateway(OURS, service, 2, 1),
        bench.gateway(SHARED, service, 2, 1, f"--counters={valkey.address}"),
        bench.start(PEER, port, peer, bench.proxy_core),
    ]
    return uvloop.run(compare(targets, rounds))


async def first_tokens(target: Target, flooders: int, count: int) -> list[float]:
    """The times to first token of one tenant's chats, while another keeps requests under way."""
    url = f"http://127.0.0.1:{target.port}/v1/chat/completions"
    pace = {"prompt_seconds": 0.05, "step_seconds": 0.02, "stream": True}
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), raise_for_status=True
    ) as http:

        async def first_token(key: str, tokens: int) -> float:
            began, headers = time.perf_counter(), {"Authorization": f"Bearer {key}"}
            async with http.post(url, json=chat(max_tokens=tokens, **pace), headers=headers) as got:
                await got.content.readuntil(TOKEN_TEXT)
                seconds = time.perf_counter() - began
                await got.read()
            return seconds

        async def keep_asking(number: int) -> None:
            while True:
                await first_token("key-of-1", 30 + number % 40)

        async with asyncio.TaskGroup() as tasks:
            flooding = [tasks.create_task(keep_asking(number)) for number in range(flooders)]
            await asyncio.sleep(1)
            times = [await first_token(KEY, 5) for _ in range(count)]
            for task in flooding:
                task.cancel()
    return times


def flood(bench: Bench, _rounds: int) -> Goals:
    engine, (port, admin_port) = bench.engine(SLOTS), free_ports(2)
    pods = [{"instance": "decode-0", "ports": [engine.port], "pairing": None}]
    command = router_command(sys.executable, pods, port, admin_port)
    router = bench.start("router", port, command, bench.proxy_core)
    gateway = bench.gateway(OURS, ServiceConfig("127.0.0.1", port, capacity=SLOTS), 2, 1)
    quiet, flooded = (uvloop.run(first_tokens(gateway, count, 40)) for count in (0, 200))
    unshared = uvloop.run(first_tokens(router, 200, 2))
    print("| First token, ms | Median | 90th percentile |\n|---|--:|--:|")
    for title, times in (("Quiet", quiet), ("In a flood", flooded)):
        print(f"| {title} | {median(times) * 1e3:.0f} | {quantiles(times, n=10)[-1] * 1e3:.0f} |")
    print(f"| In a flood, with no gateway | {median(unshared) * 1e3:.0f} | |")
    is_met = quantiles(flooded, n=10)[-1] <= MOST_SLOWDOWN * median(quiet)
    return {f"first token in a flood within {MOST_SLOWDOWN} times the quiet one": is_met}


def memory(bench: Bench, _rounds: int) -> Goals:
    """Each of 1,000 tenants uses 5 of 200 models."""
    service = ServiceConfig("127.0.0.1", bench.engine(SLOTS).port)
    small, large = (bench.gateway(OURS, service, *size) for size in ((2, 1), (1000, 200)))
    requests = [
        request_of(chat(max_tokens=1, model=str(1 + (tenant + 40 * n) % 199)), f"key-of-{tenant}")
        for n in range(5)
        for tenant in range(1000)
    ]

    def mebibytes(target: Target) -> float:
        return psutil.Process(target.pid).memory_info().rss / 2**20

    print(f"| Memory | MiB |\n|---|--:|\n| 2 tenants, 1 model | {mebibytes(small):.0f} |")
    print(f"| 1,000 tenants, 200 models | {mebibytes(large):.0f} |")
    sizes, sent, began = [], 0, time.monotonic()
    # The limits keep a count for each second of their window, so the first window fills them.
    for windows in (1, 3):
        while time.monotonic() < began + windows * WINDOW_SECONDS:
            uvloop.run(ask_all(large, [requests[start::8] for start in range(8)], 1))
            sent += len(requests)
        sizes.append(mebibytes(large))
        print(f"| After {windows * WINDOW_SECONDS} s and {sent:,} requests | {sizes[-1]:.0f} |")
    return {"memory stays flat": sizes[1] <= MOST_GROWTH * sizes[0]}


def main() -> int:
    parts = {part.__name__: part for part in (speed, flood, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, choices=range(1, 100), metavar="1..99")
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    arguments, cores = parser.parse_args(), sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This benchmark needs two cores.")
    os.sched_setaffinity(0, cores[:1])
    goals: Goals = {}
    for name in arguments.parts:
        with Bench(*cores[:2]) as bench:
            goals |= parts[name](bench, arguments.rounds)
        print(f"\nLoad average {os.getloadavg()[0]:.1f} on {len(cores)} cores\n")
    for goal, met in goals.items():
        print(f"{'Met' if met else 'MISSED'}: {goal}")
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
