"""A service is judged by the profile of the engine release that it runs."""

import subprocess

import pytest
import yaml

from ascend_operator.engines import profile
from ascend_operator.engines.releases import BEHAVIOURS, SYNONYMS
from ascend_runtime import pins
from tests.support import releases
from tests.support.released import RELEASED
from tests.unit.admission.builders import judge, rules
from tests.unit.admission.test_rules import IMAGE, LITE, MOE, WIDE, args, env, on, option, sizes
from tests.unit.plan import services

OLD, MIDDLE, NEW = "0.23.0.post1", "0.30.0rc2", pins.VLLM_ASCEND
RECOMPUTING = {"recompute_scheduler_enable": True}


def split(part, size, layout, **options):
    config = {f"{part}_tensor_parallel_size": size}
    return option(f"parallelism: {{{layout}}}", finegrained_tp_config=config, **options)


def test_each_release_has_a_profile_a_row_and_a_lock():
    assert set(profile.RELEASES) == set(BEHAVIOURS) == {NEW, *releases.OTHERS}


def test_every_synonym_is_a_setting_of_some_release():
    assert [name for names in SYNONYMS for name in names if not profile.releases_with(name)] == []


@pytest.mark.parametrize(
    ("runtime", "judged", "warned"),
    [
        ({}, NEW, False),
        ({"image": f"{IMAGE}:v{OLD}-openeuler"}, OLD, False),
        ({"image": "example.org/engine:1.2.3", "release": MIDDLE}, MIDDLE, False),
        ({"image": "example.org/engine:1.2.3"}, NEW, True),
        ({"image": f"{IMAGE}:main"}, NEW, True),
        ({"image": f"{IMAGE}:v0.36.1"}, NEW, True),
        ({"image": f"{IMAGE}:v0.19.1rc1"}, OLD, True),
        ({"image": f"{IMAGE}:v{OLD}", "release": NEW}, NEW, True),
        ({"release": MIDDLE}, MIDDLE, False),
    ],
)
def test_the_field_decides_then_the_tag_then_the_pin(runtime, judged, warned):
    verdict = judge({"runtime": runtime})
    assert verdict.service.profile.release == judged
    assert rules(verdict.findings) == ({"engine-version"} if warned else set())


@pytest.mark.parametrize(
    ("change", "model", "accepting"),
    [
        ("prefill: {}, kvTransfer: {mode: D2H}", LITE, {MIDDLE, NEW}),
        ("prefill: {}, kvTransfer: {connector: MooncakeConnectorV2}", LITE, {MIDDLE, NEW}),
        ("ffn: {}", LITE, {NEW}),
        (sizes("data: 2, tensor: 8, expert: true"), "Qwen3-235B-A22B-FP8", {MIDDLE, NEW}),
        (option(npu_op_timeout_seconds=120), LITE, {NEW}),
        (option(weight_prefetch_config={"enabled": True}), LITE, {OLD}),
        (option(scheduler_config={"enable_balance_scheduling": True}), LITE, {MIDDLE, NEW}),
        (option(enable_flashcomm1=True), LITE, {MIDDLE, NEW}),
        (option(enable_fused_mc2=3), LITE, {NEW}),
        (args("--enable-eplb", more=WIDE), MOE, {NEW}),
        (args("--mamba-cache-mode=none"), LITE, {OLD, MIDDLE}),
        (args("--async-scheduling", more="parallelism: {pipeline: 2}"), LITE, {NEW}),
        (split("lmhead", 2, "data: 2, pipeline: 2"), LITE, {OLD, MIDDLE}),
        (split("lmhead", 1, "data: 1"), "Qwen3-8B", {NEW}),
        (split("mlp", 1, "data: 2"), LITE, {OLD, MIDDLE, NEW}),
        (split("mlp", 2, "data: 2"), LITE, {OLD}),
        ("prefill: {}, " + split("oproj", 2, "data: 2", **RECOMPUTING), LITE, {OLD}),
        ("prefill: {}, " + split("oproj", 2, "data: 2, tensor: 2", **RECOMPUTING), LITE, set()),
        ("prefill: {}, " + split("oproj", 2, "data: 2"), LITE, set()),
        (split("olora", 2, "data: 2"), LITE, set()),
        ("prefill: {}, " + split("shared_expert", 2, "data: 2"), LITE, set()),
        ("prefill: {}, " + split("qkv_iproj", 2, "data: 2"), LITE, set()),
        (sizes("prefillContext: 2"), LITE, {OLD, NEW}),
        (sizes("prefillContext: 2, data: 2"), LITE, {NEW}),
        (sizes("tensor: 8, decodeContext: 2"), MOE, {OLD, MIDDLE}),
        (
            args("--max-num-seqs=4", "--additional-config.enable_flashcomm1=true", more=WIDE),
            MOE,
            {NEW},
        ),
    ],
)
def test_what_only_some_releases_take(change, model, accepting):
    taking = {name for name in profile.RELEASES if judge(on(name) + change, model).accepted}
    assert taking == accepting


