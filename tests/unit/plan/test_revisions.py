"""Hashes and the stored format. A change to a pinned value here would restart users' pods."""

import copy
import dataclasses
import json
from pathlib import Path

import pytest

from ascend_operator.api.site import Pool, Site
from ascend_operator.api.spec import Spec
from ascend_operator.api.status import Status
from ascend_operator.engines import profile
from ascend_operator.plan import names, resolved
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import objects, revision
from ascend_operator.render.merge import merge
from ascend_runtime import contract, pins

# A service, its revision and its pods, as a cluster held them in format 1.
STORED = json.loads(Path(__file__).with_name("format-1.json").read_text())
FIRST_SITE = Site(runtime_images={"A2": "ascend-runtime:0.1.0-a2"})
SPEC = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/m"},
    "prefill": {"args": ["--max-num-seqs=8", "--additional-config", '{"a": 1, "b": 2}']},
    "decode": {"env": [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}]},
    "ffn": {},
}


def built(patch=None, site=None, previous=None, others=()):
    spec = Spec.model_validate(merge(SPEC, patch or {}))
    running = previous and previous.identity()
    return revision.build(
        ResolvedService.of("chat", spec, site or FIRST_SITE, None, running), previous, others
    )


def hashes(made):
    return {role: template.hash for role, template in made.templates.items()}


def test_golden_hashes():
    made = built()
    assert (made.name, hashes(made), made.templates["decode"].pairing) == (
        "chat-f563ef0c2a",
        {"prefill": "4f1ff67e8e", "decode": "ab249c2b43"},
        "1f13444c56",
    )


@pytest.mark.parametrize(
    "same",
    [
        {
            "prefill": {
                "args": [
                    "--additional_config.b=2",
                    "--additional-config.a",
                    "1",
                    "--max_num_seqs",
                    "8",
                ]
            }
        },
        {"decode": {"env": [{"name": "B", "value": "2"}, {"name": "A", "value": "1"}]}},
        {"model": {"uri": "pvc://models/m/", "servedName": "chat"}, "pool": "a2"},
        {
            "kvTransfer": {"mode": "D2D"},
            "runtime": {"modelRunner": "V2"},
            "decode": {"graphMode": "Eager"},
        },
        {
            "decode": {"replicas": 5, "parallelism": {"data": 1}},
            "suspend": True,
            "rollout": {"maxSurge": 2},
        },
    ],
)
def test_other_spellings_and_controls_are_the_same_revision(same):
    assert built(same).name == built().name


@pytest.mark.parametrize(
    ("patch", "touched"),
    [
        ({"router": {"service": {"port": 80}}}, set()),
        ({"prefill": {"args": ["--max-num-seqs=9"]}}, {"prefill"}),
        ({"ffn": {"env": [{"name": "A", "value": "1"}]}}, {"decode"}),
        ({"decode": {"dbo": {"enabled": True}}}, {"decode"}),
        ({"prefill": {"parallelism": {"tensor": 2}}}, {"prefill", "decode"}),
        ({"decode": {"args": ["--kv-cache-dtype=fp8"]}}, {"prefill", "decode"}),
        ({"runtime": {"image": "ascend-runtime:2-a2"}}, {"prefill", "decode"}),
    ],
)
def test_an_edit_touches_only_its_roles_even_after_the_site_has_changed(patch, touched):
    first = built()
    later = Site(
        runtime_images={"A2": "ascend-runtime:9-a2"},
        pools={"a2": Pool(accelerator="A2", cpu_per_device=9)},
    )
    second = built(patch, later, first)
    assert second.name != first.name
    assert {
        role for role in first.templates if first.templates[role] != second.templates[role]
    } == touched


def test_format_1_opens_whole_and_gives_the_same_pods():
    service, stored = STORED["service"], copy.deepcopy(STORED["revision"])
    opened = revision.Revision.from_data(stored["name"], stored["data"])
    status = Status.model_validate(service["status"])
    assert opened.data() == STORED["revision"]["data"]
    assert status.dump() == service["status"]
    assert (
        revision.name_for(
            ResolvedService.of("golden", Spec.model_validate(service["spec"]), FIRST_SITE, None)
        )
        == status.revision
    )
    owner = objects.Owner("golden", "default")
    pods = [
        pod
        for r in status.instances
        for pod in objects.instance(owner, opened.templates[r.role], r, Site(), guarded=True)
    ]
    for pod in pods:
        assert pod["metadata"]["labels"].pop(contract.REVISION_LABEL) == status.revision
    assert {pod["metadata"]["name"]: pod["metadata"]["labels"] for pod in pods} == STORED[
        "podLabels"
    ]


