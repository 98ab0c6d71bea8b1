"""Stock engines capture and replay on the emulator, and still equal transformers."""

import pytest

from tests.engine import stock
from tests.engine.workloads import Workloads
from tests.support import models
from tests.support.marks import extended

DECODE_ONLY = {"cudagraph_mode": "FULL_DECODE_ONLY"}


@pytest.mark.parametrize(
    ("name", "chip", "compilation", "breakable"),
    [
        pytest.param("deepseek-v2", "A3", DECODE_ONLY, True, id="mla"),
        pytest.param("qwen3-moe", "A2", {}, False, id="gqa-compiled-full-and-piecewise"),
        pytest.param("qwen3-moe", "A3", DECODE_ONLY, True, id="gqa", marks=extended),
        pytest.param("deepseek-v2", "A2", DECODE_ONLY, False, id="mla-compiled", marks=extended),
    ],
)
def test_replayed_tokens_equal_transformers(
    oracle, name, chip, compilation, breakable, monkeypatch
):
    monkeypatch.setenv("VLLM_USE_BREAKABLE_CUDAGRAPH", str(int(breakable)))
    model = models.folder() / name
    options = {"enforce_eager": False, "compilation_config": compilation, "max_num_seqs": 4}
    with stock.start(model, chip=chip, **options) as engine:
        work = Workloads(engine, model, oracle, seed=1)
        # The batch shrinks, is padded, crosses a cache block and gets a late arrival.
        requests = [work.request(*shape) for shape in [(125, 7), (9, 2), (2, 4)]]
        requests.append(work.request(3, 3, after=9))
        engine.wait_until_started()
        assert ("npugraph_ex is replaced" in engine.log("engine")) != breakable
        assert engine.rpc("take_graph_counts")[0]["captures"] >= 3

        assert work.wrong(requests, engine.generate(requests)) == []
        (counts,) = engine.rpc("take_graph_counts")
        assert counts["replays"] >= 5 and counts["task updates"] >= 15

        engine.rpc("drop_task_updates")
        assert work.wrong(requests, engine.generate(requests))
