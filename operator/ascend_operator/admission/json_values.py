"""Checks on free-form JSON: that it can be stored, and that it fits an engine option's shape."""

import math
import re
from collections.abc import Iterator
from typing import Any, Final

from ascend_operator.admission.findings import correction, one_of, quote

DEEPEST: Final = 32
_UNSTORABLE_TEXT = re.compile("[\0\ud800-\udfff]")
# The words that pydantic, and so the engine, takes for a boolean.
_TRUE = ("1", "on", "t", "true", "y", "yes")
_FALSE = ("0", "off", "f", "false", "n", "no")


def unstorable(value: object, path: str, depth: int = 0) -> tuple[str, str] | None:
    """The first place, with the reason, that a process or the API server could not carry."""
    if depth > DEEPEST:
        return path, f"It nests more than {DEEPEST} levels deep."
    if isinstance(value, dict):
        if not all(isinstance(key, str) and not _UNSTORABLE_TEXT.search(key) for key in value):
            return path, "One of its keys is not plain text."
        children = [(item, f"{path}.{key[:80]}") for key, item in value.items()]
    elif isinstance(value, list):
        children = [(item, f"{path}[{index}]") for index, item in enumerate(value)]
    elif isinstance(value, str):
        bad = _UNSTORABLE_TEXT.search(value)
        return (path, f"It holds the character U+{ord(bad[0]):04X}.") if bad else None
    elif isinstance(value, int | float):
        fits = abs(value) < 2**63 and math.isfinite(value)
        return None if fits else (path, "It is a number that 64 bits cannot hold.")
    else:
        return None if value is None else (path, "It is not a JSON value.")
    return next(filter(None, (unstorable(*child, depth + 1) for child in children)), None)


def is_true(value: object) -> bool:
    return str(value).strip().lower() in _TRUE


def as_integer(value: object) -> int | None:
    """The engine reads 8, 8.0 and "8" alike."""
    whole = re.fullmatch(r"(-?\d{1,18})(\.0+)?", str(value), re.ASCII)
    return int(whole[1]) if whole else None


def _fits(value: object, kind: str) -> bool:
    if kind == "boolean":
        return str(value).lower() in (*_TRUE, *_FALSE)
    if kind == "integer":
        return isinstance(value, bool) or as_integer(value) is not None
    if kind == "number":
        return isinstance(value, int | float) or bool(re.fullmatch(r"-?\d+(\.\d+)?", str(value)))
    return isinstance(value, {"text": str, "list": list}.get(kind, object))


def misfits(value: Any, shape: Any, path: str) -> Iterator[tuple[str, str]]:
    """A message and a fix for each. `shape` is a dict of keys, a list of choices or a type."""
    if value is None:
        return
    if isinstance(shape, str):
        if not _fits(value, shape):
            yield f"{path} is {quote(value)}, and takes a value of type {shape}.", "Correct it."
    elif isinstance(shape, list):
        if value not in shape:
            fix = correction(str(value), map(str, shape), f"Use {one_of(shape)}.")
            yield f"{path} cannot be {quote(value)}.", fix
    elif not isinstance(value, dict):
        yield f"{path} is {quote(value)}, and takes a JSON object.", 'Write {"key": value}.'
    else:
        for key, item in value.items():
            if key in shape:
                yield from misfits(item, shape[key], f"{path}.{key}")
                continue
            homes = [name for name, part in shape.items() if isinstance(part, dict) and key in part]
            fix = f"Move it into {homes[0]}." if homes else correction(key, shape, "Remove it.")
            yield f"{path} has no key {quote(key)}.", fix
