"""What `init`, `import` and `rollback` share: writing a spec the way a person would."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from typing import Any

import yaml

from ascend_operator.admission.findings import Finding
from ascend_operator.api.base import API_VERSION, SERVICE_KIND, Object
from ascend_operator.cli import terminal
from ascend_operator.cli.manifests.kubectl_yaml import TAG, Dumper
from ascend_operator.engines.profile import EngineProfile

_LONGEST_NAME = 40
_WIDTH = 100


def name_for(text: str) -> str:
    """Make a service's name from the last part of a model's URI or name."""
    last = text.partition("@")[0].rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^a-z0-9]+", "-", last.lower()).lstrip("0123456789-")
    return name[:_LONGEST_NAME].rstrip("-") or "model"


def _dotted(prefix: str, value: Any) -> Iterator[str]:
    if not isinstance(value, dict):
        yield f"{prefix}={json.dumps(value, ensure_ascii=False)}"
        return
    for key, item in value.items():
        yield from _dotted(f"{prefix}.{key}", item)


def flag_words(settings: Object, profile: EngineProfile) -> list[str]:
    """Write the `args` from which `args.settings` reads these settings."""
    words: list[str] = []
    for name, value in settings.items():
        kind = profile.flags.get(name, {}).get("kind", "list")
        if kind == "switch" and isinstance(value, bool):
            words.append(name if value else f"--no-{name[2:]}")
        elif kind == "list" and isinstance(value, list):
            words += [f"{name}={value[0]}"] if len(value) == 1 else [name, *value]
        elif kind != "json" and isinstance(value, dict):
            words += _dotted(name, value)
        else:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            words.append(f"{name}={text}")
    return words


class _Writer(Dumper):
    """Keeps a layout or a variable on one line."""


def _mapping(writer: Any, mapping: Object) -> Any:
    flat = not any(isinstance(value, dict | list) for value in mapping.values())
    return writer.represent_mapping(f"{TAG}map", mapping, flat and "uri" not in mapping)


_Writer.add_representer(dict, _mapping)


def manifest(name: str, spec: Object) -> Object:
    """Put a spec into a whole service."""
    return {
        "apiVersion": API_VERSION,
        "kind": SERVICE_KIND,
        "metadata": {"name": name},
        "spec": spec,
    }


def print_manifest(name: str, spec: Object) -> None:
    """Print one service on standard output."""
    options: Object = {"sort_keys": False, "width": 100_000, "allow_unicode": True}
    print(yaml.dump(manifest(name, spec), Dumper=_Writer, **options), end="")


def print_remarks(remarks: Iterable[str], findings: Iterable[Finding]) -> None:
    """Print on standard error, as comments, so that the manifest still reads after 2>&1."""
    judged = (f"{finding.severity}: {finding}" for finding in findings)
    for text in dict.fromkeys((*remarks, *judged)):
        whole_words: Object = {"break_long_words": False, "break_on_hyphens": False}
        lines = textwrap.wrap(terminal.one_line(text), _WIDTH - 4, **whole_words)
        terminal.remark("# " + "\n#   ".join(lines))
