"""A rollback writes a spec that names the very revision that it was read from."""

import dataclasses
import json
from pathlib import Path

import pytest

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.cli.errors import CommandError
from ascend_operator.cli.manifests import stored_spec
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import revision
from tests.unit.plan import random_specs, services

RICH = {
    "accelerator": "A3",
    "model": {
        "uri": "hf://org/name@v1",
        "servedName": "通义",
        "draftUri": "hostpath:///d",
        "adapters": [{"name": "sql", "uri": "pvc://loras"}],
        "tokenSecret": {"name": "hub", "key": "token"},
    },
    "prefill": {
        "maxLength": 100,
        "graphMode": "FullDecodeOnly",
        "args": ["--unknown.a.b=x", "--other", "1", "2", "--bare", "-O2", "--seed=1"],
        "env": [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}],
    },
    "decode": {"podTemplate": {"metadata": {"labels": {"a": "b"}}}, "env": [{"name": "E"}]},
    "kvTransfer": {"mode": "D2H", "extraConfig": {"a": 1}},
    "kvPool": {"memoryGiPerDevice": 8},
    "router": {"limits": {"maxRequests": 5}, "service": {"port": 80}},
    "runtime": {"sampler": "AscendC", "image": "r/i:1"},
    "timeouts": {"drainSeconds": 1},
    "topologyKey": "zone",
    "waive": ["args-unknown"],
}


def stored(spec, name="chat", *, with_spec=True):
    """The revision as it is read back. 0.1.0 stored no spec in it."""
    built = revision.build(ResolvedService.of(name, Spec.model_validate(spec), Site(), None))
    built = built if with_spec else dataclasses.replace(built, spec=None)
    return revision.Revision.from_data(
        built.name, json.loads(json.dumps(built.data(), sort_keys=True))
    )


@pytest.mark.parametrize("with_spec", [True, False])
def test_every_spec_comes_back_as_the_same_revision(with_spec):
    examples = [document["spec"] for document in services.published().values()]
    for spec in (RICH, *examples, *random_specs.accepted(seed=5, count=20)):
        first = stored(spec, with_spec=with_spec)
        assert stored(stored_spec.of("chat", first, {})).name == first.name


def test_a_revision_of_the_first_release_comes_back():
    golden = json.loads(Path("tests/unit/plan/format-1.json").read_text())["revision"]
    first = revision.Revision.from_data(golden["name"], golden["data"])
    spec = Spec.model_validate(stored_spec.of("golden", first, {}))
    edit = ResolvedService.of("golden", spec, Site(), None, first.identity())
    assert revision.name_for(edit) == golden["name"]


def test_defaults_are_left_out_and_unchanged_flags_keep_their_spelling():
    spec = {"accelerator": "A2", "model": {"uri": "pvc://models/m"}, "prefill": {}, "ffn": {}}
    spec["decode"] = {"args": ["--max_num_seqs", "8"]}
    # The connector stays, since its default depends on what the service runs by then.
    named = spec | {"kvTransfer": {"connector": "MooncakeConnectorV2"}}
    assert stored_spec.of("chat", stored(spec | {"suspend": True}), {}) == named
    earlier = stored(spec, with_spec=False)
    assert stored_spec.of("chat", earlier, spec) == named
    assert stored_spec.of("chat", earlier, {})["decode"] == {"args": ["--max-num-seqs=8"]}


@pytest.mark.parametrize("with_spec", [True, False])
def test_a_rollback_keeps_keys_and_exposure(with_spec):
    plain = {"accelerator": "A2", "model": {"uri": "pvc://models/m"}, "decode": {}}
    keys, internal = {"apiKeySecret": {"name": "keys", "key": "all"}}, {"annotations": {"a": "b"}}
    exposed = {"service": {"type": "LoadBalancer", "port": 80}, "allowAnonymous": True}
    fetches = {"model": plain["model"] | {"mediaHosts": ["minio"]}}

    def back(then, now, live=None):
        earlier = stored_spec.of("chat", stored(plain | then, with_spec=with_spec), {})
        return stored_spec.with_access(earlier, stored(plain | now), plain | (live or now))

    closed = {"router": keys | {"service": internal}}
    assert back({"router": exposed} | fetches, closed) == plain | {
        "router": keys | {"service": internal | {"port": 80}}
    }
    assert back({}, fetches) == plain | fetches
    # An edit that is not accepted yet may add keys, and cannot take them away.
    assert back({}, {}, live={"router": keys})["router"] == keys
    assert back({}, {"router": keys}, live={"router": {}})["router"] == keys
    assert back({"router": keys}, {"router": {"allowAnonymous": True}})["router"] == keys


def test_a_field_of_a_later_release_is_not_dropped():
    data = stored(RICH).data()
    data["roles"]["decode"]["meaning"]["later"] = 1
    with pytest.raises(CommandError, match="cannot write the spec"):
        stored_spec.of("chat", revision.Revision.from_data("chat-1", data), {})
