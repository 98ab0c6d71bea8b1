"""Our router beside vllm-router and a direct call, on scripted engines.

    python -m benchmarks.router [--rounds N] [--earlier CHECKOUT] [--python PROGRAM]

The router under test has one core; the engines and the client share another.
Exits 1 if a goal is missed.
"""

import argparse
import asyncio
import ctypes
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import cast

import orjson
import uvloop

from benchmarks import image_python, router_peer
from benchmarks.router_engine import TOKEN_TEXT
from tests.support.router_pods import free_ports, router_command

DIRECT, OURS, PEER, EARLIER = "direct", "ours", "vllm-router", "earlier"
# By default vllm-router asks every engine for each prompt's tokens. This way it does not.
PLAIN_PEER = "vllm-router, round robin"
MOST_ADDED_LATENCY, MOST_PACED_CPU = 0.8, 1.0
# Two runs of one router differ by about this much.
MOST_CPU_TO_EARLIER = 1.05
CHECKOUT = Path(__file__).parents[1]


@dataclass(frozen=True)
class Load:
    name: str
    clients: int
    requests_each: int
    tokens: int
    stream: bool = True
    step_seconds: float = 0
    stop: tuple[str, ...] = ()
    chunks_a_step: int = 1


WHOLE = Load("unstreamed", clients=1, requests_each=300, tokens=1, stream=False)
SHORT = Load("streamed", clients=1, requests_each=300, tokens=1)
# The router's core is the limit here.
BURSTS = Load("in bursts", 32, 1, tokens=2000, chunks_a_step=16)
# A stop string makes our router replay the stream if it has to move.
BURSTS_WITH_STOP = Load("in bursts, stop string", 32, 1, 2000, stop=("never",), chunks_a_step=16)
# Slow enough for every chunk to be read and written by itself, as with a real engine.
PACED = Load("paced", clients=64, requests_each=1, tokens=60, step_seconds=0.01)
UNPACED = (BURSTS, BURSTS_WITH_STOP)
LOADS = (WHOLE, SHORT, *UNPACED, PACED)


@dataclass(frozen=True)
class Target:
    name: str
    port: int
    pid: int | None = None

    def cpu_seconds(self) -> float:
        if self.pid is None:
            return 0
        # /proc counts in steps of 10 ms, too coarse for one round.
        clock = ctypes.c_int()
        if error := ctypes.CDLL(None).clock_getcpuclockid(self.pid, ctypes.byref(clock)):
            raise OSError(error, f"{self.name} has no CPU clock")
        return time.clock_gettime(clock.value)


@dataclass(frozen=True)
class Sample:
    latency_us: float
    chunks_per_second: float
    cpu_us_per_request: float
    cpu_us_per_chunk: float


