"""A family's row decides which side holds each module and each weight."""

import pytest

from ascend_runtime.ffn_families import Family

FAMILY = Family(
    ("Example",),
    ffn=("mlp", "block_sparse_moe"),
    ffn_in_checkpoints=("ffn",),
    attention=("self_attn", "linear_attn"),
    towers=("vision_tower",),
)


@pytest.mark.parametrize(
    ("module", "is_ffn", "is_attention_only"),
    [
        ("model.layers.0.mlp", True, False),
        ("language_model.model.layers.12.block_sparse_moe", True, False),
        ("model.layers.0.mlp.experts", False, False),
        ("model.layers.0.linear_attn", False, True),
        ("lm_head", False, True),
        ("model.vision_tower", False, True),
        ("model.vision_tower.encoder.layers.0.mlp", False, False),
    ],
)
def test_a_module_has_one_side(module, is_ffn, is_attention_only):
    assert (FAMILY.is_ffn(module), FAMILY.is_attention_only(module)) == (is_ffn, is_attention_only)


@pytest.mark.parametrize(
    ("weight", "is_ffn"),
    [
        ("model.layers.3.mlp.gate.weight", True),
        ("layers.3.ffn.experts.0.w1.weight", True),
        ("layers.3.ffn_norm.weight", False),
        ("vision_tower.encoder.layers.0.mlp.fc1.weight", False),
    ],
)
def test_a_weight_has_one_side(weight, is_ffn):
    assert FAMILY.is_ffn_weight(weight) == is_ffn
