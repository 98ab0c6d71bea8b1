import re

import pytest

from ascend_operator.facts.model import ModelSlim
from tests.unit.admission.builders import judge, rules

R1 = "DeepSeek-R1-W8A8"
ONE_NODE = "model: {quantization: ascend}, decode: {parallelism: {tensor: 8, expert: true}}"


def _slim(bits):
    return ModelSlim(experts=bits, attention=8, feed_forward=8)


@pytest.mark.parametrize(
    ("files", "fits"),
    [
        ({}, True),
        ({"model_slim": _slim(4)}, True),
        ({"model_slim": _slim(8)}, False),
        ({"weight_bytes": 360 * 10**9}, True),
        ({"weight_bytes": 690 * 10**9}, False),
    ],
)
def test_the_checkpoint_decides_what_its_config_leaves_open(files, fits):
    verdict = judge(ONE_NODE, R1, **files)
    assert rules(verdict.errors) == (set() if fits else {"memory-weights"})
    assert ("memory-unknown" in rules(verdict.warnings)) == (not files)


def test_an_index_that_counts_fp8_as_16_bits_is_not_believed():
    layout = "accelerator: A5, decode: {parallelism: {tensor: 8, expert: true}}"
    assert judge(layout, "DeepSeek-R1", weight_bytes=1369 * 10**9).accepted


def test_a_float32_checkpoint_loads_at_half_its_size():
    files = {"shape": {"dtype": "float32"}, "weight_bytes": 131 * 10**9}
    two = "decode: {parallelism: {tensor: 2}}"
    assert judge(two, "Qwen3-32B", **files).accepted
    assert not judge(f"model: {{dtype: float32}}, {two}", "Qwen3-32B", **files).accepted


def test_an_unknown_family_is_refused_only_on_its_checkpoints_size():
    other = {"architecture": "NewForCausalLM", "text_model_type": "new"}
    guessed = judge("", "Qwen3-32B", other)
    assert guessed.accepted
    assert {"memory-unknown", "memory-tight", "unknown-architecture"} <= rules(guessed.warnings)
    unreadable = other | {"hidden": None}
    assert not judge("", "Qwen3-32B", unreadable, weight_bytes=140 * 10**9).accepted


def test_offloaded_weights_take_no_device_memory():
    assert not judge("", "Qwen3-32B").accepted
    assert judge("decode: {args: [--cpu-offload-gb=20]}", "Qwen3-32B").accepted


def test_the_shorter_length_in_a_fix_passes():
    model, layout = (
        "Meta-Llama-3.1-70B",
        "decode: {args: [--gpu-memory-utilization=0.6], parallelism: {tensor: 4}}",
    )
    (error,) = judge(f"model: {{maxLength: null}}, {layout}", model).errors
    length = re.search(r"maxLength of (\d+)", error.fix)[1]
    assert error.rule == "memory-request"
    assert judge(f"model: {{maxLength: {length}}}, {layout}", model).accepted
