"""`aisctl init`, judged by `validate` and `explain`."""

import json
import re

import pytest
import yaml

from ascend_operator.cli.commands.init import recipes
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.model_config import shape_of
from tests.support import shapes


@pytest.fixture
def init(command, tmp_path):
    def run(model, chip, nodes, *more):
        config = shapes.write(model, tmp_path) / "config.json"
        options = ("--accelerator", chip, "--nodes", nodes, "--model-config", config, *more)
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
    spec, plan, remarks = init("DeepSeek-R1-W8A8", "A3", 8)
    assert "recipe deepseek-r1-2p1d gives" in remarks
    assert (spec["prefill"]["replicas"], spec["decode"]["replicas"], plan["nodes"]) == (4, 2, 8)
    assert spec["decode"]["parallelism"] == {"data": 32, "expert": True}
    assert spec["model"]["quantization"] == "ascend"
    assert "trustRemoteCode" not in spec["model"]


def test_on_fewer_nodes_memory_decides(init):
    spec, _, remarks = init("DeepSeek-R1-W8A8", "A2", 2)
    assert "would need 8 nodes" in remarks
    # Upstream's guide has this layout for two A2 nodes.
    assert spec["decode"] == {"parallelism": {"data": 4, "tensor": 4, "expert": True}}


def test_a_dense_model_is_repeated_until_the_nodes_are_full(init):
    spec, _, _ = init("Qwen3-32B", "A2", 3, "--max-length=8192")
    assert spec["model"] == {"uri": "pvc://models/Qwen3-32B", "maxLength": 8192}
    assert spec["decode"] == {"replicas": 12, "parallelism": {"tensor": 2}}
    assert init("Qwen3-32B", "A2", 3, "--replicas=2")[0]["decode"]["replicas"] == 2


def test_each_recipe_is_found_by_its_own_model():
    found = {recipes.published_for(shape_of(config)) is None for config in shapes.SHAPES.values()}
    assert found == {True, False}
    for name in recipes.BY_MODEL.values():
        with open(f"examples/{name}.yaml") as file:
            model = shapes.name_in(yaml.safe_load(file)["spec"]["model"]["uri"])
        assert recipes.published_for(shape_of(shapes.SHAPES[model]))[0] == name


def test_what_init_cannot_know_is_asked_for(command, init, tmp_path):
    assert "--model-config" in command("init", "pvc://models/a", "--accelerator=A3")[2]
    assert "Give hf://org/name" in command("init", "Qwen/Qwen3-8B", "--accelerator=A3")[2]
    assert "the model takes 40960" in init("Qwen3-8B", "A3", 1, "--max-length=50000")[2]
    local = f"hostpath://{shapes.write('Qwen3-8B', tmp_path)}"
    assert "name: qwen3-8b" in command("init", local, "--accelerator=a3")[1]
