"""Every pod of a revision reads the commits that were inspected, with or without a cache."""

import json

import pytest

from ascend_operator.admission.review import review
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import inspection, revision
from tests.unit.plan import services

FIRST, SECOND = "c0" * 20, "d1" * 20
SQL, CHAT = {"name": "sql", "uri": "hf://org/sql"}, {"name": "chat", "uri": "hf://org/chat@v1"}


def raw(uri, *adapters, **decode):
    model = {"uri": uri, "adapters": list(adapters)}
    return {"accelerator": "A2", "model": model, "decode": decode}


def stored(spec, facts, site=None):
    service = ResolvedService.of("chat", Spec.model_validate(spec), site or Site(), facts)
    return revision.build(service)


def containers(spec, facts, site=None):
    pod = stored(spec, facts, site).templates["decode"].load()["pods"][0]
    return *pod["spec"]["initContainers"], services.container_of(pod)


def mount_at(container, path):
    (mount,) = (m for m in container["volumeMounts"] if m["mountPath"] == path)
    return mount["name"], mount["subPath"]


def variables(container):
    return {each["name"]: each.get("value") for each in container["env"]}


def test_a_model_scope_commit_is_fetched_for_the_engine_from_the_mirror():
    site = Site(model_scope_endpoint="https://mirror.example/")
    fetch, engine = containers(raw("modelscope://org/model"), ModelFacts(commit=FIRST), site)
    assert fetch["args"] == ["download", f"modelscope://org/model@{FIRST}"]
    assert engine["args"][2] == f"/models/cache/modelscope/org/model/{FIRST}"
    assert not [word for word in engine["args"] if word.startswith("--revision")]
    assert mount_at(fetch, "/cache") == ("hub-cache", "ais")
    assert mount_at(engine, "/models/cache") == ("hub-cache", "ais/models")
    assert {variables(each)["MODELSCOPE_DOMAIN"] for each in (fetch, engine)} == {"mirror.example"}


@pytest.mark.parametrize(
    "moved",
    [
        {"args": ["--download-dir=/mine/hub"]},
        {"env": [{"name": "MODELSCOPE_CACHE", "value": "/mine/hub"}]},
    ],
)
def test_a_download_goes_to_the_volume_that_the_manifest_chose(moved):
    engine = {"name": "engine", "volumeMounts": [{"name": "mine", "mountPath": "/mine"}]}
    pod = {"volumes": [{"name": "mine", "hostPath": {"path": "/big"}}], "containers": [engine]}
    spec = raw("modelscope://org/model", podTemplate={"spec": pod}, **moved)
    fetch, _ = containers(spec, ModelFacts(commit=FIRST))
    assert mount_at(fetch, "/cache") == ("mine", "hub/ais")


def test_a_tokenizer_on_model_scope_is_still_fetched_from_there():
    spec = raw("modelscope://org/model", args=["--tokenizer=org/other"])
    assert variables(containers(spec, ModelFacts(commit=FIRST))[1])["VLLM_USE_MODELSCOPE"] == "true"


def test_an_adapter_is_fetched_at_its_commit_which_the_hash_follows():
    spec = raw("hf://org/model", SQL)
    one, other = (
        ModelFacts(commit=FIRST, adapter_commits={SQL["uri"]: commit}) for commit in (FIRST, SECOND)
    )
    fetch, engine = containers(spec, other)
    assert fetch["args"] == ["download", f"hf://org/sql@{SECOND}"]
    lora = json.loads(engine["args"][engine["args"].index("--lora-modules") + 1])
    assert (engine["args"][2], lora["path"]) == ("org/model", f"/models/cache/hf/org/sql/{SECOND}")
    assert len({stored(spec, facts).templates["decode"].hash for facts in (one, other)}) == 2


def test_a_new_adapter_is_inspected_and_moves_nothing_else():
    facts = ModelFacts(commit=FIRST, adapter_commits={SQL["uri"]: FIRST})
    running = stored(raw("hf://org/model", SQL), facts).identity()
    more, fewer = (Spec.model_validate(raw("hf://org/model", *each)) for each in ([SQL, CHAT], []))
    assert not inspection.has_new_adapters(fewer, running, facts)
    assert inspection.has_new_adapters(more, running, facts)
    fresh = inspection.facts_in(f'{{"commit":"{SECOND}"}}\n{SECOND}\n{SECOND}', more)
    assert inspection.with_adapters_of(fresh, facts) == ModelFacts(
        commit=FIRST, adapter_commits={SQL["uri"]: FIRST, CHAT["uri"]: SECOND}
    )


def test_what_the_first_release_left_unpinned_is_kept_and_warned_of():
    spec, facts = raw("modelscope://org/model", SQL | {"uri": "modelscope://org/sql"}), ModelFacts()
    running = stored(spec, facts).identity()
    assert not inspection.has_new_adapters(Spec.model_validate(spec), running, facts)

    def warned(*context):
        found = review("chat", spec, Site(), *context).warnings
        return [finding.field for finding in found if finding.rule == "model-unpinned"]

    assert warned(facts, running) == ["spec.model.uri", "spec.model.adapters"]
    assert warned(None) == []
