"""DeepSeek-V4-Flash in W8A8 on an A3: a stock engine against transformers."""

import json
import random
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from ascend_sandbox.npu.operators import registry
from tests.engine import stock
from tests.engine.instance import Request
from tests.support import models
from tests.support.marks import extended

pytestmark = extended

MODEL = models.folder() / "deepseek-v4-w8a8"
DRAFTS = 2
ENGINE = {
    "quantization": "ascend",
    "block_size": 32,
    "enable_prefix_caching": False,
    "disable_log_stats": False,
    "max_num_seqs": 4,
    "speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS},
    "worker_extension_cls": f"{__name__}.Probe",
}
SIZES = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [2, 4]}
GRAPHS = {"enforce_eager": False, "compilation_config": SIZES}


def requests(lengths, count):
    pick = random.Random(1)
    return [Request([pick.randrange(3, 512) for _ in range(n)], count) for n in lengths]


# The indexer must choose from 52 tokens on. The second request completes its first entry of 128
# tokens while it decodes, and the last prompt takes two steps.
REQUESTS = requests((6, 123, 75, 270), 10)
# These take few steps.
SHORT = requests((58, 63, 139, 56), 4)
# Each fault has one operator model misread one argument.
FAULTS = {
    "npu_hc_pre_v2": ("hc_base", lambda base: base.flip(0)),
    "npu_hc_post": ("post", lambda post: post / 2),
    "compressor": ("ape", lambda ape: ape.roll(1, 0)),
    "compressor_metadata": ("rope_sin", torch.neg),
    "npu_quant_lightning_indexer_v2": ("weights", lambda weights: weights.flip(-1)),
    "npu_sparse_attn_sharedkv": ("cmp_sparse_indices", lambda _: None),
    "inplace_partial_rotary_mul": ("negate_sin", lambda _: False),
    "npu_scatter_nd_update_sk": ("update", lambda rows: rows.roll(1, 0)),
    "npu_rms_norm_dynamic_quant": ("gamma", lambda gamma: gamma.flip(0)),
    "moe_gating_top_k_hash": ("input_ids", lambda ids: ids.roll(1)),
}


class Probe(stock.EmulatorProbe):
    def plant(self, operator):
        """The registry checks a call's arguments just before its model runs, in a replay too."""
        argument, misread = FAULTS[operator]

        def alter(name, given):
            if name == operator and given.get(argument) is not None:
                given[argument] = misread(given[argument])

        self.planted = patch.object(registry, "_check_limits", alter)
        self.planted.start()

    def mend(self):
        self.planted.stop()

    def bytes_of_one_request(self):
        config = self.model_runner.kv_cache_config
        groups, block = config.kv_cache_groups, config.kv_cache_tensors[0].size // config.num_blocks
        blocks = [group.max_allocated_blocks_per_request(self.vllm_config) for group in groups]
        return block * sum(blocks)


def generate(engine, asked):
    """The results, and how many drafts were accepted at each position."""
    before = engine.call("accepted_drafts")
    results = engine.generate(asked)
    assert not any(result.error for result in results), engine.first_error()
    after = engine.call("accepted_drafts")
    return results, [now - then for then, now in zip(before, after, strict=True)]


def agrees(oracle, asked, results):
    pairs = zip(asked, results, strict=True)
    verdict = oracle.judge(MODEL, [(q.prompt, r.tokens, r.logprobs) for q, r in pairs])
    print(verdict)
    return verdict.agrees_beside_an_int8_indexer


@pytest.fixture(scope="module")
def stock_engine():
    with stock.start(MODEL, dtype="bfloat16", **ENGINE, **GRAPHS) as engine:
        yield engine.wait_until_started()


@pytest.fixture(scope="module")
def stock_run(stock_engine):
    return generate(stock_engine, REQUESTS)


def test_graphs_and_mtp_agree_with_transformers(stock_engine, stock_run, oracle):
    results, accepted = stock_run
    assert agrees(oracle, REQUESTS, results)
    (counts,) = stock_engine.rpc("take_graph_counts")
    assert counts["replays"] > 10
    steps = [
        count
        for request, result in zip(REQUESTS, results, strict=True)
        for count in oracle.accepted_drafts(MODEL, request.prompt, result.tokens, DRAFTS)
    ]
    expected = [sum(count > position for count in steps) for position in range(DRAFTS)]
    assert min(expected) > 0 and accepted == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("faulty", [None, *FAULTS])
def test_a_fault_in_any_operator_model_shows(stock_engine, oracle, faulty):
    if faulty:
        stock_engine.rpc("plant", faulty)
    results, _ = generate(stock_engine, SHORT)
    if faulty:
        stock_engine.rpc("mend")
    assert agrees(oracle, SHORT, results) == (faulty is None)


def test_the_memory_estimate_is_what_the_engine_reserves(stock_engine, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "operator")
    from ascend_operator.facts import footprint, model_config

    shape = model_config.shape_of(json.loads((MODEL / "config.json").read_text()))
    estimate = footprint.compressed_cache_bytes(shape, 1024, in_flight=2 * 320, draft_layers=1)
    assert stock_engine.rpc("bytes_of_one_request") == [pytest.approx(estimate, rel=0.03)]
