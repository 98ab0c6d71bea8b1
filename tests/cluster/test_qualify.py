"""The gate and the preflight, on MindCluster's defaults. AIS_WHOLE_GATE=1 adds every step."""

import json
import os

import pytest

from ascend_runtime import pins
from ascend_sandbox.cluster.layout import Settings
from tests.cluster.cluster import Cluster, manifest, until
from tests.support import models
from tests.support.marks import extended

MODEL = {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 256}


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("qualify", Settings(nodes=("A2", "A3"), mindcluster=True)) as running:
        mislabelled = {"accelerator": "A3", "nodeSelector": {"kubernetes.io/hostname": "a2-0"}}
        running.install(replicas=1, scheduler="volcano", pools={"mislabelled": mislabelled})
        running.provide_models(models.folder())
        yield running


def qualify(cluster, folder, *arguments):
    result = cluster.aisctl("qualify", f"--report={folder}/report", *arguments)
    left = cluster.get("ais,pods,configmaps,networkpolicies")
    assert [item for item in left if item["metadata"]["name"].startswith("qualify-")] == []
    return result, json.loads((folder / "report.json").read_text())


def test_operator_step(cluster, tmp_path):
    result, report = qualify(cluster, tmp_path, "--steps=operators")
    assert result.returncode == 0, result.stdout + result.stderr
    assert (report["accelerator"], report["emulated"]) == ("A3", True)
    assert report["device"]["versions"]["vllm-ascend"] == pins.VLLM_ASCEND
    assert [check["outcome"] for check in report["checks"]] == ["passed"] * 23
    assert "emulated NPU" in (tmp_path / "report.md").read_text()


def test_a_preflight_failure_is_one_line_of_status(cluster):
    spec = {"accelerator": "A3", "pool": "mislabelled", "model": MODEL, "decode": {}}
    cluster.apply(manifest("misplaced", spec | {"repair": {"maxRestarts": 0}}))
    said = "spec.accelerator is A3, and this node has Ascend910B1 (A2)."
    until(
        lambda: said in json.dumps(cluster.instances("misplaced")),
        explain=lambda: cluster.describe("misplaced"),
    )
    assert said in cluster.aisctl("status", "misplaced").stdout
    cluster.delete("misplaced")


@extended
def test_graphs_step(cluster, tmp_path):
    result, report = qualify(cluster, tmp_path, "--steps=graphs", "--connectors=CAMP2P")
    print(result.stderr + result.stdout)
    assert result.returncode == 0
    (check,) = report["checks"]
    assert (check["step"], check["outcome"]) == ("graphs", "passed")
    assert check["figures"]["split_replays"] > 0


@extended
def test_pool_in_the_transfer_step(cluster, tmp_path):
    result, report = qualify(cluster, tmp_path, "--steps=transfer", "--modes=Pool")
    assert result.returncode == 0, result.stdout + result.stderr
    (check,) = report["checks"]
    assert check["figures"]["tokens_moved"] >= 256


@pytest.mark.skipif(not os.environ.get("AIS_WHOLE_GATE"), reason="set AIS_WHOLE_GATE=1")
@pytest.mark.timeout(7200)
def test_whole_gate(cluster, tmp_path):
    rows = ({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(9))
    (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result, report = qualify(cluster, tmp_path, f"--gsm8k={data}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [check["outcome"] for check in report["checks"]] == ["passed"] * 35
