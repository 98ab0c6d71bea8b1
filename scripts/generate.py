"""Writes the files that derive from the API types, the rules and the version: `make generate`."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from ascend_operator.admission import catalogue
from ascend_operator.api import crds
from ascend_operator.api.base import DNS_LABEL, Object
from ascend_operator.api.gateway import GatewaySpec
from ascend_operator.api.site import Pool
from ascend_operator.api.spec import Spec
from ascend_runtime import pins

ROOT = Path(__file__).parent.parent
CHART = "charts/ascend-operator"
_NOTICE = "Generated from the API types by `make generate`."


def _closed(properties: Object) -> Object:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _values_schema() -> Object:
    text, switch, free = {"type": "string"}, {"type": "boolean"}, {"type": "object"}
    image = {**text, "minLength": 1}
    pool = Pool.model_json_schema()

    def listed(item: Object) -> Object:
        return {"type": "array", "items": item}

    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "description": _NOTICE,
        "$defs": pool.pop("$defs"),
        **_closed(
            {
                "global": free,
                "imageRegistry": text,
                "imagePullSecrets": listed(text),
                "operatorImage": image,
                "runtimeImages": _closed(dict.fromkeys(("A2", "A3", "A5", "310P"), image)),
                "pools": {
                    **free,
                    "propertyNames": {"pattern": DNS_LABEL},
                    "additionalProperties": pool,
                },
                "scheduler": {"enum": ["default", "volcano"]},
                "hubCaBundle": _closed({"configMap": text, "key": image}),
                "huggingFaceEndpoint": text,
                "modelScopeEndpoint": text,
                "watchNamespaces": {**listed({**text, "pattern": DNS_LABEL}), "uniqueItems": True},
                "readNodes": switch,
                "deviceReportsNamespace": text,
                "networkPolicy": switch,
                "enginePeers": listed(free),
                "replicas": {"type": "integer", "minimum": 0},
                "resources": free,
                "nodeSelector": {**free, "additionalProperties": text},
                "tolerations": listed(free),
                "priorityClassName": text,
                "webhook": _closed(
                    {
                        "enabled": switch,
                        "failurePolicy": {"enum": ["Ignore", "Fail"]},
                        "existingSecret": text,
                        "caBundle": text,
                        "annotations": {**free, "additionalProperties": text},
                    }
                ),
                "monitoring": _closed(
                    {"podMonitors": switch, "alerts": switch, "dashboard": switch, "labels": free}
                ),
            }
        ),
    }


def _kind(field: Object) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    if "minimum" in field and "maximum" in field:
        return f"{'above ' * ('exclusiveMinimum' in field)}{field['minimum']} to {field['maximum']}"
    return {"array": "list"}.get(field.get("type", ""), field.get("type", "text or list"))


def _rows(schema: Object, path: str, seen: dict[str, str]) -> Iterator[str]:
    for name, field in schema["properties"].items():
        default: Any = field.get("default")
        shown = "" if default in (None, {}) else f"`{json.dumps(default).strip(chr(34))}`"
        shown = "required" if name in schema.get("required", ()) else shown
        text, same_as = field["description"], seen.setdefault(json.dumps(field), f"{path}{name}")
        if same_as != f"{path}{name}":
            yield f"| `{path}{name}` | {_kind(field)} | {shown} | As `{same_as}`. |"
            continue
        yield f"| `{path}{name}` | {_kind(field)} | {shown} | {text} |"
        inner = field.get("items", field)
        if "properties" in inner:
            yield from _rows(inner, f"{path}{name}{'[]' * ('items' in field)}.", seen)


def _field_reference() -> str:
    lines = ["# Field reference", "", f"{_NOTICE} `kubectl explain ais.spec` shows the same."]
    for title, model in (
        ("`spec` of an AscendInferenceService", Spec),
        ("`spec` of an AscendInferenceGateway", GatewaySpec),
        ("A pool in the Helm values", Pool),
    ):
        lines += [
            "",
            f"## {title}",
            "",
            "| Field | Values | Default | Meaning |",
            "|---|---|---|---|",
        ]
        lines += _rows(crds.schema_of(model, title), "", {})
    return "\n".join(lines) + "\n"


def _versioned(name: str, before: str) -> str:
    """A hand-written file, with the project's version after each match of `before`."""
    return re.sub(rf"({before})\d+\.\d+\.\d+", rf"\g<1>{pins.VERSION}", (ROOT / name).read_text())


def files() -> dict[str, str]:
    found = {
        f"{CHART}/values.schema.json": json.dumps(_values_schema(), indent=2) + "\n",
        "docs/fields.md": _field_reference(),
        "docs/rules.md": catalogue.markdown(),
    }
    for name, before in (
        (f"{CHART}/Chart.yaml", r"\nversion: |\nappVersion: "),
        (f"{CHART}/values.yaml", "ascend-operator:|ascend-runtime:"),
    ):
        found[name] = _versioned(name, before)
    for definition in crds.definitions():
        # Through JSON, so that YAML writes no aliases.
        body = yaml.safe_dump(json.loads(json.dumps(definition)), sort_keys=False, width=100)
        for folder in ("crds", f"{CHART}/crds"):
            found[f"{folder}/{definition['spec']['names']['plural']}.yaml"] = f"# {_NOTICE}\n{body}"
    return found


if __name__ == "__main__":
    for name, content in files().items():
        (ROOT / name).write_text(content)
