"""Which pods get the engines' key, and by which way."""

import json
from pathlib import Path

import pytest

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import Status
from ascend_operator.render import guard, objects, revision
from ascend_runtime import contract, pins
from ascend_runtime.guard import fingerprint
from ascend_runtime.router.settings import parse_settings
from tests.unit.plan import rendering

SPEC = {"accelerator": "A2", "model": {"uri": "pvc://models/Qwen3-8B"}, "decode": {}}
WRAPPED = ["python3", "/opt/ais-guard", "-m", "ascend_runtime.launch"]


def pod_of(**changes):
    made = rendering.everything(Spec.model_validate(SPEC | changes))
    (pod,) = (item for item in made if item["kind"] == "Pod")
    return pod


def middleware(pod):
    flags = (word.partition("=") for word in pod["spec"]["containers"][0]["args"])
    return [value for flag, _, value in flags if flag == "--middleware"]


def test_pods_of_a_released_revision_gain_the_guard_and_keep_their_launcher():
    stored = json.loads(Path(__file__).with_name("format-1.json").read_text())
    opened = revision.Revision.from_data(stored["revision"]["name"], stored["revision"]["data"])
    owner, site, serving = objects.Owner("golden", "default"), Site(), 0
    for record in Status.model_validate(stored["service"]["status"]).instances:
        for pod in objects.instance(
            owner, opened.templates[record.role], record, site, guarded=True
        ):
            (engine,) = pod["spec"]["containers"]
            assert (engine["image"], engine["command"]) == ("ascend-runtime:0.1.0-a2", WRAPPED)
            assert pod["spec"]["initContainers"][0]["image"] == site.operator_image
            if contract.HTTP_PORTS_ANNOTATION in pod["metadata"]["annotations"]:
                assert middleware(pod)[0] == "ais_guard.middleware.RequireKey"
                serving += 1
    assert serving


@pytest.mark.parametrize(
    ("image", "package"),
    [
        (None, "ascend_runtime.guard"),
        (f"vllm-ascend:v{pins.VLLM_ASCEND}", "ascend_runtime.guard"),
        ("ascend-runtime:0.1.0-a2", "ais_guard"),
        ("ascend-runtime@sha256:00", "ais_guard"),
    ],
)
def test_the_guard_is_brought_into_any_image_that_may_lack_it(image, package):
    pod = pod_of(runtime={"image": image})
    assert middleware(pod) == [f"{package}.middleware.RequireKey"]
    copiers = [container["name"] for container in pod["spec"].get("initContainers", ())]
    assert (guard.CONTAINER in copiers) == (package == "ais_guard")


@pytest.mark.parametrize(
    ("image", "sends_key"),
    [("ascend-operator:0.1.0", False), ("mine:1", False), (f"mine:{pins.VERSION}-1", True)],
)
def test_engines_ask_for_no_key_that_their_routers_may_not_send(image, sends_key):
    template = {"spec": {"containers": [{"name": "router", "image": image}]}}
    pod = pod_of(router={"podTemplate": template})
    assert bool(middleware(pod)) == sends_key
    assert (contract.GUARDED_ANNOTATION in pod["metadata"]["annotations"]) == sends_key
    made = rendering.everything(Spec.model_validate(SPEC | {"router": {"podTemplate": template}}))
    (router,) = (item["spec"]["template"] for item in made if item["kind"] == "Deployment")
    assert (contract.GUARDED_ANNOTATION in router["metadata"].get("annotations", {})) == sends_key


@pytest.mark.parametrize(
    ("uri", "folders"),
    [
        ("pvc://models/Qwen3-8B", {"pvc": ["/models/main/Qwen3-8B"], "hostpath": []}),
        ("hostpath:///data/Qwen3-8B", {"pvc": [], "hostpath": ["/models/main"]}),
        ("hf://Qwen/Qwen3-8B", None),
    ],
)
def test_paired_engines_on_a_volume_tell_their_weights(uri, folders):
    spec = Spec.model_validate(SPEC | {"model": {"uri": uri}, "prefill": {}})
    prefill, decode = (item for item in rendering.everything(spec) if item["kind"] == "Pod")
    for pod in (prefill, decode):
        variables = {
            each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]
        }
        assert json.loads(variables.get(fingerprint.FOLDERS_VARIABLE, "null")) == folders
        assert ("ascend_runtime.guard.fingerprint.Report" in middleware(pod)) == bool(folders)
        assert (contract.FINGERPRINTED_ANNOTATION in pod["metadata"]["annotations"]) == bool(
            folders
        )


@pytest.mark.parametrize("given", [None, "0"])
def test_a_stock_image_reports_no_usage_unless_it_is_asked_to(given):
    env = [{"name": "VLLM_NO_USAGE_STATS", "value": given}] if given else []
    pod = pod_of(runtime={"image": f"vllm-ascend:v{pins.VLLM_ASCEND}"}, decode={"env": env})
    variables = pod["spec"]["containers"][0]["env"]
    assert [v["value"] for v in variables if v["name"] == "VLLM_NO_USAGE_STATS"] == [given or "1"]


def test_the_router_is_told_where_media_may_come_from():
    model = SPEC["model"] | {"mediaHosts": ["b.svc:9000", "a.svc"]}
    decode = {"args": ["--allowed_media_domains", "cdn.example"]}
    made = rendering.everything(Spec.model_validate(SPEC | {"model": model, "decode": decode}))
    (deployment,) = (item for item in made if item["kind"] == "Deployment")
    settings = parse_settings(deployment["spec"]["template"]["spec"]["containers"][0]["args"])
    assert (settings.media_hosts, settings.media_domains) == ("a.svc b.svc:9000", "cdn.example")
