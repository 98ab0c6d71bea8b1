"""Each kind of fault that the engine shows only late, in the spellings that it can have."""

import json

import pytest

from ascend_operator.admission.review import review
from ascend_operator.api.site import Site
from tests.unit.admission.builders import judge, rules, spec

OLDEST, FIRST, NEWEST = "0.23.0.post1", "0.30.0rc2", "0.35.0rc1"
DENSE, MOE, LITE = "Qwen3-8B", "Qwen3-30B-A3B", "DeepSeek-V2-Lite"
HYBRID, SPARSE, VISION = "Qwen3.5-35B-A3B", "GLM-5.2", "Qwen2.5-VL-7B-Instruct"
V1, V2 = "MooncakeConnectorV1", "MooncakeConnectorV2"
LAYOUTS = {HYBRID: {"tensor": 2}, SPARSE: {"data": 8, "tensor": 8, "expert": True}}
WITH_MTP = {"prediction_layers": 1}


def role(*words, **sizes):
    return {"args": list(words), "parallelism": sizes}


def errors(release, model, shape=None, runner=None, **fields):
    runtime = {"release": release} | ({"modelRunner": runner} if runner else {})
    return judge({"runtime": runtime, **fields}, model, shape).errors


def mtp(tokens=1, **more):
    config = {"method": "mtp", "num_speculative_tokens": tokens, **more}
    return f"--speculative-config={json.dumps(config)}"


@pytest.mark.parametrize("side", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("release", "model", "word", "differs"),
    [
        (NEWEST, SPARSE, "--attention_config.indexer_kv_dtype=int8", True),
        (FIRST, SPARSE, '-ac={"indexer_kv_dtype": "int8"}', True),
        (FIRST, SPARSE, "-ac.indexer_kv_dtype=bf16", False),
        (NEWEST, SPARSE, "-ac.sparse_mla_force_mqa=true", False),
        (OLDEST, SPARSE, "--additional-config.enable_sparse_sfa_c8=true", True),
        (OLDEST, SPARSE, '--additional-config={"enable_sparse_li_c8": 1}', True),
        (OLDEST, SPARSE, "--additional-config.enable_sparse_li_c8=false", False),
        (NEWEST, SPARSE, "--additional-config.enable_sparse_li_c8=true", False),
        (NEWEST, HYBRID, "--mamba_ssm_cache_dtype=bfloat16", True),
        (NEWEST, HYBRID, "--mamba-ssm-cache-dtype=float32", False),
        (FIRST, HYBRID, "--mamba-cache-dtype=float32", True),
        (FIRST, HYBRID, "--mamba-cache-dtype=bfloat16", False),
        (NEWEST, DENSE, "--mamba-cache-dtype=float32", False),
    ],
)
def test_a_cache_type_on_one_role(side, release, model, word, differs):
    sizes = LAYOUTS.get(model, {})
    roles = {"prefill": role(**sizes), "decode": role(**sizes), side: role(word, **sizes)}
    found = [(error.rule, error.field) for error in errors(release, model, **roles)]
    assert found == ([("kv-roles-differ", f"spec.{side}.args[0]")] if differs else [])
    assert not errors(release, model, **dict.fromkeys(roles, roles[side]))


def test_state_types_wait_for_the_model_unless_both_are_stated():
    def refused(*prefill):
        roles = {"prefill": role(*prefill), "decode": role("--mamba-ssm-cache-dtype=float32")}
        return not review("test", spec(roles), Site(), None).accepted

    assert not refused()
    assert refused("--mamba-ssm-cache-dtype=float16")


@pytest.mark.parametrize(
    ("words", "largest"), [([], 2048), (["--mamba-ssm-cache-dtype=bfloat16"], 1024)]
)
def test_in_0_23_a_block_is_no_larger_than_a_state(words, largest):
    def found(release, size):
        return rules(errors(release, HYBRID, decode=role(f"--block-size={size}", *words, tensor=2)))

    assert found(OLDEST, largest + 128) == {"hybrid-block-too-large"}
    assert not found(OLDEST, largest) | found(FIRST, largest + 128)


