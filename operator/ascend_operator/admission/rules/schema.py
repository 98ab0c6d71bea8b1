"""Fields and types

A spec is read as strictly as the API server reads it.
"""

import functools
import json
import typing
from dataclasses import dataclass
from typing import Any, Final, Generic, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from ascend_operator.admission import pod_shape
from ascend_operator.admission.findings import MOST_OF_A_KIND, Finding, Rule, closest, one_of, quote
from ascend_operator.api.base import Model
from ascend_operator.api.spec import Spec
from ascend_operator.engines import values

LARGEST_SPEC: Final = 256 << 10

UNKNOWN_FIELD = Rule("unknown-field", "Every field is one that the manifest has.")
FIELD_VALUE = Rule("field-value", "Required fields are there, and each has its type and range.")
SPEC_SIZE = Rule("spec-size", f"The spec takes at most {LARGEST_SPEC >> 10} KiB as JSON.")
EMPTY_ROLE = Rule("empty-role", "A role is not null, which Kubernetes treats as absent.", "warning")

# Kubernetes keeps these as they are, nulls included.
_FREE_FORM = ("podTemplate", "extraConfig", "valueFrom")
_WANTED = {
    "bool_type": "true or false",
    "dict_type": "a mapping",
    "float_type": "a number",
    "int_type": "a whole number",
    "list_type": "a list",
    "model_type": "a mapping",
    "string_type": "text",
}
_REMOVE = object()
_ROUNDS = 3
_Path = tuple[str | int, ...]
_Spec = TypeVar("_Spec", bound=Model)


@dataclass(frozen=True)
class Reading(Generic[_Spec]):
    """A raw spec's faults, and the spec that was most likely meant."""

    findings: list[Finding]
    # With faults mended as their fixes say, so that the other rules can run at once.
    spec: _Spec | None
    # Some faulty field was left out of `spec`, so its layout may not be the one meant.
    partial: bool = False


