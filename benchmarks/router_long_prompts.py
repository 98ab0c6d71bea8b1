"""The router's memory under a burst of 1 MB prompts, and how long they pause another stream.

    python -m benchmarks.router_long_prompts

The other stream has engines and a client of its own, so that only the router can delay it.
Exits 1 if a goal is missed.
"""

import asyncio
import os
import socket
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import orjson
import uvloop

from benchmarks.router import OURS, Client, Load, Target, check, running, wait_until_serving
from tests.support.router_pods import free_ports, router_command

STREAMS, PROMPT_BYTES = 250, 1_000_000
# Each lasts long enough for all to be open at once.
LONG = Load("long prompts", STREAMS, 1, tokens=12, step_seconds=1)
MOST_MEMORY, MOST_KEPT, LONGEST_PAUSE_MS = 2.0, 0.1, 100


def request_for(model: str, words: int, tokens: int, step_seconds: float) -> bytes:
    messages = [{"role": "user", "content": "word " * words}]
    fields = {"model": model, "messages": messages, "max_tokens": tokens, "stream": True}
    body = orjson.dumps(fields | {"step_seconds": step_seconds})
    head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    return head % len(body) + body


def resident_bytes(router: Target, field: str) -> int:
    status = Path(f"/proc/{router.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def longest_pauses(router: Target) -> tuple[float, float]:
    """The longest time between two chunks of a stream, and the most router CPU between two."""
    wall = cpu = 0.0
    with socket.create_connection(("127.0.0.1", router.port)) as client:
        client.sendall(request_for("other", 256, tokens=2000, step_seconds=0.005))
        data = client.recv(65536)
        before = time.monotonic(), router.cpu_seconds()
        while b"[DONE]" not in data:
            if not (data := client.recv(65536)):
                raise ConnectionError("the other stream was cut off")
            now = time.monotonic(), router.cpu_seconds()
            wall, cpu, before = max(wall, now[0] - before[0]), max(cpu, now[1] - before[1]), now
    return wall * 1000, cpu * 1000


async def burst(router: Target) -> None:
    loop = asyncio.get_running_loop()
    request = request_for("long", PROMPT_BYTES // 5, LONG.tokens, LONG.step_seconds)
    clients = [
        (await loop.create_connection(Client, "127.0.0.1", router.port))[1] for _ in range(STREAMS)
    ]
    for response in await asyncio.gather(*(client.ask(request) for client in clients)):
        check(router, LONG, response)


def main() -> int:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        sys.exit("This benchmark needs two cores.")
    os.sched_setaffinity(0, {cores[0]})
    port, admin, *engine_ports = free_ports(6)
    pods = []
    with ExitStack() as stack:
        for number, model in enumerate(("long", "other")):
            ports = engine_ports[2 * number : 2 * number + 2]
            engines = [sys.executable, "-m", "benchmarks.router_engine", *map(str, ports)]
            stack.enter_context(running(engines, cores[0]))
            uvloop.run(wait_until_serving(Target("direct", ports[1])))
            # An adapter's name steers each kind of request to its own pair.
            own = {"pairing": model, "traits": orjson.dumps({"adapters": [model]}).decode()}
            pods += [
                {"instance": f"{role}-{number}", "ports": [engine_port], **own}
                for role, engine_port in zip(("prefill", "decode"), ports, strict=True)
            ]
        command = router_command(sys.executable, pods, port, admin)
        router = Target(OURS, port, stack.enter_context(running(command, cores[1])))
        uvloop.run(wait_until_serving(router))
        idle, cpu_before = resident_bytes(router, "VmRSS"), router.cpu_seconds()
        with ProcessPoolExecutor(1) as pool:
            pauses = pool.submit(longest_pauses, router)
            time.sleep(0.5)
            uvloop.run(burst(router))
            wall_ms, cpu_ms = pauses.result()
        time.sleep(3)
        peak, kept = (
            (resident_bytes(router, field) - idle) / (STREAMS * PROMPT_BYTES)
            for field in ("VmHWM", "VmRSS")
        )
        cpu_each = (router.cpu_seconds() - cpu_before) / STREAMS * 1000
    print(f"Idle: {idle / 2**20:.0f} MiB. CPU per long stream: {cpu_each:.1f} ms.")
    print(f"Most router CPU between two chunks of the other stream: {cpu_ms:.0f} ms.")
    print(f"Load average {os.getloadavg()[0]:.1f} on {len(cores)} cores\n")
    goals = {
        f"peak memory {peak:.2f} times the bodies (at most {MOST_MEMORY})": peak <= MOST_MEMORY,
        f"kept afterwards {kept:.2f} times (at most {MOST_KEPT})": kept <= MOST_KEPT,
        f"longest pause {wall_ms:.0f} ms (under {LONGEST_PAUSE_MS})": wall_ms < LONGEST_PAUSE_MS,
    }
    for goal, met in goals.items():
        print(f"{'Met' if met else 'MISSED'}: {goal}")
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
