"""DeepSeek-V4-Flash in W8A8 on an A3: a stock engine against transformers, and an FFN role."""

import contextlib
import json
import random
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from ascend_sandbox.npu.operators import registry
from tests.engine import stock
from tests.engine.instance import Instance, Layout, Request
from tests.support import models
from tests.support.marks import extended

pytestmark = extended

MODEL = models.folder() / "deepseek-v4-w8a8"
DRAFTS, NEVER = 2, 10**6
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
# vllm-ascend rounds a decoding token otherwise in a step that also has a prompt. Where bits are
# compared, all prompts therefore fit in one step, in whatever order they arrive.
TOGETHER = requests((6, 123, 75, 101), 8)
SHORT = requests((58, 63, 139, 56), 4)
# A split step cuts the second prompt after 71 tokens, within a window of each compressor.
STRADDLING = requests((7, 150), 4)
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
    def record_drafts(self):
        drafter, self.drafts = self.model_runner.speculator, []
        propose = drafter.propose

        def recorded(*args, **options):
            drafts = propose(*args, **options)
            self.drafts += drafts.tolist()
            return drafts

        drafter.propose = recorded

    def take_drafts(self):
        taken, self.drafts = sorted(self.drafts), []
        return taken

    def reuse_indices(self, reused):
        """Have the last layer take the choice of the indexer before it, as IndexCache does."""
        self.get_model().model.layers[-1].self_attn.indexer.skip_topk = reused

    def plant(self, operator):
        """The registry checks a call's arguments just before its model runs, in a replay too."""
        argument, misread = FAULTS[operator]

        def alter(name, given):
            if name == operator and given.get(argument) is not None:
                given[argument] = misread(given[argument])

        self.fault = patch.object(registry, "_check_limits", alter)
        self.fault.start()

    def bytes_of_one_request(self):
        config = self.model_runner.kv_cache_config
        groups, block = config.kv_cache_groups, config.kv_cache_tensors[0].size // config.num_blocks
        blocks = [group.max_allocated_blocks_per_request(self.vllm_config) for group in groups]
        return block * sum(blocks)


def generate(engine, asked):
    """The results, and every step's drafts."""
    results = engine.generate(asked)
    assert not any(result.error for result in results), engine.first_error()
    return results, engine.rpc("take_drafts")[0]


def agrees(oracle, asked, results):
    pairs = zip(asked, results, strict=True)
    verdict = oracle.judge(MODEL, [(q.prompt, r.tokens, r.logprobs) for q, r in pairs])
    print(verdict)
    return verdict.agrees_beside_an_int8_indexer


@pytest.fixture(scope="module")
def stock_engine():
    with stock.start(MODEL, dtype="bfloat16", **ENGINE, **GRAPHS) as engine:
        engine.wait_until_started().rpc("record_drafts")
        yield engine


@pytest.fixture(scope="module")
def stock_run(stock_engine):
    return generate(stock_engine, TOGETHER)


def test_graphs_and_mtp_agree_with_transformers(stock_engine, oracle):
    results, _ = generate(stock_engine, REQUESTS)
    accepted = stock_engine.call("accepted_drafts")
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


@contextlib.contextmanager
def beside_an_ffn_role(ffn_flags=(), engine=None, **options):
    layout = Layout(
        MODEL,
        dtype="bfloat16",
        engine=ENGINE | (engine or {}),
        ffn_flags=("--quantization=ascend", *ffn_flags),
        **options,
    )
    with Instance(layout) as instance:
        instance.wait_until_started().rpc("start_recording")
        instance.rpc("record_drafts")
        yield instance


def run(instance, asked, thresholds, expected_step):
    """The results and drafts of a run that has a step of this mode and this many stages."""
    instance.rpc("set_thresholds", *thresholds)
    instance.rpc("allow_replay", expected_step[0] == "replay")
    instance.rpc("forget_steps")
    outcome = generate(instance, asked)
    steps = instance.rpc("take_steps")[0]
    assert expected_step in {(step["mode"], len(step["stages"])) for step in steps}
    return outcome


class TestOneFfnRank:
    @pytest.fixture(scope="class")
    @classmethod
    def instance(cls):
        # With this alone, every indexer still chooses for itself.
        overrides = {"use_index_cache": True}
        with beside_an_ffn_role(
            [f"--hf-overrides={json.dumps(overrides)}"],
            {"hf_overrides": overrides},
            chip="A3",
            graphs=(2, 4),
        ) as running:
            yield running

    @pytest.mark.parametrize("mode", ["eager", "replay"])
    def test_split_steps_equal_the_stock_engine_bit_for_bit(self, instance, stock_run, mode):
        assert run(instance, TOGETHER, (2, NEVER), (mode, 2)) == stock_run

    def test_a_padded_graph_does_too(self, instance, stock_engine):
        expected = generate(stock_engine, SHORT[:3])
        assert run(instance, SHORT[:3], (2, NEVER), ("replay", 2)) == expected

    def test_a_prompt_that_is_cut_in_two_carries_its_state_across(self, instance, stock_engine):
        expected = generate(stock_engine, STRADDLING)
        assert run(instance, STRADDLING, (NEVER, 2), ("eager", 2)) == expected

    def test_each_half_leaves_its_own_rows_for_mtp(self, instance, stock_engine):
        results, drafts = generate(stock_engine, SHORT)
        assert run(instance, SHORT, (NEVER, 2), ("eager", 2)) == (results, drafts)

        # Without this fix the tokens stay right, and the drafts silently change.
        instance.rpc("remove_fix", "compressed_attention")
        _, other_drafts = run(instance, SHORT, (NEVER, 2), ("eager", 2))
        instance.rpc("restore_fix")
        assert other_drafts != drafts

    def test_each_half_reuses_its_own_indices(self, instance):
        own = run(instance, SHORT, (), ("eager", 1))
        instance.rpc("reuse_indices", True)
        whole = run(instance, SHORT, (), ("eager", 1))
        split = run(instance, SHORT, (2, 2), ("eager", 2))
        instance.rpc("reuse_indices", False)
        assert split == whole != own


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"chip": "A3", "connector": "CAMP2P", "data": 2}, id="DP2-A3"),
        pytest.param({"chip": "A2", "connector": "P2P", "tensor": 2}, id="TP2-A2"),
    ],
)
def test_token_ids_reach_two_ffn_ranks(oracle, layout):
    # One rank ends early, and then takes part in the other's graphs while idle.
    asked = [
        replace(request, rank=rank, count=2 if rank else 6)
        for request, rank in zip(SHORT, (0, 1, 0, 1), strict=True)
    ]
    with beside_an_ffn_role(ffn=2, graphs=(2,), **layout) as instance:
        results, _ = run(instance, asked, (2, 2), ("replay", 2))
    assert agrees(oracle, asked, results)
