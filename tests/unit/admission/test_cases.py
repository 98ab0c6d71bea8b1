"""The manifests in tests/cases get the verdicts in their first lines, which are model-labelled."""

import re
from collections import Counter

import pytest

from ascend_operator.api.spec import Spec
from tests.unit.plan import rendering, services

CASES = services.ROOT / "tests/cases"


def _cases(folder):
    return pytest.mark.parametrize(
        "path", sorted((CASES / folder).glob("*.yaml")), ids=lambda p: p.stem
    )


def _label(path, name):
    return re.search(rf"^# {name}: (.*)", path.read_text(), re.MULTILINE)[1].split()


@_cases("accept")
def test_accepted_with_the_stated_devices(path):
    verdict = services.judge(services.manifest(path)["spec"])
    assert not verdict.errors
    devices = Counter()
    for pod in rendering.pods(verdict.spec):
        devices[services.role_of(pod)] += services.devices_of(pod)
    assert {f"{role}={count}" for role, count in devices.items()} == set(_label(path, "devices"))


@_cases("accept")
def test_defaults_written_out_change_no_finding(path):
    written = services.manifest(path)["spec"]
    filled = Spec.model_validate(written).dump()
    assert services.judge(filled).findings == services.judge(written).findings


@_cases("reject")
def test_refused_at_the_stated_field(path):
    errors = services.judge(services.manifest(path)["spec"]).errors
    assert any(error.field.startswith(tuple(_label(path, "field"))) for error in errors), errors
