"""Prompt tokens computed with and without a KV pool: `python -m benchmarks.kv_pool`.

Chats of several turns go to two real instances in turn, as when a balancer knows nothing of
prefixes. Local prefix caching is on. It exits with 1 if the goal is missed.
"""

import contextlib
import random
import sys
from typing import Any

import openai

from ascend_sandbox.cluster.layout import Settings
from tests.cluster.cluster import Cluster
from tests.cluster.served import DECODE, EXACT, engine_client, serving, total
from tests.support import models

CHATS, TURNS, SYSTEM_TOKENS, QUESTION_TOKENS, ANSWER_TOKENS = 4, 5, 260, 130, 8
BLOCK, MOST_OF_LEAST = 128, 1.1


def least(prompts: list[list[int]]) -> int:
    """The tokens that lie beyond the whole blocks of earlier prompts."""
    seen: set[tuple[int, ...]] = set()
    computed = 0
    for prompt in prompts:
        prefixes = [tuple(prompt[:end]) for end in range(BLOCK, len(prompt) + 1, BLOCK)]
        computed += len(prompt) - BLOCK * len(seen.intersection(prefixes))
        seen.update(prefixes)
    return computed


def chat(clients: list[openai.OpenAI], name: str) -> list[list[int]]:
    """Hold the chats, and return every prompt."""
    pick, prompts = random.Random(0), []

    def words(count: int) -> list[int]:
        return [pick.randrange(3, 512) for _ in range(count)]

    system = words(SYSTEM_TOKENS)
    histories = [list(system) for _ in range(CHATS)]
    for turn in range(TURNS):
        for number, history in enumerate(histories):
            history += words(QUESTION_TOKENS)
            prompts.append(list(history))
            answer: Any = clients[(turn + number) % 2].completions.create(
                model=name,
                prompt=history,
                max_tokens=ANSWER_TOKENS,
                temperature=0,
                extra_body=EXACT,
            )
            history += answer.choices[0].token_ids
    return prompts


def measure(cluster: Cluster, name: str, **more: object) -> tuple[float, list[list[int]]]:
    model = {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 1024}
    decode = {"replicas": 2, "graphMode": "Eager", "args": ["--max-num-seqs=2"]}
    with contextlib.ExitStack() as held:
        spec = {"accelerator": "A2", "model": model, "decode": decode, **more}
        held.enter_context(serving(cluster, name, spec))
        pods = cluster.role(name, "decode")
        clients = [held.enter_context(engine_client(cluster, pod, DECODE)) for pod in pods]
        prompts, sources = chat(clients, name), "vllm:prompt_tokens_by_source_total"
        metrics = (cluster.metrics(pod, DECODE) for pod in pods)
        return sum(total(each, sources, "local_compute") for each in metrics), prompts


def main() -> int:
    with Cluster.running("pool-benchmark", Settings(nodes=("A2",))) as cluster:
        cluster.install(replicas=1)
        cluster.provide_models(models.folder())
        alone, _ = measure(cluster, "alone")
        pooled, prompts = measure(cluster, "pooled", kvPool={"memoryGiPerDevice": 1})
    fewest = least(prompts)
    print("| Prompt tokens | Count | Of the least |\n|---|--:|--:|")
    for title, count in (
        ("Sent", sum(map(len, prompts))),
        ("Computed without a pool", alone),
        ("Computed with a pool", pooled),
        ("The least that whole blocks allow", fewest),
    ):
        print(f"| {title} | {count:,.0f} | {count / fewest:.2f} |")
    return int(pooled > MOST_OF_LEAST * fewest)


if __name__ == "__main__":
    sys.exit(main())
