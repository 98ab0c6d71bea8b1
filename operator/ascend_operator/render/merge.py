"""Merges a user's `podTemplate` over a rendered pod, much as `kubectl patch` would."""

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
    """A null removes our value, and never reaches the result."""
    if isinstance(patch, dict):
        base = base if isinstance(base, dict) else {}
        merged = dict(base)
        if field.endswith("Probe") and patch.keys() & _PROBE_ACTIONS:
            merged = {key: value for key, value in base.items() if key not in _PROBE_ACTIONS}
        for key, value in patch.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = merge(merged.get(key), value, key)
        return merged
    if isinstance(patch, list):
        if isinstance(base, list) and (merge_key := MERGE_KEYS.get(field)):
            items = {item[merge_key]: item for item in base}
            for item in patch:
                ours = None if field in _REPLACED_ITEMS else items.get(item[merge_key])
                items[item[merge_key]] = merge(ours, item)
            return list(items.values())
        kept = base if field == "tolerations" and isinstance(base, list) else []
        return [*kept, *(merge(None, item) for item in patch)]
    return patch
