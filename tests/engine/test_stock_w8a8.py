"""Stock engines on the branches that the published recipes take: W8A8, MC2 and MTP, on an A3."""

import random

import pytest

from tests.engine import stock
from tests.engine.instance import Request
from tests.support import models
from tests.support.marks import extended

DEEPSEEK, QWEN = models.folder() / "deepseek-v3-w8a8", models.folder() / "qwen3-moe-w8a8"
W8A8 = {
    "quantization": "ascend",
    "dtype": "bfloat16",
    "enable_prefix_caching": False,
    "disable_log_stats": False,
    "max_num_seqs": 4,
}
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
MC2 = {"npu_moe_distribute_dispatch_v2", "npu_moe_distribute_combine_v2"}
ALL_TO_ALL = {"npu_moe_token_permute"}


def mtp(tokens):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": tokens}}


def workload():
    pick = random.Random(1)
    prompts = [[pick.randrange(3, 512) for _ in range(length)] for length in (5, 41, 12, 120)]
    return [Request(prompt, 20, rank=i % 2) for i, prompt in enumerate(prompts)]


REQUESTS = workload()


def generate(engine):
    results = engine.generate(REQUESTS)
    assert not any(result.error for result in results), engine.first_error()
    return results


def judge(oracle, results, model=DEEPSEEK):
    pairs = zip(REQUESTS, results, strict=True)
    verdict = oracle.judge(model, [(q.prompt, r.tokens, r.logprobs) for q, r in pairs])
    print(verdict)
    return verdict


def check_drafts(engine, oracle, results, speculative_tokens, model=DEEPSEEK):
    steps = [
        accepted
        for request, result in zip(REQUESTS, results, strict=True)
        for accepted in oracle.accepted_drafts(
            model, request.prompt, result.tokens, speculative_tokens
        )
    ]
    expected = [sum(n > position for n in steps) for position in range(speculative_tokens)]
    accepted = engine.call("accepted_drafts")
    print(accepted, expected)
    # The MTP layer has near ties too.
    assert accepted == pytest.approx(expected, abs=2)
    assert expected[0] > 10 and min(accepted) > 0


@pytest.fixture(scope="module")
def plain():
    """One engine's results: as loaded, and with each planted fault."""
    with stock.start(DEEPSEEK, **W8A8) as engine:
        results = {"sound": generate(engine.wait_until_started())}
        for ending in ("quant_bias", "deq_scale", "w2_weight_scale"):
            engine.rpc("reverse_weights", ending)
            results[ending] = generate(engine)
            engine.rpc("reverse_weights", ending)
    return results


def test_tokens_agree_with_the_fake_quantised_model(plain, oracle):
    assert judge(oracle, plain["sound"]).agrees_within_w8a8_rounding


@pytest.mark.parametrize("fault", ["quant_bias", "deq_scale", "w2_weight_scale"])
def test_a_wrong_bias_or_scale_does_not(plain, oracle, fault):
    assert not judge(oracle, plain[fault]).agrees_within_w8a8_rounding


@pytest.mark.parametrize(
    ("tokens", "options"),
    [
        pytest.param(1, {}, id="1-eager", marks=extended),
        pytest.param(3, GRAPHS, id="3-graphs"),
    ],
)
def test_mtp_equals_plain_greedy_and_accepts_the_oracles_drafts(plain, oracle, tokens, options):
    with stock.start(DEEPSEEK, **W8A8, **mtp(tokens), **options) as engine:
        results = generate(engine.wait_until_started())
        assert results == plain["sound"]
        check_drafts(engine, oracle, results, tokens)
        (counts,) = engine.rpc("take_graph_counts")
        assert (counts.get("replays", 0) > 10) == ("compilation_config" in options)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor_parallel_size": 2}, id="TP2", marks=extended),
        pytest.param({"data_parallel_size": 2} | GRAPHS, id="DP2-graphs", marks=extended),
    ],
)
def test_expert_parallelism_takes_mc2_for_decode_and_all_to_all_for_prefill(oracle, layout):
    with stock.start(DEEPSEEK, enable_expert_parallel=True, **W8A8, **mtp(1), **layout) as engine:
        engine.wait_until_started().rpc("take_operators_run")
        results = generate(engine)
        assert judge(oracle, results).agrees_within_w8a8_rounding
        check_drafts(engine, oracle, results, 1)
        assert set(engine.rpc("take_operators_run")[0]) >= MC2 | ALL_TO_ALL


@extended
def test_qwen3_moe(oracle):
    with stock.start(QWEN, **W8A8) as engine:
        results = generate(engine.wait_until_started())
        assert judge(oracle, results, QWEN).agrees_within_w8a8_rounding
