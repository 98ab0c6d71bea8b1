"""GLM-5.2 with 4-bit experts and both int8 caches, as its W4A8C8 checkpoint is served."""

import json
import pkgutil
from pathlib import Path
from unittest.mock import patch

import pytest

from tests.engine import stock
from tests.engine import test_family_glm as glm
from tests.support import models
from tests.support.marks import extended

MODEL = models.folder() / "glm-5.2-w4a8c8"
OPTIONS = glm.OPTIONS | {
    "worker_extension_cls": f"{__name__}.Probe",
    "quantization": "ascend",
    "dtype": "bfloat16",
    "kv_cache_dtype": "int8",
    "attention_config": {"indexer_kv_dtype": "int8"},
}
OPERATORS = {
    "grouped_matmul_swiglu_quant_v2",
    "npu_kv_quant_sparse_flash_attention_vllm",
    "npu_mla_prolog_v3",
    "npu_quant_lightning_indexer",
}


def _halved_scales(quantise):
    return lambda *given: (quantise(*given)[0], quantise(*given)[1] / 2)


class Probe(glm.Probe):
    def halve_the_latents_scales(self):
        target = "ascend_sandbox.npu.operators.int8_caches.npu_dynamic_block_quant"
        self.fault = patch(target, _halved_scales(pkgutil.resolve_name(target)))
        self.fault.start()


def estimated_bytes_per_token(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "operator")
    from ascend_operator.facts import footprint, model_config

    shape = model_config.shape_of(json.loads((MODEL / "config.json").read_text()))
    cache_bits, index_bits = footprint.stored_bits(shape, cache=8, index=8)
    return sum(
        footprint.cached_values(part, tokens=1, tensor=1) * cache_bits / 8
        + footprint.index_values(part, tokens=1) * index_bits / 8
        for part in (shape, footprint.prediction_layer(shape))
    )


@extended
def test_stock_graphs_and_mtp_agree_with_the_rounded_model(oracle, monkeypatch):
    def agrees(results):
        return glm.judge(oracle, MODEL, results).agrees_within_w8a8_rounding

    with stock.start(MODEL, **OPTIONS) as engine:
        engine.wait_until_started().rpc("take_operators_run")
        results = glm.generate(engine)
        assert agrees(results)
        accepted = engine.call("accepted_drafts")
        assert accepted == pytest.approx(glm.expected_drafts(oracle, MODEL, results), abs=2)
        assert accepted[0] > 0
        assert set(engine.rpc("take_operators_run")[0]) >= OPERATORS
        assert engine.rpc("take_graph_counts")[0]["replays"] > 5
        (cached,) = engine.rpc("cache_bytes_per_token")
        assert cached == pytest.approx(estimated_bytes_per_token(monkeypatch))
        for fault in (("plant", "pick_keys"), ("halve_the_latents_scales",)):
            engine.rpc(*fault)
            assert not agrees(glm.generate(engine)), fault
            engine.rpc("mend")
