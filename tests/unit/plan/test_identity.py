"""No edit is dropped: each field of the spec changes either the revision or the controls."""

import typing

import pytest
from pydantic import BaseModel

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.plan import identity
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import revision
from ascend_operator.render.merge import merge

SECRET = {"name": "secret", "key": "key"}
# Every optional part is present, so that each of its fields counts.
BASE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/m", "tokenSecret": SECRET},
    "prefill": {"autoscale": {"max": 64}},
    "decode": {"autoscale": {"max": 64}, "dbo": {"enabled": True}},
    "ffn": {},
    "router": {"apiKeySecret": SECRET},
}
# For fields that do not take just any value of their type, by the last part of their path.
VALUES = {
    "uri": ["pvc://models/other"],
    "draftUri": ["pvc://models/draft"],
    "release": ["0.30.0rc2"],
    "args": [["--max-num-seqs=3"]],
    "env": [[{"name": "A", "value": "1"}]],
    "adapters": [[{"name": "sql", "uri": "pvc://models/sql"}]],
    "parentRefs": [[{"name": "public"}]],
    "gateways": [[{"namespace": "platform", "name": "llm"}]],
}
BY_TYPE = {bool: [True, False], int: [17], float: [1.5], str: ["other"], dict: [{"a": "b"}]}


def _alternatives(annotation):
    """The types of a union, without their annotations."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _alternatives(parts[0])
    if origin in (None, list, dict, typing.Literal):
        return [annotation]
    return [kind for part in parts for kind in _alternatives(part) if kind is not type(None)]


def _fields(model, path=()):
    """Each leaf field's path, with values to try for it."""
    for field in model.model_fields.values():
        (kind,), here = _alternatives(field.annotation), (*path, field.alias)
        origin = typing.get_origin(kind) or kind
        if origin is typing.Literal:
            yield here, typing.get_args(kind)
        elif issubclass(origin, BaseModel):
            yield from _fields(origin, here)
        else:
            yield here, VALUES.get(field.alias) or BY_TYPE.get(origin, [["other"]])


def _stored(raw_spec):
    spec = Spec.model_validate(raw_spec)
    name = revision.name_for(ResolvedService.of("chat", spec, Site(), None))
    return name, identity.controls(spec)


FIELDS = {".".join(("spec", *path)): (path, values) for path, values in _fields(Spec)}


@pytest.mark.parametrize("field", FIELDS)
def test_a_field_is_either_hashed_or_a_declared_control(field):
    (path, values), (name, controls) = FIELDS[field], _stored(BASE)
    hashed = controlled = False
    for patch in values:
        for key in reversed(path):
            patch = {key: patch}
        edited_name, edited_controls = _stored(merge(BASE, patch))
        hashed |= edited_name != name
        controlled |= edited_controls != controls
    declared = f"{field}.".startswith(tuple(f"{known}." for known in identity.CONTROL_FIELDS))
    assert (hashed, controlled) == (not declared, declared)
