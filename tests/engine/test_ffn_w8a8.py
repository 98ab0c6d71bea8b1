"""An FFN role on the branches that the published recipes take: W8A8, MLAPO, MC2 and MTP, on an A3.

Prefill stays unsplit where bits are compared, since a prompt that straddles the halves has its
attention merged in bfloat16.
"""

import contextlib
import os
import random
import signal

import pytest
from vllm.config import KVTransferConfig

from ascend_runtime.afd import ffn, metrics
from ascend_sandbox.npu.operators import registry
from tests.engine import stock
from tests.engine.instance import Instance, Layout, Request, assert_ends, ports
from tests.support import models
from tests.support.marks import extended

MODEL = models.folder() / "deepseek-v3-w8a8"
W8A8 = {"quantization": "ascend", "enable_prefix_caching": False, "disable_log_stats": False}
MC2 = "npu_moe_distribute_dispatch_v2"
NEVER = 10**6


def workload(ranks):
    pick = random.Random(1)
    prompts = [[pick.randrange(3, 512) for _ in range(length)] for length in (5, 41, 12, 120)]
    return [Request(prompt, 12, rank) for prompt, rank in zip(prompts, ranks, strict=True)]


def kv_consumer():
    """A decode instance of two ranks, which therefore takes MLAPO, and computes its own prompts."""
    sizes = {"prefill": {"dp_size": 1, "tp_size": 1}, "decode": {"dp_size": 2, "tp_size": 1}}
    return {
        "enable_expert_parallel": True,
        "additional_config": {"mlapo_keep_prefill_weights": True},
        "kv_transfer_config": KVTransferConfig(
            kv_connector="MooncakeConnectorV2",
            kv_role="kv_consumer",
            kv_port=next(ports),
            kv_connector_extra_config=sizes,
        ),
    }


def reporting_ffn(flags):
    """An FFN rank that logs the operators of each step; the first line includes its warm-up."""
    count_step = metrics.Metrics.count_step

    def logging(self, *step):
        print("ran", step[0], *registry.calls)
        registry.calls.clear()
        count_step(self, *step)

    metrics.Metrics.count_step = logging
    return ffn.run(flags)


@contextlib.contextmanager
def serving(drafts, connector, engine=None, ffn_flags=(), **options):
    arguments = W8A8 | {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": drafts},
        "worker_extension_cls": "tests.engine.stock.EmulatorProbe",
    }
    layout = Layout(
        MODEL,
        dtype="bfloat16",
        chip="A3",
        connector=connector,
        graphs=(1, 2, 4),
        engine=arguments | (engine or {}),
        ffn_flags=("--quantization=ascend", *ffn_flags),
        **options,
    )
    with Instance(layout, ffn_main=reporting_ffn) as instance:
        instance.wait_until_started().rpc("start_recording")
        yield instance


def run(instance, requests, *, thresholds=(2, NEVER), replay):
    """The results, the first rank's steps, and how many drafts were accepted at each position."""
    instance.rpc("set_thresholds", *thresholds)
    instance.rpc("allow_replay", replay)
    instance.rpc("forget_steps")
    before = instance.call("accepted_drafts")
    results = instance.generate(requests)
    assert not any(result.error for result in results), instance.log("engine")[-6000:]
    after = instance.call("accepted_drafts")
    accepted = [now - then for then, now in zip(before, after, strict=True)]
    return results, instance.rpc("take_steps")[0], accepted


def kinds(steps):
    return {(step["mode"], len(step["stages"])) for step in steps}


def stock_results(requests, **options):
    with stock.start(MODEL, dtype="bfloat16", **W8A8, **options) as engine:
        return engine.wait_until_started().generate(requests)


@extended  # The class below has MTP beside an FFN role in CI.
@pytest.mark.parametrize(("drafts", "connector"), [(1, "P2P"), (3, "CAMP2P")])
def test_mtp_equals_a_stock_engine_without_it_bit_for_bit(drafts, connector):
    requests = workload([0] * 4)
    expected = stock_results(requests)
    with serving(drafts, connector) as instance:
        results, _, accepted = run(instance, requests, thresholds=(), replay=False)
        assert results == expected and min(accepted) > 0
        for mode in ("eager", "replay"):
            results, steps, accepted_when_split = run(instance, requests, replay=mode == "replay")
            assert (mode, 2) in kinds(steps)
            assert results == expected and accepted_when_split == accepted

        # Without this fix the tokens stay right, and the drafts silently change.
        instance.rpc("remove_fix", "draft_metadata")
        assert run(instance, requests, replay=False)[2] != accepted


class TestKvConsumerWithExpertParallelism:
    @pytest.fixture(scope="class")
    @classmethod
    def instance(cls):
        # MC2 then takes each half of the largest graph, and not the whole.
        four_rows = ["--max-num-seqs=4"]
        with serving(1, "CAMP2P", kv_consumer(), four_rows, data=2, ffn=2) as running:
            yield running

    def assert_right(self, oracle, requests, results):
        pairs = zip(requests, results, strict=True)
        verdict = oracle.judge(MODEL, [(q.prompt, r.tokens, r.logprobs) for q, r in pairs])
        assert verdict.agrees_within_w8a8_rounding, verdict

    def test_the_ffn_tries_mc2_and_all_to_all_before_its_first_step(self, instance):
        first = next(line for line in instance.log("ffn-0").splitlines() if line.startswith("ran"))
        assert {MC2, "npu_moe_token_permute"} <= set(first.split())
        assert "CPU and interrupt binding is skipped" in instance.log("ffn-0")

    def test_an_uneven_eager_split_passes_the_fused_preprocess(self, instance, oracle):
        requests = workload([0, 1, 1, 1])
        instance.rpc("take_operators_run")
        results, steps, _ = run(instance, requests, replay=False)
        assert [[1, 1, [1, 3]]] * 2 in [step["stages"] for step in steps]
        assert "npu_mla_prolog_v3" in instance.rpc("take_operators_run")[0]
        self.assert_right(oracle, requests, results)

    def test_split_graphs_hold_mc2(self, instance, oracle):
        requests = workload([0, 1, 0, 1])
        results, steps, accepted = run(instance, requests, replay=True)
        assert ("replay", 2) in kinds(steps) and min(accepted) > 0
        for rank in (0, 1):
            assert instance.metric("ffn", "graph_replays_total", rank, split="true") > 0
        lines = instance.log("ffn-0").splitlines()
        # Unsplit steps of 2 and 4 tokens, and split ones of 4 and 8.
        assert [MC2 in line for line in lines if line.startswith("ran capture")] == [True] * 4
        self.assert_right(oracle, requests, results)

    def test_one_killed_ffn_rank_ends_all_four_ranks_while_idle(self, instance):
        (worker,) = instance.rpc("pid")
        os.kill(instance.ffn[1].pid, signal.SIGKILL)
        assert_ends(worker, instance.ffn[0].pid)
        assert "FFN rank 1" in instance.cause("engine")


@extended
def test_expert_parallelism_equals_a_stock_engine_without_mtp_bit_for_bit():
    requests = workload([0, 1, 0, 1])
    expected = stock_results(requests, data_parallel_size=2, **kv_consumer())
    with serving(1, "P2P", kv_consumer(), data=2, ffn=2) as instance:
        for replay in (False, True):
            assert run(instance, requests, replay=replay)[0] == expected