class Client(asyncio.Protocol):
    """Only finds the end of a response; checking it waits until the clock has stopped."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._answer: asyncio.Future[bytearray] | None = None

    def ask(self, request: bytes) -> asyncio.Future[bytearray]:
        self._received = bytearray()
        self._size: int | None = None
        self._answer = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._answer

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._size is None and (end := self._received.find(b"\r\n\r\n")) >= 0:
            length = self._received[:end].lower().partition(b"content-length:")[2].split()
            self._size = end + 4 + int(length[0]) if length else -1
        if self._answer and (
            len(self._received) == self._size or self._received.endswith(b"\r\n0\r\n\r\n")
        ):
            self._answer.set_result(self._received)

    def connection_lost(self, error: Exception | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_exception(ConnectionError(f"cut off after {self._received[-200:]!r}"))


def request_for(target: Target, load: Load) -> bytes:
    fields: dict[str, object] = {
        "model": "scripted",
        "messages": [{"role": "user", "content": "word " * 256}],
        "max_tokens": load.tokens,
        "stream": load.stream,
        "stop": load.stop,
        "step_seconds": load.step_seconds,
        "chunks_a_step": load.chunks_a_step,
    }
    if target.name == DIRECT:
        fields["kv_transfer_params"] = {"do_remote_prefill": True}
    body = orjson.dumps(fields)
    return (
        b"POST /v1/chat/completions HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)
    )


def check(target: Target, load: Load, response: bytearray) -> None:
    head, _, body = response.partition(b"\r\n\r\n")
    if b"chunked" in head:
        body = bytearray().join(body.split(b"\r\n")[1::2])
    if not head.startswith(b"HTTP/1.1 200") or body.count(TOKEN_TEXT) != load.tokens:
        sys.exit(f"{target.name} answered wrongly ({load.name}): {head!r} {body[-300:]!r}")


async def measure(target: Target, load: Load) -> Sample:
    loop, request = asyncio.get_running_loop(), request_for(target, load)
    latencies: list[float] = []
    responses: list[bytearray] = []

    async def keep_asking(client: Client) -> None:
        for _ in range(load.requests_each):
            asked = time.perf_counter()
            responses.append(await client.ask(request))
            latencies.append(time.perf_counter() - asked)
        client.transport.close()

    clients = [
        (await loop.create_connection(Client, "127.0.0.1", target.port))[1]
        for _ in range(load.clients)
    ]
    cpu_before, began = target.cpu_seconds(), time.perf_counter()
    await asyncio.wait_for(asyncio.gather(*map(keep_asking, clients)), 30)
    wall, cpu = time.perf_counter() - began, target.cpu_seconds() - cpu_before
    for response in responses:
        check(target, load, response)
    chunks = len(responses) * load.tokens
    return Sample(
        latency_us=median(latencies) * 1e6,
        chunks_per_second=chunks / wall,
        cpu_us_per_request=cpu / len(responses) * 1e6,
        cpu_us_per_chunk=cpu / chunks * 1e6,
    )


async def wait_until_serving(target: Target) -> None:
    deadline = time.monotonic() + 30
    while True:
        try:
            await measure(target, Load("first", clients=1, requests_each=1, tokens=1))
            return
        except ConnectionRefusedError:
            if time.monotonic() > deadline:
                sys.exit(f"{target.name} did not start within 30 s; its output is above.")
            await asyncio.sleep(0.2)


Samples = dict[tuple[Load, str], list[Sample]]


async def run_rounds(targets: list[Target], rounds: int) -> Samples:
    for target in targets:
        await wait_until_serving(target)
        await measure(target, SHORT)
    samples: Samples = defaultdict(list)
    for turn in range(rounds):
        first = turn % len(targets)
        for load in LOADS:
            for target in targets[first:] + targets[:first]:
                samples[load, target.name].append(await measure(target, load))
    return samples


def report(samples: Samples) -> bool:
    """Print medians over the rounds, and say whether the goals are met."""

    def row(title: str, load: Load, figure: str, above_direct: bool = False) -> float:
        names = DIRECT, OURS, PEER, PLAIN_PEER
        direct, *routers = ([getattr(s, figure) for s in samples[load, name]] for name in names)
        if above_direct:
            routers = [[a - b for a, b in zip(each, direct, strict=True)] for each in routers]
        ours, *peers = routers
        ratios = [[a / b for a, b in zip(ours, peer, strict=True)] for peer in peers]
        cells = [f"{median(each):,.1f}" if any(each) else "" for each in (direct, *routers)]
        cells += [f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in ratios]
        print(f"| {title}, {load.name} | {' | '.join(cells)} |")
        return float(median(ratios[0]))

    peer = f"vllm-router {router_peer.VERSION}"
    print(f"| | Direct | Ours | {peer} | Its round robin | Ratio (range) | To round robin |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    latency = [
        row("Latency added to direct (µs)", load, "latency_us", True) for load in (WHOLE, SHORT)
    ]
    for load in UNPACED:
        row("Chunks a second", load, "chunks_per_second")
    for load in (WHOLE, SHORT):
        row("CPU per request (µs)", load, "cpu_us_per_request")
    for load in UNPACED:
        row("CPU per chunk (µs)", load, "cpu_us_per_chunk")
    paced = row("CPU per chunk (µs)", PACED, "cpu_us_per_chunk")
    goals = {
        f"added latency at most {MOST_ADDED_LATENCY} times vllm-router's": (
            max(latency) <= MOST_ADDED_LATENCY
        ),
        f"CPU per paced chunk at most {MOST_PACED_CPU} times vllm-router's": paced
        <= MOST_PACED_CPU,
    }
    for load in LOADS if (PACED, EARLIER) in samples else ():
        rounds = zip(samples[load, OURS], samples[load, EARLIER], strict=True)
        ratio = median(ours.cpu_us_per_request / old.cpu_us_per_request for ours, old in rounds)
        print(f"| CPU to the earlier router's, {load.name} | | | | | {ratio:.2f} | |")
        goals[f"no more CPU than earlier, {load.name}"] = ratio <= MOST_CPU_TO_EARLIER
    print()
    for goal, met in goals.items():
        print(f"{'Met' if met else 'MISSED'}: {goal}")
    return all(goals.values())


@contextmanager
def running(command: list[str], core: int, checkout: Path = CHECKOUT) -> Iterator[int]:
    """Run a process on one core, and give its id. The access log is written, but not kept."""
    process = subprocess.Popen(
        command,
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout / "runtime")},
        stdout=subprocess.DEVNULL,
        preexec_fn=lambda: os.sched_setaffinity(0, {core}),
    )
    try:
        yield process.pid
    finally:
        process.kill()
        process.wait()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, choices=range(1, 100), metavar="1..99")
    parser.add_argument("--earlier", type=Path, help="a checkout whose router runs as well")
    parser.add_argument("--python", help="runs our routers, in place of one like the image's")
    arguments = parser.parse_args()
    rounds, python = arguments.rounds, arguments.python or image_python.program()
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This benchmark needs two cores.")
    load_core, router_core = cores[:2]
    prefill, decode, ours, admin, peer, peer_metrics, old, old_admin, *plain = free_ports(10)
    pods = [
        {"instance": "prefill-0", "ports": [prefill]},
        {"instance": "decode-0", "ports": [decode]},
    ]
    routers = {
        (OURS, ours): router_command(python, pods, ours, admin),
        (PEER, peer): router_peer.command([prefill], decode, peer, peer_metrics),
        (PLAIN_PEER, plain[0]): [
            *router_peer.command([prefill], decode, *plain),
            "--policy=round_robin",
        ],
    }
    os.sched_setaffinity(0, {load_core})
    with ExitStack() as stack:
        engines = [sys.executable, "-m", "benchmarks.router_engine", str(prefill), str(decode)]
        stack.enter_context(running(engines, load_core))
        targets = [Target(DIRECT, decode)]
        uvloop.run(wait_until_serving(targets[0]))
        for (name, port), command in routers.items():
            targets.append(Target(name, port, stack.enter_context(running(command, router_core))))
        if arguments.earlier:
            command = router_command(python, pods, old, old_admin)
            pid = stack.enter_context(running(command, router_core, arguments.earlier.resolve()))
            targets.append(Target(EARLIER, old, pid))
        samples = uvloop.run(run_rounds(targets, rounds))
    print(f"{rounds} rounds; load average {os.getloadavg()[0]:.1f} on {len(cores)} cores\n")
    return 0 if report(samples) else 1


if __name__ == "__main__":
    sys.exit(main())
