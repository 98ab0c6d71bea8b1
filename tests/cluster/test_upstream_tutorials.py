"""`import`, `init`'s families and the examples, held against the pinned release's tutorials.

No cluster starts here. The tests are in this suite because fetching needs the engine's Python.
"""

import re
from collections import defaultdict

import pytest
import yaml

from ascend_operator.api.spec import Spec
from ascend_operator.cli.commands.init import families
from ascend_operator.cli.main import main
from ascend_operator.engines import args, profile
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.model import Shape
from tests.support import tutorials
from tests.unit.plan import services

# The architecture of each tutorial's model. Its page's name stands for the checkpoint's.
ARCHITECTURES = {
    "DeepSeek-V4-Flash": "DeepseekV4ForCausalLM",
    "DeepSeek-V4-Pro": "DeepseekV4ForCausalLM",
    "DeepSeek-V4.1-Flash": "DeepseekV41ForCausalLM",
    "Dots3-Note": "Dots3NoteForCausalLM",
    "GLM5.2": "GlmMoeDsaForCausalLM",
    "GLM5.3-Flash": "Glm5NextForConditionalGeneration",
    "Gemma4": "Gemma4ForConditionalGeneration",
    "HY4-Flash": "HYV4FlashForCausalLM",
    "Hy4": "HYV4ForCausalLM",
    "Hy4-preview": "HYV4ForCausalLM",
    "Kimi-K3": "KimiK3ForConditionalGeneration",
    "Kimi-K3.1-Pro": "KimiK31ForConditionalGeneration",
    "MiniMax-M3": "MiniMaxM3SparseForConditionalGeneration",
    "MiniMax-M3.1-Flash": "MiniMaxM3SparseForCausalLM",
    "Qwen-VL-Dense": "Qwen3VLForConditionalGeneration",
    "Qwen3-Dense": "Qwen3ForCausalLM",
    "Qwen3-VL-30B-A3B-Instruct": "Qwen3VLMoeForConditionalGeneration",
    "Qwen3.5-27B-Qwen3.6-27B": "Qwen3_5ForConditionalGeneration",
    "Qwen3.5-397B-A17B": "Qwen3_5MoeForConditionalGeneration",
    "Qwen3.5-Dense": "Qwen3_5ForConditionalGeneration",
    "Qwen3.6-35B-A3B": "Qwen3_5MoeForConditionalGeneration",
    "Qwen3.8-2.4T-A95B": "Qwen3_5MoeForCausalLM",
    "Qwen3.8-27B": "Qwen3_5ForConditionalGeneration",
    "Qwen3.8-Flash-Next": "Qwen4ExpForConditionalGeneration",
    "Qwen4-35B-A3B": "Qwen4MoeForConditionalGeneration",
    "Step-5-Preview": "Step5ForConditionalGeneration",
}
WITHOUT_CHAT = {"Cohere-Transcribe", "SigLIP2"}
IMPORTED = (
    *("DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "GLM5.2"),
    *("Kimi-K3", "MiniMax-M3", "Qwen3.5-397B-A17B"),
)
# Each example's page, section and chip, and the sizes that the page gives its launcher.
EXAMPLES = {
    "deepseek-v4-flash": ("DeepSeek-V4-Flash", "5.1", "A3"),
    "deepseek-v4-flash-a2": ("DeepSeek-V4-Flash", "5.1", "A2"),
    "deepseek-v4-flash-1p1d": ("DeepSeek-V4-Flash", "5.2", "A3", "8=8"),
    "glm-5.2": ("GLM5.2", "5.1.1", "A3"),
    "glm-5.2-1p1d": ("GLM5.2", "5.1.3", "A3", "3=16", "7=2"),
    "minimax-m3-1p1d": ("MiniMax-M3", "5.3.1", "A3"),
    "qwen3.5-27b": ("Qwen3.5-27B-Qwen3.6-27B", "5.1", "A3 / Atlas 800I A2 / Qwen3.5"),
    "qwen3.5-397b": ("Qwen3.5-397B-A17B", "5.1", "A3"),
    "qwen3.5-397b-1p1d": ("Qwen3.5-397B-A17B", "5.4", ""),
}
ADDED = {"--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser"}
LEFT_OUT = {
    *("--seed", "--allowed-local-media-path", "VLLM_RPC_TIMEOUT", "VLLM_USE_FASTOKENS"),
    *("ASCEND_GLOBAL_RESOURCE_CONFIG", "ASCEND_LOCAL_COMM_RES", "DP_RANK"),
}


@pytest.fixture(scope="module")
def scripts():
    found = {name: list(tutorials.scripts(page)) for name, page in tutorials.pages().items()}
    return {name: each for name, each in found.items() if each}


@pytest.fixture
def imported(tmp_path, capsys):
    def run(scripts, chip, *values):
        paths = [tmp_path / f"{number}.sh" for number in range(len(scripts))]
        for path, script in zip(paths, scripts, strict=True):
            path.write_text(script.text)
        options = [f"--accelerator={chip}", "--model=pvc://models/a"]
        if any(re.search(r'"model\\?" *:', script.text) for script in scripts):
            options.append("--draft-model=pvc://models/b")
        status = main(["import", *map(str, paths), *options, *(f"--set={v}" for v in values)])
        return status, *capsys.readouterr()

    return run


def test_every_tutorial_with_a_chat_model_has_an_architecture_that_the_release_knows(scripts):
    assert scripts.keys() == ARCHITECTURES.keys() | WITHOUT_CHAT
    assert set(ARCHITECTURES.values()) <= set(profile.named().architectures)


@pytest.mark.parametrize("page", ARCHITECTURES)
def test_a_family_has_its_tutorials_parsers_and_speculation(scripts, page):
    family = families.of(Shape(architecture=ARCHITECTURES[page]), page)
    text = "\n".join(script.text for script in scripts[page]).replace('\\"', '"')
    for flag in ("--tool-call-parser", "--reasoning-parser", "--tokenizer-mode"):
        if used := set(re.findall(rf"""{flag.replace("-", "[-_]")}[ =]+["']?(\w+)""", text)):
            assert used == {family.parser_flags[flag]}
    # Qwen3's page shows EAGLE-3, with a third party's draft, as an option.
    methods = set(re.findall(r'"method"\s*:\s*"(\w+)', text)) - {"eagle3"}
    theirs = {args.speculation_method({"method": method}) for method in methods}
    ours = [args.speculation_method({"method": way.method}) for way in family.speculation]
    # A family's later methods are for earlier checkpoints, which a tutorial may no longer show.
    assert set(ours[:1]) <= theirs <= set(ours)


def _deployments(page, scripts):
    """A deployment's scripts share a section and a chip. Qwen's page gives each role a section."""
    found = defaultdict(list)
    for script in scripts:
        tabs = re.sub(r"(^| / )(Node.*|Prefill|Decode)$", "", script.tabs)
        section = script.section[:3] if page.startswith("Qwen") else script.section
        found[section, tabs].append(script)
    return found


def test_import_reads_the_tutorials_given_only_what_a_launcher_would_pass(scripts, imported):
    unread, count = [], 0
    for page in IMPORTED:
        for (section, tabs), own in _deployments(page, scripts[page]).items():
            chip = (
                "A5" if "950" in tabs or "mxfp8" in own[0].text else "A2" if "A2" in tabs else "A3"
            )
            # The model is not given, so any sizes will do. Kimi's draft has a node's tensor size.
            values = {"1": 0, "PP_RANK": 0, "3": 16, "7": CHIPS[chip].devices_per_node, "8": 1}
            status, _, remarks = imported(own, chip)
            if asked := values.keys() & set(re.findall(r"--set (?:\S+:)?(\w+)=", remarks)):
                status, _, remarks = imported(own, chip, *(f"{n}={values[n]}" for n in asked))
            assert status != 1, (page, section, tabs, remarks)
            count += 1
            unread += [(page, section)] if status else []
    assert count == 62
    # The first has two alternative sets of scripts, and the others end in an ellipsis.
    assert unread == [
        ("DeepSeek-V4-Flash", "5.3"),
        ("MiniMax-M3", "5.6.2.1"),
        ("MiniMax-M3", "5.6.3.1"),
    ]


def _settings(role):
    return args.settings(role.args, profile.named()) | {v.name: v.value for v in role.env}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_its_tutorials_deployment(scripts, imported, name):
    page, section, tab, *values = EXAMPLES[name]
    path, docs = services.EXAMPLES / f"{name}.yaml", (services.ROOT / "docs/recipes.md").read_text()
    verdict = services.judge(services.manifest(path)["spec"])
    assert not verdict.errors
    assert len(path.read_text().splitlines()) <= 40
    (own,) = (
        found
        for (at, tabs), found in _deployments(page, scripts[page]).items()
        if at == section and tab in tabs
    )
    ours = verdict.spec
    theirs = Spec.model_validate(
        yaml.safe_load(imported(own, ours.accelerator, *values)[1])["spec"]
    )
    assert ours.model == theirs.model.model_copy(
        update=ours.model.model_dump(include={"uri", "draft_uri"}, by_alias=False)
    )
    assert ours.engines().keys() == theirs.engines().keys()
    if ours.prefill:
        rendered = services.settings(services.launched(services.pods(ours, "decode")[0])[0].command)
        transfer = rendered["--kv-transfer-config"]
        assert transfer["kv_connector"] == theirs.kv_transfer.connector
        for key, wanted in theirs.kv_transfer.extra_config.items():
            found = transfer["kv_connector_extra_config"][key]
            # The operator adds a role's sizes to its section.
            assert found.items() >= wanted.items() if key in ours.engines() else found == wanted
    for role, engine in ours.engines().items():
        published = theirs.engines()[role]
        assert engine.parallelism == published.parallelism
        assert ours.graph_mode(role) == theirs.graph_mode(role)
        have, wanted = _settings(engine), _settings(published)
        assert {key: have[key] for key in have.keys() - (ADDED - wanted.keys())} == {
            key: wanted[key] for key in wanted.keys() - LEFT_OUT
        }
    assert [word for word in (path.name, *ADDED, *LEFT_OUT) if word not in docs] == []
