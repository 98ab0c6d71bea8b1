"""What the gate makes of a cluster's nodes, and of GSM8K data."""

import contextlib
import json
from dataclasses import replace
from decimal import Decimal

import huggingface_hub
import pytest

from ascend_operator.qualify import gsm8k, objects, target, workload
from ascend_operator.qualify.backend import GateError
from ascend_runtime import pins

LOAD = replace(workload.for_hardware(), shots=1, questions=2)
ROWS = [{"question": f"{n} thousand?", "answer": f"1 x {n}\n#### {n},000"} for n in range(1, 5)]


def chart(**site):
    return {"data": {"site.json": json.dumps(site)}}


def node(kind, devices="8", **labels):
    status = {"allocatable": {"huawei.com/Ascend910": devices}}
    return {"metadata": {"labels": {"accelerator-type": kind, **labels}}, "status": status}


A2, A3 = node("module-910b-8"), node("module-a3-16", **{target.EMULATED_LABEL: "true"})


def test_the_chip_that_runs_most_is_chosen_and_only_its_nodes_say_if_it_is_emulated():
    first, named = (target.choose([chart()], [A2, A3], pool, None) for pool in (None, "a2"))
    assert (first.image, first.emulated) == (f"ascend-runtime:{pins.VERSION}-a3", True)
    assert (named.placement(), named.emulated) == ({"accelerator": "A2", "pool": "a2"}, False)


@pytest.mark.parametrize(
    ("settings", "nodes", "pool", "said"),
    [
        ([{"data": {"dashboard.json": ""}}], [A2], None, "operator is not installed"),
        ([chart(), chart(networkPolicy=False)], [A2], None, "--operator-namespace"),
        ([chart()], [node("module-910b-8", "0")], None, "No node with NPUs"),
        ([chart()], [A2], "a3", "Choose from: a2"),
    ],
)
def test_a_cluster_that_cannot_be_qualified(settings, nodes, pool, said):
    with pytest.raises(GateError, match=said):
        target.choose(settings, nodes, pool, None)


@pytest.mark.parametrize(
    ("flag", "rack", "scheduler", "refused"),
    [
        ("-volcanoType=true", "7", {}, True),
        ("-volcanoType=true", "7", {"scheduler": "volcano"}, False),
        ("-volcanoType=true", "8", {}, False),
        ("-volcanoType=false", "7", {}, False),
    ],
)
def test_a_device_plugin_that_wants_volcano_stops_a_pool_without_it(flag, rack, scheduler, refused):
    container = {"image": "ascend-k8sdeviceplugin:v26.1.0", "args": [f"device-plugin {flag}"]}
    pod = {"containers": [container], "nodeSelector": {"rack": rack}}
    plugin = {"metadata": {"namespace": "kube-system", "name": "dp"}}
    plugin["spec"] = {"template": {"spec": pod}}
    where = target.choose([chart(**scheduler)], [node("module-910b-8", rack="7")], None, None)
    refusal = pytest.raises(GateError, match=r"kube-system/dp .* --set scheduler=volcano")
    with refusal if refused else contextlib.nullcontext():
        target.check_scheduler(where, [plugin])


def test_a_task_pod_is_placed_as_the_sites_engines_are():
    pools = {
        "big": {
            "accelerator": "A2",
            "nodeSelector": {"rack": "7"},
            "scheduler": "volcano",
            "queue": "q",
        }
    }
    where = target.choose(
        [chart(pools=pools, imagePullSecrets=["s"])], [node("x", rack="7")], None, "stock:1"
    )
    pod = objects.task_pod("p", where, ["true"], has_files=False, output=None)
    assert pod["spec"]["nodeSelector"] == {"rack": "7"}
    assert pod["spec"]["imagePullSecrets"] == [{"name": "s"}]
    assert pod["metadata"]["annotations"]["scheduling.volcano.sh/queue-name"] == "q"
    assert len(pod["spec"]["initContainers"]) == 1
    assert objects.service("s", where, {})["spec"]["runtime"] == {"image": "stock:1"}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.", "7"),
        ("#### -1,200.50 in 3 days", "-1200.5"),
        ("$18.00", "18"),
        ("no", None),
    ],
)
def test_final_number(text, number):
    assert gsm8k.final_number(text) == (number and Decimal(number))


def test_examples_are_never_asked_whether_from_a_file_or_the_hub(tmp_path, monkeypatch):
    (file := tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    files = {("org/gsm8k", "test.jsonl", "dataset"): file}
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *a, repo_type: files[*a, repo_type]
    )
    problems = gsm8k.load(str(file), LOAD)
    assert [problem.solution for problem in problems] == [1000, 2000]
    assert problems[0].prompt.endswith("#### 4,000\n\nQuestion: 1 thousand?\nAnswer:")
    assert len(gsm8k.load(str(file), replace(LOAD, questions=99))) == 3
    assert gsm8k.load("hf://org/gsm8k/test.jsonl", LOAD) == problems


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (None, "No such file"),
        ("[1]", "row 1 is not a GSM8K problem"),
        ('{"question": "q", "answer": "#### none"}', "row 1 has no number"),
        (json.dumps(ROWS[0]), "it has 1 rows"),
    ],
)
def test_unusable_data(tmp_path, text, said):
    if text:
        (tmp_path / "data").write_text(text)
    with pytest.raises(GateError, match=f"--gsm8k .*{said}"):
        gsm8k.load(str(tmp_path / "data"), LOAD)


def test_changed_answers_fail_even_when_none_was_right():
    problems = [gsm8k.Problem("", Decimal(0))] * 3
    assert gsm8k.judge("", problems, list("abc"), list("abc"), 0).outcome == "passed"
    assert gsm8k.judge("", problems, list("abc"), list("axy"), 0).outcome == "failed"
