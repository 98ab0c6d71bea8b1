"""A finding says what to write, and one run reports all that it can."""

import pytest

from ascend_operator.admission import findings
from tests.unit.admission.builders import judge
from tests.unit.admission.test_rules import args


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["-tp", "8"], "spec.decode.parallelism.tensor to 8."),
        (["--data-parallel-size 2"], "spec.decode.parallelism.data to 2."),
        (["--enable-expert-parallel"], "spec.decode.parallelism.expert to true."),
        (["--max-model-len=40K"], "spec.decode.maxLength to 40960."),
        (["--served-model-name", "ds_r1"], "spec.model.servedName to ds_r1."),
        (["--enforce-eager"], "spec.decode.graphMode to Eager."),
        (
            ['--kv-transfer-config={"kv_connector": "MooncakeConnectorV2"}'],
            "spec.kvTransfer.connector to MooncakeConnectorV2.",
        ),
    ],
)
def test_an_owned_flag_is_given_its_field_and_its_value(words, advice):
    (error,) = judge(args(*words)).errors
    assert advice in error.fix


def test_lines_pasted_from_a_script_are_all_judged_in_one_run():
    pasted = ("--port 8004", "--seed 1024", "--max-num-seq-s 8", "--gpu-memory-utilization 90")
    found = {
        (e.field.removeprefix("spec.decode.args"), e.rule) for e in judge(args(*pasted)).errors
    }
    assert found == {
        ("[0]", "args-owned"),
        *((f"[{index}]", "args-syntax") for index in (1, 2, 3)),
        ("[2]", "args-unknown"),
        ("[3]", "args-value"),
    }


@pytest.mark.parametrize(
    ("change", "home"),
    [
        ("decode: {resources: {}}", "spec.decode.podTemplate.spec.containers[0].resources"),
        ("decode: {nodeSelector: {}}", "spec.decode.podTemplate.spec.nodeSelector"),
        ("router: {labels: {}}", "spec.router.podTemplate.metadata.labels"),
    ],
)
def test_a_field_of_the_pod_is_sent_to_the_pod_template(change, home):
    (error,) = judge(change).errors
    assert error.fix.startswith(f"Move it to {home}")


def test_a_flag_that_one_role_lacks_is_not_called_none():
    (error,) = judge("prefill: {}, " + args("--chat-template=/a")).errors
    assert "given only to decode" in error.message
    assert "spec.prefill.args" in error.fix


MANY = {f"f{number}": 1 for number in range(15000)}


@pytest.mark.parametrize(
    "change",
    [
        MANY,
        {"decode": {"podTemplate": {"spec": MANY}}},
        {"decode": {"podTemplate": {"spec": {"tolerations": [{name: 1} for name in MANY]}}}},
    ],
)
def test_many_unknown_fields_cost_few_searches_for_what_was_meant(change, monkeypatch):
    searches, search = [], findings.difflib.get_close_matches
    monkeypatch.setattr(
        findings.difflib, "get_close_matches", lambda *given: searches.append(1) or search(*given)
    )
    errors = judge(change).errors
    # A refused spec is judged again, on the earlier release.
    assert 0 < len(searches) <= 2 * findings.MOST_OF_A_KIND
    assert findings.MOST_OF_A_KIND <= len(errors) <= findings.MOST_OF_A_KIND + 1
