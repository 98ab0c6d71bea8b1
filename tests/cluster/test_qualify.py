"""The gate, the preflight and a stock image in the sandbox. AIS_WHOLE_GATE=1 adds every step."""

import json
import os

import openai
import pytest

from ascend_runtime import pins
from ascend_sandbox.cluster.layout import Settings
from tests.cluster.cluster import Cluster, manifest, until
from tests.support import models

STOCK = f"registry.example/vllm-ascend:v{pins.VLLM_ASCEND}"
MODEL = {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 256}


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("qualify", Settings(nodes=("A2", "A3"))) as running:
        mislabelled = {"accelerator": "A3", "nodeSelector": {"accelerator-type": "module-910b-8"}}
        running.install(replicas=1, pools={"mislabelled": mislabelled})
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
    assert [check["outcome"] for check in report["checks"]] == ["passed"] * 22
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


def test_a_stock_image_serves(cluster):
    decode = {"args": ["--max-num-seqs=2"]}
    spec = {"accelerator": "A2", "model": MODEL, "decode": decode, "runtime": {"image": STOCK}}
    cluster.apply(manifest("stock", spec))
    cluster.settle("stock", 500, may_fail=False)
    with cluster.url("stock") as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        answer = client.completions.create(
            model="stock", prompt="w5 w6", max_tokens=3, temperature=0
        )
    assert answer.usage.completion_tokens == 3
    (pod,) = cluster.role("stock", "decode")
    assert "Preflight passed" in cluster.kubectl("logs", pod["metadata"]["name"], "-c", "engine")
    (launcher, *_) = cluster.processes("/opt/ais-launcher", pod)
    in_container = f"/proc/{launcher.pid}/root"
    assert not os.path.exists(f"{in_container}/opt/ascend-inference/ascend_runtime")
    assert os.path.exists(f"{in_container}/opt/ais-launcher/ascend_runtime")
    cluster.delete("stock")


@pytest.mark.skipif(not os.environ.get("AIS_WHOLE_GATE"), reason="set AIS_WHOLE_GATE=1")
@pytest.mark.timeout(7200)
def test_whole_gate(cluster, tmp_path):
    rows = ({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(9))
    (data := tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    result, report = qualify(cluster, tmp_path, f"--gsm8k={data}")
    assert result.returncode == 0, result.stdout + result.stderr
    assert [check["outcome"] for check in report["checks"]] == ["passed"] * 31