@pytest.mark.parametrize(
    ("chosen", "accepting"),
    [
        ({"modelRunner": "V1"}, {OLD, MIDDLE}),
        ({"modelRunner": "V2"}, {MIDDLE, NEW}),
        ({"sampler": "AscendC"}, {MIDDLE, NEW}),
    ],
)
def test_runners_and_our_sampler(chosen, accepting):
    verdicts = {name: judge({"runtime": {"release": name, **chosen}}) for name in profile.RELEASES}
    assert {name for name in verdicts if verdicts[name].accepted} == accepting


@pytest.mark.parametrize(
    ("release", "change", "advice"),
    [
        (NEW, option(WIDE, eplb_config={"dynamic_eplb": True}), "use --enable-eplb."),
        (NEW, env("DYNAMIC_EPLB", "true"), "use --enable-eplb."),
        (NEW, option(enable_mc2_hierarchy_comm=True), "mc2_comm_alg=hierarchy"),
        (NEW, option(enable_dsa_cp=True), "parallelism.prefillContext"),
        (NEW, args("--log-config-file=/a"), "--logging-config.pylogging_config_file"),
        (OLD, args("--kv-cache-dtype=int8"), "--additional-config.enable_sparse_sfa_c8"),
        (OLD, args("-ac.indexer_kv_dtype=int8"), "--additional-config.enable_sparse_li_c8"),
        (OLD, option(scheduler_config={"recompute_scheduler_enable": False}), "to the top"),
        (OLD, args("--prefix-cache-retention-interval=4096"), "VLLM_PREFIX_CACHE_RETENTION"),
        (MIDDLE, option(npu_op_timeout_seconds=120), f"set spec.runtime.release to {NEW}"),
    ],
)
def test_a_renamed_setting_is_refused_with_its_other_name(release, change, advice):
    assert any(advice in error.fix for error in judge(on(release) + change, MOE).errors)


def test_a_variable_that_only_0_23_read_is_a_warning_with_its_new_name():
    (warning,) = judge(on(NEW) + env("VLLM_ASCEND_ENABLE_NZ", 2)).findings
    assert (warning.severity, "weight_nz_mode" in warning.fix) == ("warning", True)


def test_the_sparse_cache_option_is_the_real_switch_only_in_0_23():
    change = option(WIDE, enable_sparse_sfa_c8=True)
    assert "option-no-effect" in rules(judge(on(MIDDLE) + change, "GLM-5").warnings)
    assert "option-no-effect" not in rules(judge(on(OLD) + change, "GLM-5").warnings)


@pytest.mark.parametrize(
    ("word", "flag", "value"),
    [
        ("--no-enable-prefix-caching", "--enable-prefix-caching", False),
        ("--disable-prefix-caching", "--enable-prefix-caching", False),
        ("--enable-sliding-window", "--disable-sliding-window", False),
        ("--disable-sliding-window", "--disable-sliding-window", True),
    ],
)
def test_0_35_takes_both_ways_to_turn_a_switch_off(word, flag, value):
    verdict = judge(on(NEW) + args(word))
    assert verdict.service.roles["decode"].settings == {flag: value}


def _refusing(example):
    specs = {name: example["spec"] | {"runtime": {"release": name}} for name in profile.RELEASES}
    return {name for name, spec in specs.items() if not services.judge(spec).accepted}


def test_examples_are_refused_only_where_the_recipes_page_says():
    refused = {name: _refusing(example) for name, example in services.published().items()}
    assert {name: found for name, found in refused.items() if found} == {
        "deepseek-v2-lite-1a1f": {OLD},
        "deepseek-v3.2-64a16f": {OLD, MIDDLE},
        "deepseek-v4-flash": {OLD, MIDDLE},
        "deepseek-v4-flash-1p1d": {OLD, MIDDLE},
        "deepseek-v4-flash-a2": {OLD},
        "glm-5.2": {OLD},
        "glm-5.2-1p1d": {OLD, MIDDLE},
        "minimax-m3-1p1d": {OLD},
        "qwen2.5-vl-1p1d-d2h": {OLD},
        "qwen3-235b": {OLD, MIDDLE},
        "qwen3.5-397b-1p1d": {OLD},
    }


@pytest.mark.parametrize("name", ["deepseek-r1-2p1d", "deepseek-r1-64a16f"])
@pytest.mark.parametrize("commit", RELEASED)
def test_a_copy_of_a_dropped_example_is_accepted_on_its_release(commit, name):
    show = ["git", "-C", services.ROOT, "show", f"{commit}:examples/{name}.yaml"]
    spec = yaml.safe_load(subprocess.check_output(show))["spec"]
    assert not services.judge(spec | {"runtime": {"release": MIDDLE}}).errors
