"""`aisctl init`, judged by `validate` and `explain`."""

import json
import re

import pytest
import yaml

from ascend_operator.cli.commands import explanation
from ascend_operator.cli.commands.init import families, recipes
from ascend_operator.engines import args, profile
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.model_config import shape_of
from tests.support import shapes
from tests.unit.plan import services


@pytest.fixture
def init(command, tmp_path):
    def run(model, chip, nodes, *more, changes=None):
        config = tmp_path / "config.json"
        config.write_text(json.dumps(shapes.SHAPES[model] | (changes or {})))
        options = ["--accelerator", chip, "--model-config", config, *more]
        options += ["--nodes", nodes] if nodes else []
        status, output, remarks = command("init", f"pvc://models/{model}", *options)
        if status:
            assert output == ""
            return None, None, remarks
        (tmp_path / "service.yaml").write_text(output)
        judged = command("explain", tmp_path / "service.yaml", "--model-config", config, "-o=json")
        assert judged[0] == 0, judged[2]
        return yaml.safe_load(output)["spec"], json.loads(judged[1])["services"][0], remarks

    return run


@pytest.mark.parametrize("chip", ["A2", "A3"])
@pytest.mark.parametrize("model", shapes.SHAPES)
def test_every_model_gets_an_accepted_manifest_or_the_nodes_that_it_needs(init, model, chip):
    nodes = 1
    spec, plan, remarks = init(model, chip, nodes, "--trust-remote-code")
    if "No manifest is accepted" in remarks:
        assert re.search(r"spec\.\S+: .* Fix: ", remarks)
        return
    if spec is None:
        nodes = int(re.search(r"give --nodes (\d+)", remarks)[1])
        assert init(model, chip, nodes - 1, "--trust-remote-code")[0] is None
        spec, plan, remarks = init(model, chip, nodes, "--trust-remote-code")
    assert plan["nodes"] <= nodes
    assert "[mc2-buffer]" not in remarks
    for role in plan["roles"].values():
        assert role["parallelism"]["tensor"] <= CHIPS[chip].devices_per_node
        assert role["parallelism"]["expert"] == bool(shape_of(shapes.SHAPES[model]).experts)
        assert f"{role['memoryPerDevice']['kvCacheTokens']:,} tokens" in remarks


def test_a_published_recipe_is_taken_where_it_fits(init):
    spec, plan, remarks = init("GLM-5.2-W8A8C8", "A3", 8)
    assert "recipe glm-5.2-1p1d gives" in remarks
    assert (spec["prefill"]["replicas"], spec["decode"]["replicas"], plan["nodes"]) == (2, 2, 8)
    assert spec["decode"]["parallelism"] == {"data": 16, "tensor": 2, "expert": True}
    assert spec["model"]["quantization"] == "ascend"
    assert "trustRemoteCode" not in spec["model"]


def test_on_fewer_nodes_memory_decides(init):
    spec, _, remarks = init("DeepSeek-R1-W8A8", "A2", 2)
    assert "recipe" not in remarks
    # Upstream's guide has this layout for two A2 nodes.
    assert spec["decode"]["parallelism"] == {"data": 4, "tensor": 4, "expert": True}


def test_a_dense_model_is_repeated_until_the_nodes_are_full(init):
    spec, _, _ = init("Qwen3-32B", "A2", 3, "--max-length=8192")
    assert spec["model"] == {"uri": "pvc://models/Qwen3-32B", "maxLength": 8192}
    assert (spec["decode"]["replicas"], spec["decode"]["parallelism"]) == (12, {"tensor": 2})
    assert init("Qwen3-32B", "A2", 3, "--replicas=2")[0]["decode"]["replicas"] == 2


def test_no_replicas_are_written_unless_a_number_is_asked_for(init):
    spec, _, remarks = init("Qwen3-32B", "A2", None, "--max-length=8192")
    assert "replicas" not in spec["decode"]
    assert "kubectl scale air/qwen3-32b-decode --replicas=4" in remarks
    assert "undoes kubectl scale" in init("Qwen3-32B", "A2", 1, "--max-length=8192")[2]


def flags(role):
    return args.settings(role.get("args", []), profile.named())


@pytest.mark.parametrize("name", [name for names in recipes.BY_MODEL.values() for name in names])
def test_each_recipe_is_given_for_its_own_checkpoint_chip_and_nodes(init, name):
    with open(f"examples/{name}.yaml") as file:
        published = yaml.safe_load(file)["spec"]
    service = services.judge(published).service
    split = "--split" if "prefill" in published else "--no-split"
    model, nodes = shapes.name_in(published["model"]["uri"]), explanation.nodes_needed(service)
    spec, _, remarks = init(model, published["accelerator"], nodes, split)
    assert f"recipe {name} gives" in remarks
    for role in service.roles:
        assert spec[role]["parallelism"] == published[role]["parallelism"]
        assert flags(spec[role]).items() >= flags(published[role]).items()


