"""Writes facts/pod.json from the Kubernetes client's models, which admission may not import.

`make generate` runs it.
"""

import json
import re
from pathlib import Path

from kubernetes.client import models

from ascend_operator import facts

FILE = Path(facts.__file__).with_name("pod.json")
_QUANTITIES = {"limits", "requests", "overhead", "sizeLimit", "divisor"}
_SCALARS = {"str": "text", "int": "integer", "bool": "boolean", "object": "any", "datetime": "text"}


def _type(written: str, field: str, found: dict[str, dict[str, str]]) -> str:
    if inner := re.fullmatch(r"(?i:list)\[(.+)\]", written):
        return f"[]{_type(inner[1], field, found)}"
    if inner := re.fullmatch(r"(?i:dict)[\[(]str, (.+)[\])]", written):
        return f"{{}}{_type(inner[1], field, found)}"
    if written in _SCALARS:
        return "quantity" if field in _QUANTITIES and written == "str" else _SCALARS[written]
    if written not in found:
        model = getattr(models, written)
        found[written] = {}
        for name, kind in model.openapi_types.items():
            wire = model.attribute_map[name]
            required = (
                "!" if name in model.model_fields and model.model_fields[name].is_required() else ""
            )
            found[written][wire] = _type(kind, wire, found) + required
    return written


def text() -> str:
    found: dict[str, dict[str, str]] = {}
    _type("V1PodTemplateSpec", "", found)
    lines = (f'"{name}": {json.dumps(found[name])}' for name in sorted(found))
    return "{\n" + ",\n".join(lines) + "\n}\n"


if __name__ == "__main__":
    FILE.write_text(text())
