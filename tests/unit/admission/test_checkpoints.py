"""A model's folder is read as the engine reads it."""

import json

import pytest

from ascend_operator.admission.review import review
from ascend_operator.inspector.summary import inspect
from tests.support.shapes import SHAPES
from tests.unit.admission.builders import rules, spec
from tests.unit.plan import services

ON_0_30 = "runtime: {release: 0.30.0rc2}"
ON_310P = "accelerator: 310P, model: {dtype: float16}"
DESCRIPTION = "quant_model_description.json"
ATTENTION = "model.layers.0.self_attn.o_proj.weight"
EXPERT = "model.layers.0.mlp.experts.0.up_proj.weight"
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
POOLING = [{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]


def _compressed(weights, inputs):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed_tensors", "config_groups": {"all": group}}


def _by(strategy, bits=8, **more):
    return {"num_bits": bits, "type": "int", "strategy": strategy, **more}


@pytest.mark.parametrize(
    ("files", "block", "changes", "refused"),
    [
        ({DESCRIPTION: {ATTENTION: "W8A8", EXPERT: "W4A8_DYNAMIC"}}, None, "prefill: {}", None),
        ({DESCRIPTION: {ATTENTION: "W4A8_DYNAMIC"}}, None, ON_0_30, "quantization-scheme"),
        ({DESCRIPTION: {ATTENTION: "W4A8_DYNAMIC"}}, None, "", None),
        (
            {DESCRIPTION: {EXPERT: "W4A8_DYNAMIC", "group_size": 256}},
            None,
            "",
            "quantization-scheme",
        ),
        ({DESCRIPTION: {EXPERT: "W4A8_DYNAMIC"}}, None, ON_310P, "quantization-scheme"),
        ({DESCRIPTION: {EXPERT: "W8A8_MXFP8"}}, None, "", "quantization-chip"),
        ({DESCRIPTION: {EXPERT: "W8A8_MXFP8"}}, None, "accelerator: A5", None),
        ({DESCRIPTION: {"kv_cache_type": "C8"}}, None, "prefill: {}", "quantization-cache"),
        (
            {DESCRIPTION: {"kv_cache_type": "C8"}},
            {"quant_method": "ascend"},
            "prefill: {}",
            "quantization-cache",
        ),
        # A description within config.json hides the file.
        ({DESCRIPTION: {"kv_cache_type": "C8"}}, {ATTENTION: "W8A8"}, "prefill: {}", None),
        ({}, {"quant_method": "ascend"}, "", "quantization-mismatch"),
        ({"hf_quant_config.json": MODELOPT}, None, "", "quantization-method"),
        ({"hf_quant_config.json": MODELOPT}, {ATTENTION: "W8A8"}, "", None),
        ({}, _compressed(_by("channel"), _by("token", dynamic=True)), "", None),
        ({}, _compressed(_by("group"), None), "", "quantization-scheme"),
        ({}, _compressed(_by("tensor"), _by("tensor")), "", "quantization-scheme"),
        ({"modules.json": POOLING}, None, "prefill: {}", "pooling-prefill"),
        ({"modules.json": POOLING}, None, "ffn: {}", "ffn-model"),
        ({"modules.json": POOLING}, None, "", None),
    ],
)
def test_the_files_beside_the_config_decide(tmp_path, files, block, changes, refused):
    config = SHAPES["Qwen3-30B-A3B"] | {"num_hidden_layers": 2, "quantization_config": block}
    for name, content in {"config.json": config, **files}.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "model.safetensors").write_bytes(bytes(2048))
    verdict = review("test", spec(changes), services.SITE, inspect(str(tmp_path)))
    assert rules(verdict.errors) == {refused} - {None}


@pytest.mark.parametrize(("vision_layers", "refused"), [(0, set()), (32, {"ffn-model"})])
def test_deepseek_v4_has_an_ffn_role_only_without_its_vision_tower(
    tmp_path, vision_layers, refused
):
    sizes = {"num_hidden_layers": 2, "vision_n_layers": vision_layers}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["DeepSeek-V4-Flash-W8A8"] | sizes))
    (tmp_path / "model.safetensors").write_bytes(bytes(2048))
    verdict = review("test", spec("ffn: {}"), services.SITE, inspect(str(tmp_path)))
    assert rules(verdict.errors) == refused
