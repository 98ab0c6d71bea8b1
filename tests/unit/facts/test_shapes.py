import pytest

from ascend_operator.facts import footprint
from ascend_operator.facts.model import ModelFacts
from ascend_operator.facts.model_config import overridden, shape_of
from scripts import pod_schema
from tests.support.shapes import SHAPES


@pytest.mark.parametrize(
    ("name", "billions", "cache_bytes"),
    [
        # The publishers' counts, without vision towers; and one token's cache in bfloat16.
        ("DeepSeek-R1", 671, 70272),
        ("DeepSeek-V2-Lite", 15.7, 31104),
        ("GLM-5", 744, 78 * 576 * 2),
        ("Meta-Llama-3.1-70B", 70.6, 80 * 8 * 128 * 4),
        ("Mixtral-8x7B-v0.1", 46.7, 32 * 8 * 128 * 4),
        ("Qwen2.5-VL-7B-Instruct", 7.61, 57344),
        ("Qwen3-8B", 8.2, 36 * 8 * 128 * 4),
        ("Qwen3-VL-235B-A22B-Instruct", 235, 192512),
    ],
)
def test_sizes_agree_with_the_published_ones(name, billions, cache_bytes):
    shape = shape_of(SHAPES[name])
    assert sum(footprint.count(shape)) == pytest.approx(billions * 1e9, rel=0.005)
    assert footprint.cached_values(shape, 1, 1) * 2 == cache_bytes


def test_only_full_attention_layers_grow_with_the_request():
    assert footprint.cached_values(shape_of(SHAPES["Qwen3.5-35B-A3B"]), 1, 1) == 10 * 2 * 2 * 256
    windowed = SHAPES["Qwen3-8B"] | {"sliding_window": 100}
    full = footprint.cached_values(shape_of(windowed | {"use_sliding_window": False}), 1000, 1)
    assert footprint.cached_values(shape_of(windowed), 1000, 1) * 10 == full


def test_experts_under_an_unknown_key_do_not_make_a_model_dense():
    assert shape_of(SHAPES["Qwen3-8B"]).dense
    assert not shape_of(SHAPES["Qwen3-8B"] | {"ffn_config": {"moe_count": 16}}).dense


def test_only_some_rope_scaling_lengthens_a_request():
    shape = shape_of(SHAPES["Qwen3-8B"])
    for kind, longest in (("linear", 81920), ("yarn", 40960)):
        scaled = overridden(shape, {"rope_scaling": {"rope_type": kind, "factor": 2}})
        assert (scaled.longest_request, scaled.layers) == (longest, 36)


@pytest.mark.parametrize("odd", [None, "8", -1, 1e300, [[]], {"a": 1}, "x" * 9000])
def test_any_config_gives_small_facts(odd):
    for config in (SHAPES["DeepSeek-V4-Flash"], SHAPES["Kimi-K2.5"]):
        for key in config:
            facts = ModelFacts(shape=shape_of(config | {key: odd}))
            assert len(facts.model_dump_json(exclude_none=True)) < 1500


def test_facts_of_another_release_can_be_read():
    facts = ModelFacts.model_validate({"later": 1, "draftCommit": "a", "shape": {"later": 2}})
    assert ModelFacts.model_validate(facts.dump()).draft_commit == "a"


def test_the_stored_pod_schema_is_the_clients():
    assert pod_schema.FILE.read_text() == pod_schema.text(), pod_schema.__doc__
