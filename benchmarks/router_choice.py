"""What choosing among 256 ranks adds to a request of 100,000 tokens, and the index's memory.

    python -m benchmarks.router_choice

Choosing is hashing the prompt, finding the cheapest rank and noting the prompt there. It is timed
in this process with a full index, and the rest of a request in a router that has one rank.
Exits 1 if a goal is missed.
"""

import asyncio
import os
import random
import sys
import time
import tracemalloc
from contextlib import ExitStack
from statistics import median

import uvloop

from ascend_runtime.router.fleet.balancer import MOST_BLOCKS, Balancer
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.protocol.prefix import prefix_of
from benchmarks.router import OURS, Client, Load, Target, check, running, wait_until_serving
from benchmarks.router_long_prompts import request_for
from tests.support.router_pods import by_uid, free_ports, pod, router_command

RANKS, PROMPT_BYTES, ROUNDS, REQUESTS = 256, 400_000, 9, 50
MOST_RATIO, MOST_INDEX_MIB = 2.0, 96
# Every rank has this much of each prompt, so that none is ruled out at its first block.
SYSTEM_PROMPT = b"s" * 20_000


class Chooser:
    def __init__(self, ranks: int) -> None:
        self.fleet, self._dice = Fleet(), random.Random(1)
        ports = range(1, ranks + 1)
        self.fleet.update(by_uid([pod("prefill-0", ports), pod("decode-0", ports)]))
        self._balancer = Balancer(self.fleet)

    def _prompt(self) -> bytes:
        return (SYSTEM_PROMPT + self._dice.randbytes(8)).ljust(PROMPT_BYTES)

    def fill(self) -> None:
        """Twice over, since a table that has dropped entries is at its largest."""
        ranks = self.fleet.taking_prompts
        hashes = prefix_of(self._prompt()).hashes
        for turn in range(2 * MOST_BLOCKS // len(hashes) * len(ranks) // RANKS):
            self._balancer.remember(ranks[turn % len(ranks)], prefix_of(self._prompt()).hashes)

    def seconds_for_each(self) -> float:
        spent = 0.0
        for _ in range(REQUESTS):
            prompt, began = self._prompt(), time.process_time()
            for claim in filter(None, self._balancer.claim_path(prefix_of(prompt), ()) or ()):
                claim.release()
            spent += time.process_time() - began
        return spent / REQUESTS


async def seconds_for_each_request(router: Target) -> float:
    _, client = await asyncio.get_running_loop().create_connection(Client, "127.0.0.1", router.port)
    request, before = request_for("long", PROMPT_BYTES // 5, 1, 0), router.cpu_seconds()
    for _ in range(REQUESTS):
        check(router, Load("long prompt", 1, 1, tokens=1), await client.ask(request))
    client.transport.close()
    return (router.cpu_seconds() - before) / REQUESTS


def main() -> int:
    one, many = Chooser(1), Chooser(RANKS)
    tracemalloc.start()
    many.fill()
    index_mib = tracemalloc.get_traced_memory()[0] / 2**20
    tracemalloc.stop()
    one.fill()
    prefill, decode, port, admin = free_ports(4)
    pods = [
        {"instance": "prefill-0", "ports": [prefill]},
        {"instance": "decode-0", "ports": [decode]},
    ]
    core, rests, choices = max(os.sched_getaffinity(0)), [], []
    with ExitStack() as stack:
        engines = [sys.executable, "-m", "benchmarks.router_engine", str(prefill), str(decode)]
        stack.enter_context(running(engines, core))
        uvloop.run(wait_until_serving(Target("direct", decode)))
        command = router_command(sys.executable, pods, port, admin)
        router = Target(OURS, port, stack.enter_context(running(command, core)))
        uvloop.run(wait_until_serving(router))
        for _ in range(ROUNDS):
            rests.append(uvloop.run(seconds_for_each_request(router)) - one.seconds_for_each())
            choices.append(many.seconds_for_each())
    ratio = median(1 + choice / rest for choice, rest in zip(choices, rests, strict=True))
    blocks = sum(len(rank.cache) for rank in many.fleet.taking_prompts)
    print(f"CPU to choose: {median(choices) * 1e6:.0f} µs. The rest: {median(rests) * 1e6:.0f} µs.")
    print(f"Load average {os.getloadavg()[0]:.1f}\n")
    goals = {
        f"a request takes {ratio:.2f} times the CPU (at most {MOST_RATIO})": ratio <= MOST_RATIO,
        f"{blocks} blocks take {index_mib:.0f} MiB (at most {MOST_INDEX_MIB})": (
            index_mib <= MOST_INDEX_MIB
        ),
    }
    for goal, met in goals.items():
        print(f"{'Met' if met else 'MISSED'}: {goal}")
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
