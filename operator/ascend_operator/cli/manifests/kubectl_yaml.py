"""PyYAML's loader and dumper, with plain values typed as kubectl types them."""

import re
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

TAG = "tag:yaml.org,2002:"


class Loader(yaml.CSafeLoader):
    """Reads y and 1e3 as a boolean and a number, and dates and 12:30 as text."""


class Dumper(yaml.CSafeDumper):
    """Quotes text that kubectl would read as something else, and writes no aliases."""

    def ignore_aliases(self, _data: object) -> bool:
        return True


def _number(loader: SafeConstructor, node: yaml.ScalarNode) -> Any:
    # YAML 1.1 would read 12:30 in base 60.
    if ":" in node.value:
        return node.value
    if node.tag.endswith("int"):
        return loader.construct_yaml_int(node)
    number = loader.construct_yaml_float(node)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


_NUMBERS: dict[Any, str] = {
    Loader: r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$",
    Dumper: r"^[-+]?([\d_.]+([eE][-+]?\d+)?|0[oOxXbB]\w+)$",
}
for _side, _pattern in _NUMBERS.items():
    _side.add_implicit_resolver(f"{TAG}bool", re.compile(r"^[yYnN]$"), list("yYnN"))
    _side.add_implicit_resolver(f"{TAG}float", re.compile(_pattern), list("-+.0123456789"))

_CONSTRUCTORS: dict[str, Any] = {
    "int": _number,
    "float": _number,
    "bool": lambda _loader, node: node.value.lower() in ("y", "yes", "true", "on"),
    "timestamp": SafeConstructor.construct_yaml_str,
    "value": SafeConstructor.construct_yaml_str,
}
for _kind, _constructor in _CONSTRUCTORS.items():
    Loader.add_constructor(f"{TAG}{_kind}", _constructor)
