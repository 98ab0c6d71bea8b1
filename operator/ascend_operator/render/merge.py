"""Merges a user's `podTemplate` over a rendered pod, much as `kubectl patch` would."""

import copy
from typing import Any

# Lists whose items are matched by this field. Tolerations are added; other lists replace ours.
MERGE_KEYS = {
    "containers": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "initContainers": "name",
    "ports": "containerPort",
    "volumeMounts": "mountPath",
    "volumes": "name",
}
# These hold exactly one kind of source, so two cannot be merged.
_REPLACED_ITEMS = ("env", "volumes")
_PROBE_ACTIONS = {"exec", "grpc", "httpGet", "tcpSocket"}


def merge(base: Any, patch: Any, field: str = "") -> Any:
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = dict(base)
        if field.endswith("Probe") and patch.keys() & _PROBE_ACTIONS:
            merged = {key: value for key, value in base.items() if key not in _PROBE_ACTIONS}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if isinstance(base, list) and isinstance(patch, list):
        if field == "tolerations":
            return base + copy.deepcopy(patch)
        if merge_key := MERGE_KEYS.get(field):
            items = {item[merge_key]: item for item in base}
            for item in patch:
                ours = None if field in _REPLACED_ITEMS else items.get(item[merge_key])
                items[item[merge_key]] = merge(ours, item)
            return list(items.values())
    return copy.deepcopy(patch)
