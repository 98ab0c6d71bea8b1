"""MiniMax-M3's language model, whose attention sees only the 8 blocks that an indexer picks."""

import json
import random
from pathlib import Path

from tests.engine import stock
from tests.engine.instance import Request
from tests.support import models
from tests.support.marks import extended

MODEL = models.folder() / "minimax-m3"
OPTIONS = {
    "worker_extension_cls": f"{__name__}.Faults",
    "language_model_only": True,
    "enable_prefix_caching": False,
    "disable_hybrid_kv_cache_manager": True,
    "disable_log_stats": False,
    "max_model_len": 2048,
    "max_num_seqs": 2,
    # Each chunk of a prompt is then one block, as CANN's indexer needs to agree with transformers.
    "long_prefill_token_threshold": 128,
    "speculative_config": {
        "method": "dspark",
        "model": f"{MODEL}-dspark",
        "num_speculative_tokens": 3,
        "enforce_eager": True,
    },
    "enforce_eager": False,
    "compilation_config": {
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": [2],
    },
}
_PICK = random.Random(1)
SHORT, LONG = ([_PICK.randrange(3, 512) for _ in range(length)] for length in (20, 1300))
# By the function that each replaces: its module, and what to make of it.
FAULTS = {
    "_best_blocks": ("block_sparse", lambda best: lambda scores, count: best(scores, count - 1)),
    "read_rows": ("block_sparse", lambda read: lambda *where: read(*where).flip(0)),
    "swiglu": ("quantised", lambda swiglu: lambda rows, _limit, *more: swiglu(rows, 0, *more)),
}


class Faults(stock.EmulatorProbe):
    def plant(self, name):
        module, spoil = FAULTS[name]
        self.spoil(f"{module}.{name}", spoil)


def estimated_values_per_token(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "operator")
    from ascend_operator.facts import footprint, model_config

    target, draft = (
        model_config.shape_of(json.loads(Path(folder, "config.json").read_text()))
        for folder in (MODEL, f"{MODEL}-dspark")
    )
    keys_and_values = sum(footprint.cached_values(each, 1, tensor=1) for each in (target, draft))
    return keys_and_values + footprint.index_values(target, tokens=1)


def agrees(engine, oracle, prompts, count):
    results = engine.generate([Request(prompt, count) for prompt in prompts])
    assert not any(result.error for result in results), engine.first_error()
    pairs = zip(prompts, results, strict=True)
    verdict = oracle.judge(MODEL, [(prompt, r.tokens, r.logprobs) for prompt, r in pairs])
    print(verdict, f"worst error {max(verdict.errors):.1e}")
    return max(verdict.errors) < 1e-4 and not any(verdict.shortfalls)


@extended
def test_stock_graphs_and_dspark_equal_transformers(oracle, monkeypatch):
    with stock.start(MODEL, **OPTIONS) as engine:
        assert agrees(engine.wait_until_started(), oracle, [SHORT, LONG], 12)
        assert engine.call("accepted_drafts")[0] > 0
        assert engine.rpc("take_graph_counts")[0]["replays"] > 3
        assert engine.rpc("cache_bytes_per_token") == [4 * estimated_values_per_token(monkeypatch)]
        for fault, prompt in (("_best_blocks", LONG), ("read_rows", SHORT), ("swiglu", SHORT)):
            engine.rpc("plant", fault)
            assert not agrees(engine, oracle, [prompt], 1), fault
            engine.rpc("mend")
