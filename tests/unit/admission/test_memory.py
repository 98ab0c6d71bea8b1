import re

import pytest

from ascend_operator.facts.model import ModelSlim
from ascend_operator.plan import memory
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


def _need(changes, role="decode", model=R1):
    service = judge(changes, model, model_slim=_slim(8)).service
    return memory.of(service, service.roles[role])


def _drafting(method):
    return f"decode: {{args: [--spec-method={method}, --spec-tokens=1], parallelism: {{data: 4}}}}"


def test_attention_ranks_hold_the_draft_layer_with_its_experts_and_its_cache():
    plain = _need("ffn: {}, decode: {parallelism: {data: 4}}")
    drafting = _need(f"ffn: {{}}, {_drafting('mtp')}")
    experts_on_a_rank = 256 * 3 * 7168 * 2048 / 4
    assert 1 < (drafting.weights.estimate - plain.weights.estimate) / experts_on_a_rank < 1.1
    assert drafting.cache.estimate == pytest.approx(plain.cache.estimate * 62 / 61)
    assert _need(f"ffn: {{}}, {_drafting('mtp')}", "ffn") == _need("ffn: {}", "ffn")
    assert _need(f"ffn: {{}}, {_drafting('ngram')}") == plain


def test_each_role_needs_the_cache_of_its_own_length():
    lengths = "prefill: {maxLength: 1024}, decode: {maxLength: 8192}"
    assert _need(lengths).cache.estimate == 8 * _need(lengths, "prefill").cache.estimate


def _request_bytes(model, *words, tensor=1):
    decode = {"parallelism": {"tensor": tensor}, "args": list(words)}
    service = judge({"decode": decode}, model).service
    return memory.of(service, service.roles["decode"]).cache.estimate


def test_glm_5_2_caches_index_keys_only_in_the_layers_that_have_an_indexer():
    latent, index = 78 * (512 + 64), 21 * 128
    assert _request_bytes("GLM-5.2") == 4096 * 2 * (latent + index)


def test_int8_caches_keep_their_scales_and_a_16_bit_rotary_key():
    main = _request_bytes("GLM-5.2", "--kv-cache-dtype=int8")
    assert main == pytest.approx(4096 * (78 * 656 + 21 * 256))
    index = _request_bytes("GLM-5.2", "-ac.indexer_kv_dtype=int8")
    assert index == 4096 * (78 * 1152 + 21 * 130)


def test_4_bit_experts_take_half_the_room_of_8_bit_ones():
    def weights(model):
        decode = {"parallelism": {"tensor": 16, "expert": True}}
        service = judge({"model": {"quantization": "ascend"}, "decode": decode}, model).service
        return memory.of(service, service.roles["decode"]).weights.estimate

    experts_on_a_rank = 75 * 256 * 3 * 6144 * 2048 / 16
    assert weights("GLM-5.2-W8A8C8") - weights("GLM-5.2-W4A8C8") == experts_on_a_rank / 2


def test_minimax_m3_caches_one_index_key_in_each_sparse_layer():
    model, values = "MiniMax-M3-W8A8", 4096 * (60 * 2 * 128 + 57 * 128)
    assert _request_bytes(model, tensor=4) == 2 * values
    assert _request_bytes(model, "--kv-cache-dtype=int8", tensor=4) == values


def test_a_hybrid_model_keeps_a_state_for_each_drafted_token():
    layer, state = 4096 * 2 * 256 * 2, 30 * 16 * 128 * 128 * 4
    model, drafting = "Qwen3.5-35B-A3B", ("--spec-method=mtp", "--spec-tokens=3")
    assert _request_bytes(model, tensor=2) == 10 * layer + 2 * state
    assert _request_bytes(model, "--no-enable-prefix-caching", tensor=2) == 10 * layer + state
    assert _request_bytes(model, *drafting, tensor=2) == 11 * layer + 5 * state
    halved = _request_bytes(model, "--mamba-ssm-cache-dtype=bfloat16", tensor=2)
    assert halved == 10 * layer + state


def test_deepseek_v4_reserves_its_compressors_states_for_the_tokens_of_two_steps():
    def request_bytes(step):
        return _request_bytes("DeepSeek-V4-Flash-W8A8", f"--max-num-batched-tokens={step}")

    row = 21 * (512 * 2 + 128 + 2)
    entries, windows, states = 4096 / 4 + 4096 / 128, 3 * (512 + 128), 16 * 520 + 4 * 640
    assert request_bytes(256) == row * (entries + windows + states)
    assert request_bytes(4096) == request_bytes(8192) == row * (entries + 23 * 4096)