@pytest.mark.parametrize("release", [FIRST, NEWEST])
@pytest.mark.parametrize(
    ("model", "connector", "prefill", "decode", "accepted"),
    [
        (LITE, V2, 1, 4, True),
        (DENSE, V2, 1, 4, False),
        (DENSE, V2, 4, 2, True),
        (LITE, V1, 2, 4, False),
        (DENSE, V1, 4, 2, True),
        (LITE, V2, 4, 6, False),
    ],
)
def test_only_mla_on_the_second_connector_takes_a_narrower_prefill(
    release, model, connector, prefill, decode, accepted
):
    roles = {"prefill": role(tensor=prefill), "decode": role(tensor=decode)}
    found = errors(release, model, kvTransfer={"connector": connector}, **roles)
    assert ("prefill-tensor" not in rules(found)) == accepted


@pytest.mark.parametrize(
    "connector", [V1, V2, "MooncakeHybridConnector", "MooncakeD2RHConnectorV1"]
)
def test_prefill_context_in_a_pipeline(connector):
    fields = {"prefill": role(pipeline=2, prefillContext=2), "kvTransfer": {"connector": connector}}
    expected = set() if connector == V2 else {"kv-connector-layout"}
    assert rules(errors(NEWEST, LITE, **fields)) == expected
    assert "context-parallel" in rules(errors(FIRST, LITE, runner="V2", **fields))


@pytest.mark.parametrize(
    ("words", "accepted"),
    [
        (["--prefix-cache-retention-interval", "None"], True),
        (["--num_gpu_blocks_override=None"], True),
        (["--kv-cache-memory-bytes="], True),
        (["--speculative-config=None"], True),
        (["--reasoning-parser=none"], True),
        (["--kv-cache-memory-bytes=none"], False),
        (["--max-num-seqs=None"], False),
    ],
)
def test_none_is_no_value_for_an_optional_flag(words, accepted):
    assert (not errors(NEWEST, DENSE, decode=role(*words))) == accepted


@pytest.mark.parametrize("flag", ["--attention-backend", "-ac.backend"])
def test_deepseek_v41_keeps_its_attention_backend(flag):
    def found(release, model_type, backend="flashmla_mega_attn_dsv41"):
        return rules(errors(release, LITE, {"model_type": model_type}, decode=role(flag, backend)))

    assert not found(NEWEST, "deepseek_v41")
    assert found(NEWEST, "deepseek_v41", "FLASHMLA") == {"args-reset"}
    assert found(NEWEST, "deepseek_v2") == found(FIRST, "deepseek_v41") == {"args-reset"}


def test_a_drafts_tensor_size_is_one_or_the_roles_also_after_a_layout_fix():
    def found(draft, tensor):
        decode = role(mtp(draft_tensor_parallel_size=draft), tensor=tensor, expert=True)
        return errors(NEWEST, LITE, WITH_MTP, decode=decode)

    assert rules(found(4, 2)) == rules(found("4", 2)) == {"draft-tensor"}
    assert not found(1, 2) + found(2, 2)
    # The nearest layout would otherwise double the tensor size.
    big = role(mtp(draft_tensor_parallel_size=8), tensor=8, expert=True)
    (error,) = errors(NEWEST, "DeepSeek-R1-W8A8", decode=big)
    assert "tensor: 8" in error.fix


@pytest.mark.parametrize(
    ("model", "words", "refusing"),
    [
        (DENSE, ["--enable-lora"], {FIRST, NEWEST}),
        (DENSE, ["--spec-method=dflash", "--spec-model=a", "--spec-tokens=1"], {FIRST}),
        (VISION, [], {FIRST}),
        (VISION, ["--limit-mm-per-prompt.image=0"], {FIRST}),
        (VISION, ["--language-model-only", "--enable-mm-embeds"], {FIRST}),
        (VISION, ["--language-model-only"], set()),
        (VISION, ['--limit-mm-per-prompt={"image": 0, "video": {"count": 0}}'], set()),
    ],
)
def test_what_prefill_context_excludes(model, words, refusing):
    decode = role(*words, prefillContext=2)
    runners = {OLDEST: "V1", FIRST: "V2", NEWEST: "V2"}
    found = {r: rules(errors(r, model, runner=runners[r], decode=decode)) for r in runners}
    assert {release for release in found if "context-parallel" in found[release]} == refusing


