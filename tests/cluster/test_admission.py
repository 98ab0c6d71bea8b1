"""Verdicts from the real API server, the webhook and the controller."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from ascend_operator.admission.review import review
from ascend_operator.api.site import Site
from ascend_runtime import contract
from tests.cluster.cluster import condition, label, manifest, uids, until

CASES = Path(__file__).parents[1] / "cases"
REFUSED = sorted((CASES / "reject").glob("*.yaml"))
DENSE = {"accelerator": "A2", "model": {"uri": "pvc://models/Qwen3-8B"}, "decode": {}}


def note(case, key):
    (line,) = (line for line in case.read_text().splitlines() if line.startswith(f"# {key}:"))
    return line.split()[2:]


def npus(pod):
    return int(
        pod["spec"]["containers"][0]["resources"].get("limits", {}).get("huawei.com/Ascend910", 0)
    )


@pytest.mark.parametrize(
    "case", sorted((CASES / "accept").glob("*.yaml")), ids=lambda case: case.stem
)
def test_accepted_case_gets_its_devices_on_its_chip(cluster, case):
    document = yaml.safe_load(case.read_text())
    cluster.apply(document)
    if document["spec"].get("runtime", {}).get("image", "").startswith("registry.example/"):
        # The sandbox has no such image, so the case's one pod gets only as far as a node.
        cluster.wait(case.stem, "Ready", "ImagePullFailed")
    else:
        cluster.settle(case.stem)
    pods = cluster.pods(case.stem)
    devices = {label(pod, "role"): 0 for pod in pods}
    for pod in pods:
        devices[label(pod, "role")] += npus(pod)
        assert pod["spec"]["nodeName"].startswith(document["spec"]["accelerator"].lower())
    assert {f"{role}={count}" for role, count in devices.items()} == set(note(case, "devices"))


def names_a_field(message, case):
    return any(field in message for field in note(case, "field"))


def refuse(cluster, cases):
    """Returns the cases that `kubectl apply` itself refused."""
    at_once, later = [], []
    for case in cases:
        result = cluster.try_apply(yaml.safe_load(case.read_text()))
        (at_once if result.returncode else later).append(case)
        assert not result.returncode or names_a_field(result.stderr, case), result.stderr
    for case in later:
        refused = cluster.wait(case.stem, "Accepted", "Refused")
        assert refused["status"] == "False" and names_a_field(refused["message"], case), refused
    assert (
        cluster.get("pods", "-l", contract.ROLE_LABEL) == cluster.get("controllerrevisions") == []
    )
    return {case.stem for case in at_once}


def test_refused_cases_never_get_a_pod(cluster):
    at_once = refuse(cluster, REFUSED)
    assert {"camp2p-on-a2", "misspelt-field", "host-device-ids"} <= at_once
    assert "heads-not-divisible" not in at_once


def test_controller_refuses_what_bypassed_the_webhook(cluster):
    (webhook,) = cluster.get("validatingwebhookconfigurations")
    name = f"validatingwebhookconfiguration/{webhook['metadata']['name']}"

    def point_at(port):
        patch = [{"op": "replace", "path": "/webhooks/0/clientConfig/service/port", "value": port}]
        cluster.kubectl("patch", name, "--type=json", "-p", json.dumps(patch))

    def needs_no_model(case):
        return not review(
            case.stem, yaml.safe_load(case.read_text())["spec"], Site(), None
        ).accepted

    point_at(444)
    try:
        assert refuse(cluster, filter(needs_no_model, REFUSED)) == {"misspelt-field"}
        result = cluster.try_apply(manifest("cel", DENSE | {"decode": {"dbo": {"enabled": True}}}))
        assert "add spec.ffn" in result.stderr
    finally:
        point_at(443)


def test_warnings_show_at_apply(cluster):
    result = cluster.try_apply(manifest("warned", DENSE | {"runtime": {"sampler": "AscendC"}}))
    assert result.returncode == 0
    assert "Warning: spec.runtime.sampler" in result.stderr


def test_missing_model_is_retried_with_its_cause(cluster):
    cluster.apply(manifest("late", DENSE | {"model": {"uri": "pvc://models/late"}}))
    failed = cluster.wait("late", "Accepted", "InspectionFailed")
    assert failed["status"] == "Unknown" and "No such file" in failed["message"]
    assert cluster.pods("late") == []
    shutil.copytree(cluster.models / "Qwen3-8B", cluster.models / "late")
    cluster.settle("late")
    until(lambda: not cluster.pods("late", "ascend-inference.dev/task"))


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"decode": {"parallelism": {"tensor": 7}}}, "Refused"),
        ({"model": {"uri": "pvc://models/typo"}}, "InspectionFailed"),
    ],
)
def test_bad_edit_disturbs_nothing_and_repair_goes_on(cluster, edit, reason):
    cluster.apply(manifest("kept", DENSE | {"decode": {"replicas": 2}}))
    revision = cluster.settle("kept")["status"]["revision"]
    first, second = cluster.pods("kept")
    cluster.edit("kept", **edit)
    cluster.wait("kept", "Accepted", reason)
    assert uids(cluster.pods("kept")) == uids([first, second])
    cluster.kubectl("delete", "pod", first["metadata"]["name"])
    until(
        lambda: (
            [(r["phase"], r["restarts"]) for r in cluster.instances("kept").values()]
            == [("Ready", 1), ("Ready", 0)]
        )
    )
    service = cluster.get("ais", "kept")
    assert (service["status"]["revision"], condition(service, "Ready")["status"]) == (
        revision,
        "True",
    )
    assert {label(pod, "template") for pod in cluster.pods("kept")} == {label(first, "template")}


def test_longest_name_and_rendered_objects_pass_the_api_server(cluster):
    document = manifest("x" * 63, DENSE | {"prefill": {}})
    rendered = cluster.aisctl("render", "-", stdin=json.dumps(document))
    assert rendered.returncode == 0, rendered.stderr
    cluster.kubectl("create", "--dry-run=server", "-f", "-", stdin=rendered.stdout)
    cluster.apply(document)
    cluster.settle("x" * 63)
    expected = {
        o["metadata"]["name"] for o in yaml.safe_load_all(rendered.stdout) if o["kind"] == "Pod"
    }
    assert {pod["metadata"]["name"] for pod in cluster.pods("x" * 63)} == expected


def test_fields_are_explained(cluster):
    assert "Devices that share each layer" in cluster.kubectl(
        "explain", "ais.spec.decode.parallelism.tensor"
    )