@pytest.mark.parametrize(
    ("model", "chip", "nodes", "parsers", "method", "splits"),
    [
        ("DeepSeek-V4-Flash-W8A8", "A2", 1, ("deepseek_v4", "deepseek_v4"), "mtp", False),
        ("DeepSeek-V4-Flash-0731-W8A8", "A2", 2, ("deepseek_v4", "deepseek_v4"), "dspark", False),
        ("DeepSeek-V4-Flash-0731-W8A8", "A2", 4, ("deepseek_v4", "deepseek_v4"), "dspark", True),
        ("DeepSeek-V4-Flash-W8A8", "A3", 2, ("deepseek_v4", "deepseek_v4"), "mtp", True),
        ("GLM-5.2-W4A8C8", "A3", 1, ("glm47", "glm47"), "mtp", False),
        ("GLM-5.2-W8A8C8", "A3", 2, ("glm47", "glm47"), "mtp", False),
        ("GLM-5.2-W8A8C8", "A3", 4, ("glm47", "glm47"), "mtp", True),
        ("GLM-5.2", "A3", 4, ("glm47", "glm47"), "mtp", True),
        ("GLM-5.2-W8A8C8", "A2", 8, ("glm47", "glm47"), "mtp", True),
        ("Qwen3.5-27B-W8A8", "A2", 4, ("qwen3_coder", "qwen3"), "mtp", False),
        ("Qwen3-235B-A22B-W8A8", "A2", 8, ("hermes", "qwen3"), None, False),
        ("Qwen3-VL-30B-A3B-Instruct", "A2", 1, ("hermes", None), None, False),
    ],
)
def test_a_family_has_its_flags_on_any_layout(init, model, chip, nodes, parsers, method, splits):
    spec, _, remarks = init(model, chip, nodes)
    assert ("prefill" in spec) == splits
    for given in (flags(spec[role]) for role in ("prefill", "decode") if role in spec):
        assert given["--enable-auto-tool-choice"]
        assert (given["--tool-call-parser"], given.get("--reasoning-parser")) == parsers
        assert ((found := args.speculation(given)) and args.speculation_method(found)) == method
        assert given.get("--enable-prefix-caching", True) or splits
    has_served = model.startswith(("DeepSeek-V4", "GLM", "Qwen3-235B", "Qwen3.5"))
    assert ("has not served" in remarks) != has_served


def test_the_user_decides_whether_to_split(init):
    assert "prefill" not in init("GLM-5.2-W8A8C8", "A3", 4, "--no-split")[0]
    spec, plan, _ = init("Qwen3-32B", "A2", 1, "--split", "--max-length=8192")
    assert spec["prefill"] == spec["decode"]
    assert (plan["devices"], spec["decode"]["replicas"]) == (8, 2)
    assert "give --nodes 2" in init("GLM-5.2-W8A8C8", "A3", 1, "--split")[2]


def test_a_checkpoints_name_gives_the_width_of_its_weights(init):
    def weights(model):
        plan = init(model, "A3", 1)[1]
        return plan["roles"]["decode"]["memoryPerDevice"]["weightBytes"]

    assert 0.5 < weights("GLM-5.2-W4A8C8") / weights("GLM-5.2-W8A8C8") < 0.6


def test_an_unknown_family_is_told_that_tools_need_a_parser(init):
    spec, _, remarks = init("Mixtral-8x7B-v0.1", "A2", 1)
    assert "args" not in spec["decode"]
    assert "add --enable-auto-tool-choice and its --tool-call-parser" in remarks
    assert flags(init("Qwen3-Embedding-8B", "A2", 1)[0]["decode"]) == {"--runner": "pooling"}


def test_a_family_with_a_separate_draft_speculates_once_it_is_named(init):
    kimi = {"changes": {"architectures": ["KimiK3ForConditionalGeneration"]}}
    spec, _, remarks = init("DeepSeek-V2-Lite", "A3", 1, **kimi)
    assert (args.speculation(flags(spec["decode"])), "--draft-model" in remarks) == (None, True)
    spec = init("DeepSeek-V2-Lite", "A3", 1, "--draft-model=pvc://models/draft", **kimi)[0]
    assert spec["model"]["draftUri"] == "pvc://models/draft"
    assert args.speculation(flags(spec["decode"]))["method"] == "dspark"
    assert "no draft model" in init("Qwen3-8B", "A3", 1, "--draft-model=pvc://models/draft")[2]


def test_every_family_names_what_the_release_has():
    engine = profile.named()
    for family in families.FAMILIES:
        assert any(name.startswith(family.architectures) for name in engine.architectures)
        for flag in ("--tool-call-parser", "--reasoning-parser"):
            assert family.parser_flags.get(flag) in (None, *engine.choices(flag)), family.name
        assert all(engine.has(f"--spec-method={way.method}") for way in family.speculation)


def test_explain_reads_the_model_that_the_manifest_names(command, tmp_path):
    local = f"hostpath://{shapes.write('Qwen3-8B', tmp_path)}"
    (tmp_path / "service.yaml").write_text(command("init", local, "--accelerator=A3")[1])
    assert "KV TOKENS PER DATA RANK" in command("explain", tmp_path / "service.yaml")[1]
    (tmp_path / "Qwen3-8B/config.json").unlink()
    status, output, remarks = command("explain", tmp_path / "service.yaml")
    assert (status, "give --model-config" in output, "config.json" in remarks) == (0, True, True)


def test_what_init_cannot_know_is_asked_for(command, init, tmp_path):
    assert "--model-config" in command("init", "pvc://models/a", "--accelerator=A3")[2]
    assert "Give hf://org/name" in command("init", "Qwen/Qwen3-8B", "--accelerator=A3")[2]
    assert "the model takes 40960" in init("Qwen3-8B", "A3", 1, "--max-length=50000")[2]
    local = f"hostpath://{shapes.write('Qwen3-8B', tmp_path)}"
    assert "name: qwen3-8b" in command("init", local, "--accelerator=a3")[1]
