"""Which fields of an object are the operator's, by the API server's own record of them.

Whoever changes or removes a field takes it out of every other manager's set. So an object has
drifted exactly when our set lacks a field that we applied. Comparing values could not tell that,
since the server rewrites some, such as a CPU request of 0.5.
"""

import hashlib
from typing import Any, Final

import orjson

from ascend_operator.api.base import Object
from ascend_runtime import contract

MANAGER: Final = "ascend-operator"
# A hash of what the operator last applied to an object.
APPLIED: Final = f"{contract.GROUP}/applied"
# Releases that wrote whole objects named no manager, so the server took aiohttp's user agent.
_EARLIER_MANAGER = "Python"


def digest(item: Object) -> str:
    """Every reconciliation takes this of every object, for which `names.digest` is too slow."""
    return hashlib.sha256(orjson.dumps(item, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]


def _is_ours(entry: Object) -> bool:
    return (entry["manager"], entry["operation"]) == (MANAGER, "Apply")


def ours(metadata: Object) -> Object | None:
    """The set of fields that the operator has applied and still holds."""
    return next((e["fieldsV1"] for e in metadata.get("managedFields", ()) if _is_ours(e)), None)


def _holds_item(fields: Object, item: Any) -> bool:
    if not isinstance(item, dict):
        return any(key[:2] == "v:" and orjson.loads(key[2:]) == item for key in fields)
    # The server adds defaults to an item's key, such as a port's protocol.
    return any(
        all(item.get(name, value) == value for name, value in orjson.loads(key[2:]).items())
        and _holds(held, item)
        for key, held in fields.items()
        if key[:2] == "k:"
    )


def _holds(fields: Object, value: Any) -> bool:
    # A scalar has no parts, and nor has a list or a map that is owned as a whole.
    if not fields:
        return True
    if isinstance(value, list):
        return all(_holds_item(fields, item) for item in value)
    return all(
        part in (None, {}, []) or (f"f:{name}" in fields and _holds(fields[f"f:{name}"], part))
        for name, part in value.items()
    )


def cover(fields: Object, item: Object) -> bool:
    """Whether the set holds every field of a rendered object."""
    tracked = {key: value for key, value in item.items() if key not in ("apiVersion", "kind")}
    tracked["metadata"] = item["metadata"] | {"name": None, "namespace": None}
    return bool(fields) and _holds(fields, tracked)


def inherited(metadata: Object) -> list[Object] | None:
    """The managedFields in which what an earlier release wrote counts as applied, if it wrote.

    The next apply then removes what is no longer rendered.
    """
    entries = metadata.get("managedFields", [])

    def is_earlier_release(entry: Object) -> bool:
        annotations = entry["fieldsV1"].get("f:metadata", {}).get("f:annotations", {})
        return entry["manager"] == _EARLIER_MANAGER and f"f:{APPLIED}" in annotations

    if not any(map(is_earlier_release, entries)) or any(map(_is_ours, entries)):
        return None
    applied = {"manager": MANAGER, "operation": "Apply"}
    return [entry | applied if is_earlier_release(entry) else entry for entry in entries]


def _minus(theirs: Object, own: Object) -> Object:
    left = {}
    for key, fields in theirs.items():
        if key not in own:
            left[key] = fields
        elif (rest := _minus(fields, own[key])).keys() - {"."}:
            left[key] = rest
    return left


def unshared(metadata: Object) -> list[Object] | None:
    """The managedFields in which nobody shares our fields by accident, if anybody does.

    Whoever restores an object from a backup holds all of it, and the server removes no field
    that another still holds. A manager that applies has asked for its fields, and keeps them.
    """
    entries, own = metadata.get("managedFields", []), ours(metadata) or {}
    after = [
        entry | {"fieldsV1": _minus(entry["fieldsV1"], own)}
        if entry["operation"] == "Update"
        else entry
        for entry in entries
    ]
    return None if after == entries else [entry for entry in after if entry["fieldsV1"]]
