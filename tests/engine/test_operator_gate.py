"""The gate's operator step, on the references that aisctl sends, with faults in the device."""

import importlib.util
from pathlib import Path

import pytest
import torch

from ascend_runtime.device import npu, operator_gate, upstream_calls

ROOT = Path(__file__).parents[2]
CALLS = {call.title: call for call in upstream_calls.calls(torch.bfloat16)}
SAMPLER = ["AscendC sampler", "AscendC sampler, timed"]


@pytest.fixture(scope="module")
def references(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "operator")
        step = importlib.import_module("ascend_operator.qualify.operators")
        folder = tmp_path_factory.mktemp("sent_references")
        for name, text in step.reference_files().items():
            assert "ascend_sandbox" not in text
            (folder / name).write_text(text)
        return operator_gate.load_references(folder)


def outcomes(references):
    return {result["name"]: result for result in operator_gate.run(references)}


def test_every_operator_agrees(references):
    found = {name: result["outcome"] for name, result in outcomes(references).items()}
    assert found == dict.fromkeys([*CALLS, *SAMPLER], "passed") | {"AscendC CAMP2P": "skipped"}


def spoiled(operator, call):
    """One wrong row, in the last thing that is compared."""

    def wrong(**arguments):
        returned, key = operator(**arguments), call.compared[-1]
        results = returned if isinstance(returned, tuple | list) else [returned]
        output = results[key] if isinstance(key, int) else arguments[key]
        output[(-1,) * (output.dim() - 1)] += 1
        return returned

    return wrong


@pytest.mark.parametrize("title", CALLS)
def test_one_wrong_row_fails_that_operator(references, monkeypatch, title):
    call = CALLS[title]
    namespace, name = call.operator.split(".")
    library = getattr(torch.ops, namespace)
    monkeypatch.setattr(library, name, spoiled(getattr(library, name), call))
    with pytest.raises(operator_gate.MismatchError):
        operator_gate._compare(call, references, npu.bind(0))


def test_nan_and_a_raising_operator_fail_and_the_rest_still_run(references, monkeypatch):
    monkeypatch.setattr(torch.ops.npu, "npu_swiglu", lambda input, dim: input[:, :1024] * torch.nan)
    monkeypatch.setattr(torch.ops.npu, "npu_mrope", lambda **_: 1 / 0)
    monkeypatch.setenv("AIS_OPS_DIR", "")
    failed = [
        name for name, result in outcomes(references).items() if result["outcome"] == "failed"
    ]
    assert failed == ["RoPE, multimodal", "SwiGLU", *SAMPLER]
