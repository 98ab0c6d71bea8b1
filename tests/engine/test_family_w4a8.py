"""4-bit experts on stock engines with graphs and MTP, by each way that rows reach an expert."""

import pytest

from tests.engine import stock
from tests.engine.test_stock_w8a8 import (
    ALL_TO_ALL,
    GRAPHS,
    MC2,
    W8A8,
    check_drafts,
    generate,
    judge,
    mtp,
)
from tests.support import models
from tests.support.marks import extended

pytestmark = extended
KIMI = models.folder() / "deepseek-v3-w4a8"
APART = {"grouped_matmul_swiglu_quant_v2", "npu_grouped_matmul"}


@pytest.mark.parametrize(
    ("layout", "operators", "fault"),
    [
        pytest.param(
            {"data_parallel_size": 2}, MC2 | ALL_TO_ALL | APART, "w13_scale_bias", id="DP2-MC2"
        ),
        pytest.param(
            {"tensor_parallel_size": 2, "additional_config": {"enable_fused_mc2": 1}},
            {"dispatch_ffn_combine"},
            "w2_weight",
            id="TP2-fused-MC2",
        ),
    ],
)
def test_experts_agree_with_the_rounded_model(oracle, layout, operators, fault):
    options = W8A8 | GRAPHS | mtp(2) | layout
    with stock.start(KIMI, enable_expert_parallel=True, **options) as engine:
        engine.wait_until_started().rpc("take_operators_run")
        results = generate(engine)
        assert judge(oracle, results, KIMI).agrees_within_w8a8_rounding
        check_drafts(engine, oracle, results, 2, KIMI)
        assert set(engine.rpc("take_operators_run")[0]) >= operators
        assert engine.rpc("take_graph_counts")[0]["replays"] > 10
        engine.rpc("reverse_weights", fault)
        assert not judge(oracle, generate(engine), KIMI).agrees_within_w8a8_rounding
