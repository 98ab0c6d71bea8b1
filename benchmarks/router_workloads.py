"""Seeded workloads in the form of a trace, for eight ranks that compute 6,000 tokens a second."""

import math
import random
from collections.abc import Callable, Iterator
from itertools import count, islice

from ascend_operator.cli.commands.bench.trace import BLOCK_TOKENS, TracedRequest

# Yields each prompt as the ids of its blocks, and takes new ids from the counter.
Prompts = Callable[[random.Random, Iterator[int]], Iterator[list[int]]]


def _conversations(dice: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
    """400 at a time, each of three turns on average."""
    histories: list[list[int]] = [[] for _ in range(400)]
    while True:
        history = dice.choice(histories)
        if dice.random() < 1 / 3:
            history.clear()
        median_blocks = 3 if history else 10
        history += islice(ids, min(math.ceil(median_blocks * dice.lognormvariate(0, 0.8)), 100))
        yield history


def _system_prompts(dice: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
    """600 of them, which no one cache holds, of which a few are very popular."""
    shared = [list(islice(ids, dice.randint(8, 40))) for _ in range(600)]
    weights = [1 / place for place in range(1, len(shared) + 1)]
    while True:
        yield [*dice.choices(shared, weights)[0], *islice(ids, dice.randint(1, 6))]


def _hot_prefix(dice: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
    """One prefix of 20,000 tokens in nine requests of ten."""
    hot = list(islice(ids, 40))
    while True:
        yield [*(hot if dice.random() < 0.9 else ()), *islice(ids, dice.randint(1, 8))]


def _agents(dice: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
    """150 at a time, with one system prompt of 15,000 tokens, and 30 turns on average."""
    system = list(islice(ids, 30))
    histories: list[list[int]] = [[] for _ in range(150)]
    while True:
        history = dice.choice(histories)
        if not history or dice.random() < 1 / 30 or len(history) > 250:
            history[:] = [*system, *islice(ids, dice.randint(2, 20))]
        history += islice(ids, min(math.ceil(2 * dice.lognormvariate(0, 1)), 60))
        yield history


def _documents(dice: random.Random, ids: Iterator[int]) -> Iterator[list[int]]:
    """150 at a time, of up to 195,000 tokens, with four short questions on each on average."""
    documents: list[list[int]] = [[] for _ in range(150)]
    while True:
        document = dice.choice(documents)
        if not document or dice.random() < 1 / 4:
            document[:] = islice(ids, min(math.ceil(50 * dice.lognormvariate(0, 1)), 380))
        yield [*document, next(ids)]


# Each with its requests a second.
WORKLOADS: dict[str, tuple[Prompts, float]] = {
    "conversations": (_conversations, 5),
    "system-prompts": (_system_prompts, 7),
    "hot-prefix": (_hot_prefix, 12),
    # So few that hardly any waits, and load alone would not spread them.
    "agents": (_agents, 1),
    "documents": (_documents, 2.5),
}


def generate(name: str, requests: int, seed: int = 1) -> list[TracedRequest]:
    (prompts, rate), dice = WORKLOADS[name], random.Random(seed)
    made, milliseconds = [], 0.0
    for blocks in islice(prompts(dice, count()), requests):
        milliseconds += 1000 * dice.expovariate(rate)
        length = len(blocks) * BLOCK_TOKENS
        made.append(
            TracedRequest(
                timestamp=milliseconds, input_length=length, output_length=1, hash_ids=blocks
            )
        )
    return made
