"""The Qwen3.5 example in miniature: recurrent states cross to decode, and through the KV pool."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ascend_sandbox.cluster.layout import Settings
from tests.cluster import miniature, served
from tests.cluster.cluster import Cluster, until
from tests.cluster.served import DECODE, EXACT, PREFILL, serving, total
from tests.support import models
from tests.support.marks import extended

pytestmark = extended

NAME, MODEL, CHECKPOINT = "qwen", "qwen3.5", "qwen3.5-moe-w4a8"
# A block of keys and values has to be as large as a layer's state.
BLOCK = 256
# Prefill has room for one long request and little else, so it soon drops what it has cached.
# Decode has room for two short ones, of nine blocks, but not for both to grow to twelve.
BLOCKS = {"prefill": 16, "decode": 24}


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("qwen3-5", Settings(nodes=("A3",))) as running:
        running.install(replicas=1)
        running.provide_models(models.folder())
        yield running


@pytest.fixture(scope="module")
def client(cluster):
    spec = miniature.spec_of("qwen3.5-397b-1p1d", CHECKPOINT)
    for role, blocks in BLOCKS.items():
        spec[role]["args"].append(f"--num-gpu-blocks-override={blocks}")
    with serving(cluster, NAME, spec | {"kvPool": {"memoryGiPerDevice": 1}}) as own:
        yield own


def prompt_of(length, seed=0):
    pick = random.Random(1000 * seed + length)
    return [pick.randrange(3, 512) for _ in range(length)]


def complete(client, prompt, count):
    reply = client.completions.create(
        model=MODEL, prompt=prompt, max_tokens=count, temperature=0, logprobs=0, extra_body=EXACT
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), count)
    return prompt, reply.choices[0].token_ids, reply.choices[0].logprobs.token_logprobs


def assert_right(oracle, completion):
    verdict = oracle.judge(models.folder() / CHECKPOINT, [completion])
    assert verdict.agrees_within_w8a8_rounding, (len(completion[0]), verdict)


def metric(cluster, role, name, *labels):
    (pod,) = cluster.role(NAME, role)
    return total(cluster.metrics(pod, {"prefill": PREFILL, "decode": DECODE}[role]), name, *labels)


def test_prefill_stops_one_token_early_and_decode_goes_on_from_its_state(cluster, client, oracle):
    """A state cannot take the last token twice. One token more than a block ends at its edge."""
    lengths = (1, 2, 41, BLOCK, BLOCK + 1)
    for length in lengths:
        assert_right(oracle, complete(client, prompt_of(length), 6))
    received, computed = served.prompt_tokens(cluster, NAME)
    assert received + computed == sum(lengths) and computed <= len(lengths)
    assert metric(cluster, "decode", "vllm:spec_decode_num_accepted_tokens_total") > 0


def test_a_state_that_prefill_has_dropped_comes_back_from_the_pool(cluster, client, oracle):
    def from_the_pool():
        sources = "vllm:prompt_tokens_by_source_total"
        return metric(cluster, "prefill", sources, "external_kv_transfer")

    shared = prompt_of(2 * BLOCK + 9)
    for prompt in (shared, prompt_of(900, seed=1), prompt_of(900, seed=2)):
        complete(client, prompt, 1)
    assert from_the_pool() == 0
    assert_right(oracle, complete(client, shared + prompt_of(3), 6))
    assert from_the_pool() in (BLOCK, 2 * BLOCK)


def test_a_stream_that_decode_hands_back_goes_on_unchanged(cluster, client):
    def stream(seed, count):
        options = {"max_tokens": count, "temperature": 0, "extra_body": {"ignore_eos": True}}
        prompt = prompt_of(BLOCK - 8, seed)
        return client.completions.create(model=MODEL, prompt=prompt, stream=True, **options)

    def text():
        return "".join(chunk.choices[0].text for chunk in stream(1, 12))

    def is_handed_back():
        (router,) = cluster.role(NAME, "router")
        return cluster.metrics(router, 9000)["ais_router_recomputes_total"] > 0

    alone = text()
    with ThreadPoolExecutor(1) as pool:
        with stream(2, 200) as older:
            next(older)
            crowded = pool.submit(text)
            until(is_handed_back, 120)
        assert crowded.result() == alone