def test_later_format_is_refused_by_name():
    with pytest.raises(revision.UnknownFormatError, match="has format 2"):
        revision.Revision.from_data("r", {"format": 2})


def with_flag(*words):
    return {"prefill": {"args": list(words)}, "decode": {"args": list(words)}}


def pairing(made):
    return made.templates["decode"].pairing


@pytest.mark.parametrize("flag", [*profile.KV_FLAGS, *profile.REQUEST_FLAGS])
def test_changing_a_kv_flag_on_both_roles_keeps_old_and_new_instances_apart(flag):
    first = built(with_flag(f"{flag}=1"))
    assert pairing(built(with_flag(), previous=first)) != pairing(first)


@pytest.mark.parametrize(
    "flag",
    [
        "--tokenizer-revision",
        "--lora-modules",
        "--chat-template-content-format",
        "--mamba-ssm-cache-dtype",
        "--additional-config.enable_sparse_sfa_c8",
    ],
)
def test_instances_that_would_tokenise_adapt_or_cache_differently_never_pair(flag):
    first = built(with_flag(f"{flag}=1"))
    assert pairing(built(with_flag(f"{flag}=2"), previous=first)) != pairing(first)


def test_a_pairing_stored_before_a_flag_counted_lasts_until_that_flag_changes(monkeypatch):
    flag = "--default-chat-template-kwargs"
    thinking = with_flag(f'{flag}={{"thinking": true}}')
    with monkeypatch.context() as released:
        released.delitem(profile.KV_FLAGS, flag)
        first = built(thinking)
    edited = built(thinking | {"router": {"service": {"port": 80}}}, previous=first)
    assert edited.templates == first.templates
    # Without the flag, today's hash would be the very one that was stored with it.
    assert pairing(built(with_flag())) == pairing(first)
    assert pairing(built(with_flag(), previous=edited)) != pairing(first)
    # Its instances may outlast an edit in between.
    between = built(with_flag(f"{flag}={{}}"), previous=first)
    assert pairing(built(with_flag(), previous=between, others=[first])) != pairing(first)


def test_an_edit_is_hashed_with_the_stored_profile_until_the_image_changes(monkeypatch):
    patch = {"runtime": {"image": "mine:1"}, "decode": {"args": ["--new-flag=1"]}}
    first, pinned = built(patch), profile.named()
    flags = pinned.flags | {"--new-flag": {"kind": "integer"}}
    later = dataclasses.replace(pinned, release="0.99.0", flags=flags)
    monkeypatch.setattr(resolved, "nearest", lambda _: later)
    monkeypatch.setitem(profile.BEHAVIOURS, later.release, pinned.behaviour)
    assert hashes(built(patch)) != hashes(first)
    assert built(patch, previous=first) == first
    moved = built(patch | {"runtime": {"image": "mine:2"}}, previous=first)
    assert moved.data()["engineProfile"] == "0.99.0"
    with pytest.raises(revision.UnknownFormatError, match=r"vllm-ascend 0\.99\.0"):
        revision.Revision.from_data(moved.name, moved.data())


@pytest.mark.parametrize(
    ("image", "release"),
    [(None, "0.30.0rc2"), ("mine:1", pins.VLLM_ASCEND), ("vllm-ascend:v0.35.0rc1", "0.35.0rc1")],
)
def test_stating_the_release_that_was_assumed_restarts_nothing(image, release):
    stated = built({"runtime": {"image": image, "release": release}})
    assert stated.name == built({"runtime": {"image": image}}).name


def test_the_pinned_profile_reads_flags_as_it_did_when_revisions_were_stored():
    pinned = profile.named("0.30.0rc2")
    kinds = {word: [name, pinned.flags[name]["kind"]] for word, name in pinned.spellings.items()}
    assert names.digest(kinds) == "8bd61d660b"