def _without_nulls(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    if isinstance(value, dict):
        kept = ((key, item) for key, item in value.items() if item is not None)
        return {key: item if key in _FREE_FORM else _without_nulls(item) for key, item in kept}
    return value


def _within(annotation: Any) -> list[Any]:
    return [annotation, *(inner for part in typing.get_args(annotation) for inner in _within(part))]


@functools.cache
def _fields(annotation: Any) -> dict[str, Any]:
    models = (a for a in _within(annotation) if isinstance(a, type) and issubclass(a, BaseModel))
    return {str(f.alias): f.annotation for model in models for f in model.model_fields.values()}


def _annotation(root: type[Model], path: _Path) -> Any:
    found: Any = root
    for step in path:
        found = _fields(found).get(step) if isinstance(step, str) else found
    return found


def _homes(key: str, annotation: Any, path: str = "spec") -> list[str]:
    fields = _fields(annotation)
    deeper = (
        home for name, inner in fields.items() for home in _homes(key, inner, f"{path}.{name}")
    )
    return [*([path] if key in fields else []), *deeper]


def _unknown(root: type[Model], path: _Path, field: str) -> tuple[Finding, str | None]:
    key, known = str(path[-1]), _fields(_annotation(root, path[:-1]))
    homes = _homes(key, root)
    meant = None if homes else closest(key, known)
    fix = f"Write {meant}." if meant else f"Remove it. The fields here are {', '.join(known)}."
    holder = ".".join(map(str, ("spec", *path[:-1])))
    container = {"spec": "gateway", "spec.router": "router"}.get(holder, "engine")
    if homes:
        fix = f"Move it under {one_of(homes)}."
    elif "podTemplate" in known and (home := pod_shape.home_in_template(key, container)):
        fix, meant = f"Move it to {holder}.podTemplate.{home}.", None
    return UNKNOWN_FIELD.at(field, f"There is no field {quote(key)} here.", fix), meant


def _wrong_type(wanted: str, value: Any, field: str) -> tuple[Finding, Any]:
    given = {dict: "a mapping", list: "a list", str: "text", bool: "a boolean", type(None): "empty"}
    message = f"It takes {wanted}, and is {given.get(type(value), 'a number')}."
    fix, mended = f"Give {wanted}.", _REMOVE
    if wanted == "text" and isinstance(value, int | float):
        fix, mended = "Put the value in quotes.", json.dumps(value)
    elif wanted == "text" and isinstance(value, dict):
        fix = "Put the whole item in single quotes, or YAML reads its braces and colons."
    elif isinstance(value, str) and wanted == "a whole number" and value.isdecimal():
        fix, mended = "Remove the quotes.", values.as_integer(value)
    elif wanted == "a mapping":
        fix = "Give a mapping; {} is an empty one."
    return FIELD_VALUE.at(field, message, fix), mended


def _fault(root: type[Model], error: ErrorDetails, field: str) -> tuple[Finding, Any]:
    """The finding, and the value that was most likely meant."""
    kind, value = error["type"], error["input"]
    if kind == "missing":
        fix = "Add it; {} takes every default." if field == "spec.decode" else "Add it."
        return FIELD_VALUE.at(field, "It is required.", fix), _REMOVE
    if kind in _WANTED:
        return _wrong_type(_WANTED[kind], value, field)
    if kind == "literal_error":
        choices = [
            part for part in _within(_annotation(root, error["loc"])) if isinstance(part, str)
        ]
        meant = closest(str(value), choices)
        fix = f"Write {meant or one_of(choices)}."
        return FIELD_VALUE.at(field, f"It cannot be {quote(value)}.", fix), meant or _REMOVE
    shown = f", and is {value}" if isinstance(value, int | float) else ""
    limit = error["msg"].partition(" ")[2].replace(" after validation", "")
    return FIELD_VALUE.at(field, f"It {limit}{shown}.", "Keep it within that limit."), _REMOVE


def _holder(document: Any, path: _Path) -> Any:
    for step in path[:-1]:
        document = document[step]
    return document


def _mend(
    root: type[Model], document: Any, errors: list[ErrorDetails]
) -> tuple[list[Finding], bool]:
    findings, partial, renamed = [], False, set()
    unknown = [error["loc"] for error in errors if error["type"] == "extra_forbidden"]
    unlisted = set(unknown[MOST_OF_A_KIND:])
    if unlisted:
        message = f"{len(unlisted)} further fields are unknown."
        findings.append(UNKNOWN_FIELD.at("spec", message, "Check the indentation."))
    # Backwards, so that removing an item moves none that is still to come.
    for error in reversed(errors):
        path = error["loc"]
        field = "spec" + "".join(f"[{s}]" if isinstance(s, int) else f".{s[:80]}" for s in path)
        holder = _holder(document, path)
        if path in unlisted:
            del holder[path[-1]]
            partial = True
            continue
        if error["type"] == "extra_forbidden":
            finding, meant = _unknown(root, path, field)
            value = holder.pop(path[-1])
            if meant and meant not in holder:
                holder[meant] = value
                renamed.add((*path[:-1], meant))
            else:
                partial = True
        elif path in renamed:
            continue
        else:
            finding, value = _fault(root, error, field)
            if value is not _REMOVE:
                holder[path[-1]] = value
            elif error["type"] != "missing":
                del holder[path[-1]]
                partial = True
        findings.append(finding)
    return findings[::-1], partial


def read(raw_spec: object) -> Reading[Spec]:
    """Parse a service's spec."""
    return read_as(Spec, raw_spec)


def read_as(root: type[_Spec], raw_spec: object) -> Reading[_Spec]:
    """Parse a spec as it came from a file or from the API server."""
    if not isinstance(raw_spec, dict):
        of_service = "Give accelerator, model.uri and decode under spec."
        fix = of_service if issubclass(root, Spec) else "Write spec: {}, for every default."
        return Reading([FIELD_VALUE.at("spec", "It is missing, or not a mapping.", fix)], None)
    if fault := values.unstorable(raw_spec, "spec"):
        return Reading([FIELD_VALUE.at(*fault, "Remove or correct it.")], None)
    if (size := len(json.dumps(raw_spec))) > LARGEST_SPEC:
        message = f"It takes {size >> 10} KiB, and the limit is {LARGEST_SPEC >> 10}."
        fix = "Put long values in a ConfigMap, and mount that through podTemplate."
        return Reading([SPEC_SIZE.at("spec", message, fix)], None)
    empty = "It is null, so the service has no such role."
    found: dict[str, Finding] = {
        role: EMPTY_ROLE.at(f"spec.{role}", empty, f"Write {role}: {{}}, or remove the line.")
        for role in ("prefill", "ffn")
        if role in _fields(root) and role in raw_spec and raw_spec[role] is None
    }
    document, partial = _without_nulls(raw_spec), False
    for _ in range(_ROUNDS):
        try:
            spec = root.model_validate(document, strict=True, by_name=False)
            return Reading(list(found.values()), spec, partial)
        except ValidationError as invalid:
            faults, left_out = _mend(root, document, invalid.errors(include_url=False))
        partial |= left_out
        for finding in faults:
            found.setdefault(finding.field, finding)
    return Reading(list(found.values()), None)
