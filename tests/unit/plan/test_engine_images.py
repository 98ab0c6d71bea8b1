"""A service keeps its image and that image's release until its owner moves it."""

import re
from dataclasses import replace

import pytest

from ascend_operator.admission.review import review
from ascend_operator.api.site import Site
from ascend_operator.engines import images, profile
from ascend_operator.engines.images import Image
from ascend_operator.render import revision
from ascend_runtime import pins

SPEC = {"accelerator": "A2", "model": {"uri": "pvc://models/m"}, "decode": {}}
OLD, NEW = "0.30.0rc2", "0.35.0rc1"
FIRST, LATER = "r.example/ascend-runtime:0.1.0-a2", "r.example/ascend-runtime:7.0.0-a2"


@pytest.fixture
def pin(monkeypatch):
    """Returns a function that makes this the operator of a version with the given pin."""
    monkeypatch.setitem(images.RUNTIME_RELEASES, "7.0.0", NEW)
    monkeypatch.delitem(images.RUNTIME_RELEASES, pins.VERSION)
    return lambda release: monkeypatch.setattr(pins, "VLLM_ASCEND", release)


def stored(chart_image, previous=None, **changes):
    site, running = Site(runtime_images={"A2": chart_image}), previous and previous.identity()
    verdict = review("chat", SPEC | changes, site, None, running)
    assert not verdict.errors
    assert not [found for found in verdict.findings if found.rule == "plugin-engine-version"]
    made = revision.build(verdict.service, previous)
    return revision.Revision.from_data(made.name, made.data())


@pytest.mark.parametrize(
    ("chart_image", "changes"),
    [
        (FIRST, {}),
        (FIRST, {"ffn": {}}),
        (FIRST, {"runtime": {"release": OLD}}),
        (FIRST, {"runtime": {"release": "0.23.0.post1"}}),
        (FIRST, {"runtime": {"image": "mine:1"}}),
        (FIRST, {"runtime": {"image": "mine:1", "release": NEW}}),
        (FIRST, {"runtime": {"image": "ascend-runtime:patched-a2"}, "ffn": {}}),
        ("mine:1", {}),
    ],
)
def test_a_later_pin_changes_neither_image_nor_release(pin, chart_image, changes):
    pin(OLD)
    first = stored(chart_image, **changes)
    pin(NEW)
    again = stored(LATER, first, **changes)
    assert (again.name, again.templates) == (first.name, first.templates)
    edited = stored(LATER, first, **changes, timeouts={"stallSeconds": 9})
    assert edited.identity().image == first.identity().image


@pytest.mark.parametrize("changes", [{}, {"runtime": {"image": "mine:2"}}])
def test_the_assumed_release_is_stored_with_an_image_whose_name_gives_none(pin, changes):
    pin(NEW)
    first = stored("mine:1", **changes)
    pin("0.23.0.post1")
    assert stored(LATER, first, **changes).identity().image.release == NEW


def connector(made):
    (pod,) = made.templates["decode"].load()["pods"]
    return re.search(r"MooncakeConnectorV\d", str(pod["spec"]["containers"][0]))[0][-2:]


@pytest.mark.parametrize(("release", "due"), [("0.23.0.post1", "V1"), (OLD, "V1"), (NEW, "V2")])
def test_a_new_service_gets_the_kv_connector_of_its_release(pin, release, due):
    assert connector(stored(LATER, prefill={}, runtime={"release": release})) == due


@pytest.mark.parametrize("runtime", [{}, {"image": f"vllm-ascend:v{NEW}"}])
def test_a_stored_service_keeps_its_kv_connector_with_its_image(pin, monkeypatch, runtime):
    with monkeypatch.context() as released:
        first_default = replace(profile.BEHAVIOURS[NEW], kv_connector="MooncakeConnectorV1")
        released.setitem(profile.BEHAVIOURS, NEW, first_default)
        first = stored(FIRST, prefill={}, runtime=runtime)
    edit = {"prefill": {"replicas": 2}, "router": {"service": {"port": 80}}, "runtime": runtime}
    assert stored(LATER, first, **edit).templates == first.templates
    assert connector(stored(LATER, first, **edit, timeouts={"stallSeconds": 9})) == "V1"
    assert connector(stored(LATER, first, prefill={}, runtime={"image": LATER})) == "V2"


def test_naming_a_release_moves_a_service_to_its_image_and_removing_it_moves_back(pin):
    pin(OLD)
    first = stored(FIRST)
    pin(NEW)
    moved = stored(LATER, first, runtime={"release": NEW})
    assert moved.identity().image == Image(LATER, NEW)
    assert stored("other:1", moved, runtime={"release": NEW}).templates == moved.templates
    assert stored(LATER, moved).templates["decode"].hash == first.templates["decode"].hash


@pytest.mark.parametrize(
    ("release", "image"),
    [(OLD, FIRST), (NEW, LATER), ("0.23.0.post1", "quay.io/ascend/vllm-ascend:v0.23.0.post1")],
)
def test_a_new_service_gets_the_image_of_the_release_that_it_names(pin, release, image):
    pin(NEW)
    made = stored(LATER, runtime={"release": release})
    assert made.templates["decode"].load()["pods"][0]["spec"]["containers"][0]["image"] == image


def test_every_version_of_our_image_has_a_profile():
    assert set(images.RUNTIME_RELEASES.values()) <= set(profile.RELEASES)