@pytest.mark.parametrize(
    "words",
    [
        ["--cudagraph-capture-sizes", "1", "{}"],
        ["-cc.cudagraph_capture_sizes=[{}]"],
        ["--max-cudagraph-capture-size={}"],
        ["-cc.max_cudagraph_capture_size={}"],
    ],
)
def test_on_runner_v1_a_graph_holds_one_step(words):
    def found(size, runner="V1", **more):
        decode = role(mtp(3), *(word.format(size) for word in words)) | more
        return errors(FIRST, LITE, WITH_MTP, runner, decode=decode)

    (error,) = found(3)
    assert (error.rule, "at least 4" in error.fix) == ("capture-sizes", True)
    assert not found(4) + found(3, "V2") + found(3, graphMode="Eager")


def test_a_parser_plugin_on_0_23_needs_each_rank_in_one_pod():
    def found(release, parser, **sizes):
        words = f"--reasoning-parser={parser}", "--reasoning-parser-plugin=/models/main/own.py"
        return rules(errors(release, MOE, decode=role(*words, expert=True, **sizes)))

    assert found(OLDEST, "own", tensor=8, pipeline=2) == {"parser-plugin"}
    assert not found(OLDEST, "own", tensor=8, data=2)
    assert not found(OLDEST, "qwen3", tensor=16) | found(FIRST, "own", tensor=16)


@pytest.mark.parametrize("release", [OLDEST, FIRST, NEWEST])
@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["--tool-call-parser=herms"], "hermes"),
        (["--tool-call-parser=herms", "--reasoning-parser-plugin=/a.py"], "hermes"),
        (["--reasoning-parser=deepseek-r1"], "deepseek_r1"),
        (['-sc={"method": "eagel3", "num_speculative_tokens": 1}'], "eagle3"),
        (["--spec-method=eagel3", "--spec-tokens=1"], "eagle3"),
        (["--kv-cache-dtype=bflaot16"], "bfloat16"),
    ],
)
def test_a_misspelt_choice_is_corrected(release, words, meant):
    assert f"Write {meant}." in [error.fix for error in errors(release, DENSE, decode=role(*words))]


def test_only_the_releases_that_have_a_parser_are_named():
    (error,) = errors(FIRST, DENSE, decode=role("--tool-call-parser=qwen4"))
    assert NEWEST in error.fix
    assert OLDEST not in error.fix


@pytest.mark.parametrize(
    ("fields", "new_way"),
    [
        ({"decode": role("--log-config-file=/a")}, "--logging-config.pylogging_config_file"),
        ({"decode": role("--mamba-cache-mode=align")}, "Remove it"),
        ({"decode": role("--additional-config.enable_dsa_cp=true")}, "prefillContext"),
        ({"decode": {"env": [{"name": "DYNAMIC_EPLB", "value": "true"}]}}, "--enable-eplb"),
        ({"decode": role(tensor=16, decodeContext=2)}, "Set spec.decode.parallelism"),
        ({"runner": "V1"}, "Remove it, to use V2"),
    ],
)
def test_what_0_35_removed_is_refused_with_both_ways_out(fields, new_way):
    (error,) = errors(NEWEST, DENSE, **fields)
    assert new_way in error.fix
    assert f"set spec.runtime.release to {FIRST}" in error.fix
    assert not errors(FIRST, DENSE, **fields)


def test_no_earlier_release_is_offered_that_would_refuse_it_too():
    for word in ("--max-num-seqs=many", "--additional-config.npu_op_timeout_seconds=long"):
        (error,) = errors(NEWEST, DENSE, decode=role(word))
        assert "release" not in error.fix
