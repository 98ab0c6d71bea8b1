"""Reads YAML or JSON as people save it, within limits, keeping the line of each value."""

import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final

import yaml
from yaml.constructor import SafeConstructor

LARGEST_FILE: Final = 4 << 20
DEEPEST: Final = 64
MOST_ALIASES: Final = 1000
# After aliases are expanded.
MOST_VALUES: Final = 200_000

_MERGE = "tag:yaml.org,2002:merge"
_FIELD_STEP = re.compile(r"\[(\d+)\]|\.?([^.\[]+)")
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab]\w\w\\ud[c-f]\w\w", re.IGNORECASE)
_ODD_SPACE = re.compile(r"^[ -]*(?:[\w./-]+:)?([\u00a0\u2000-\u200b\u3000])")


class UnreadableError(Exception):
    """Names the file, the cause and, where there is one, the line."""

    def __init__(self, source: str, cause: str, fix: str, line: int | None = None) -> None:
        self.source, self.cause, self.fix, self.line = source, cause, fix, line
        super().__init__(f"{source}{f', line {line}' if line else ''}: {cause} {fix}")


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Types plain values as kubectl does, where PyYAML would differ."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:bool", re.compile(r"^[yYnN]$"), list("yYnN"))
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def _number(loader: SafeConstructor, node: yaml.ScalarNode) -> Any:
    # YAML 1.1 would read 12:30 in base 60.
    if ":" in node.value:
        return node.value
    if node.tag.endswith("int"):
        return loader.construct_yaml_int(node)
    number = loader.construct_yaml_float(node)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


for _kind, _constructor in {
    "int": _number,
    "float": _number,
    "bool": lambda _loader, node: node.value.lower() in ("y", "yes", "true", "on"),
    "timestamp": SafeConstructor.construct_yaml_str,
    "value": SafeConstructor.construct_yaml_str,
}.items():
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _constructor)


@dataclass(frozen=True)
class Document:
    source: str
    content: Any
    node: yaml.Node

    def _find(self, field: str) -> tuple[yaml.Node, int]:
        """The deepest node of a path like spec.decode.args[2] that is written, and its line."""
        node, line = self.node, self.node.start_mark.line
        for index, key in _FIELD_STEP.findall(field):
            if isinstance(node, yaml.SequenceNode) and index and int(index) < len(node.value):
                node = node.value[int(index)]
                line = node.start_mark.line
                continue
            pairs = node.value if isinstance(node, yaml.MappingNode) else ()
            matches = [pair for pair in pairs if pair[0].value == key]
            if not matches:
                break
            line, node = matches[-1][0].start_mark.line, matches[-1][1]
        return node, line + 1

    def line_of(self, field: str) -> int:
        return self._find(field)[1]

    def part(self, field: str, content: Any) -> "Document":
        return Document(self.source, content, self._find(field)[0])


def _bytes(path: str, source: str) -> bytes:
    try:
        if path == "-":
            content = sys.stdin.buffer.read(LARGEST_FILE + 1)
        else:
            with Path(path).open("rb") as file:
                content = file.read(LARGEST_FILE + 1)
    except OSError as failure:
        raise UnreadableError(source, f"{failure.strerror}.", "Name a readable file.") from None
    if len(content) > LARGEST_FILE:
        raise UnreadableError(source, f"It exceeds {LARGEST_FILE >> 20} MiB.", "Split it.")
    return content


def _text(content: bytes, source: str) -> str:
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as failure:
        line = content[: failure.start].count(b"\n") + 1
        cause = f"Byte {content[failure.start]:#x} is not {encoding.removesuffix('-sig').upper()}."
        raise UnreadableError(source, cause, "Save the file as UTF-8.", line) from None
    # Joined files have a byte-order mark at the start of each, and DOS ends one with Ctrl-Z.
    text = re.sub(r"(?m)^\ufeff+", "", re.sub(r"\r+\n|\r", "\n", text)).removesuffix("\x1a")
    if bad := re.search(r"[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]", text):
        line = text.count("\n", 0, bad.start()) + 1
        cause = f"It holds the control character U+{ord(bad[0]):04X}."
        raise UnreadableError(source, cause, "Remove it, or save the file as UTF-8 text.", line)
    if re.match(r'\s*(\[\s*)?\{\s*"', text):
        # The two things that JSON has and YAML lacks.
        text = re.sub(r"(?m)^[ \t]+", " ", text)
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    return re.sub(r"(?m)^[ \t]+(?=#|$)", lambda blank: blank[0].replace("\t", " "), text)


def _check_limits(text: str, source: str) -> None:
    """On the flat stream of events, before anything recurses or is expanded."""
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = aliases = 0
    for event in yaml.parse(text, _Loader):
        line = event.start_mark.line + 1 if event.start_mark else None
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                raise UnreadableError(source, "An alias refers to itself.", "Remove it.", line)
            aliases += 1
            values += sizes.get(event.anchor, 0)
        values += 1
        for count, limit, what in (
            (len(open_nodes), DEEPEST, "levels of nesting"),
            (aliases, MOST_ALIASES, "aliases"),
            (values, MOST_VALUES, "values, counting what its aliases stand for"),
        ):
            if count > limit:
                cause = f"It has more than {limit} {what}."
                raise UnreadableError(source, cause, "Simplify or split it.", line)


def _check_keys(node: yaml.Node, source: str) -> None:
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _check_keys(item, source)
    elif isinstance(node, yaml.MappingNode):
        first: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                fix = "If this is a template, render it first."
                raise UnreadableError(source, "A key is itself a mapping or a list.", fix, line)
            if key.tag != _MERGE:
                if key.value in first:
                    cause = f"The key {key.value[:80]!r} is already on line {first[key.value]}."
                    raise UnreadableError(source, cause, "Keep one of the two.", line)
                first[key.value], key.tag = line, "tag:yaml.org,2002:str"
            _check_keys(value, source)


def _paste_fault(text: str, source: str, last_line: int | None = None) -> UnreadableError | None:
    """A parser stumbles some lines after these, in words that do not name them."""
    for number, line in enumerate(text.split("\n")[:last_line], 1):
        if odd := _ODD_SPACE.match(line):
            cause = f"It has U+{ord(odd[1]):04X}, which only looks like a space."
            return UnreadableError(source, cause, "Use plain spaces.", number)
        if line.startswith("```"):
            return UnreadableError(source, "It is a Markdown fence.", "Remove the fences.", number)
        if line.lstrip().startswith(("//", "/*")):
            return UnreadableError(source, "YAML and JSON have no such comment.", "Use #.", number)
    return None


def _syntax_error(failure: yaml.MarkedYAMLError, text: str, source: str) -> UnreadableError:
    mark = failure.problem_mark or failure.context_mark
    line = mark.line + 1 if mark else 1
    if re.match(r" *\t", "".join(text.split("\n")[line - 1 : line])):
        return UnreadableError(source, "It is indented with a tab.", "YAML needs spaces.", line)
    start = failure.context_mark
    context = f" ({failure.context}, from line {start.line + 1})" if start else ""
    cause = f"It is not YAML or JSON: {failure.problem}{context}."
    return UnreadableError(source, cause, "Check the indentation, quotes and brackets.", line)


def _construct(loader: Any, node: yaml.Node, source: str) -> Document:
    try:
        return Document(source, loader.construct_document(node), node)
    except (ValueError, IndexError, RecursionError):
        cause, line = "A number in this document cannot be read.", node.start_mark.line + 1
        raise UnreadableError(source, cause, "Correct it, or put it in quotes.", line) from None


def read(path: str) -> list[Document]:
    """`path` is - for standard input."""
    source = "standard input" if path == "-" else path
    text, found = _text(_bytes(path, source), source), []
    try:
        _check_limits(text, source)
        loader = _Loader(text)
        while loader.check_node():
            node = loader.get_node()
            _check_keys(node, source)
            found.append(_construct(loader, node, source))
    except yaml.MarkedYAMLError as failure:
        error = _syntax_error(failure, text, source)
        raise _paste_fault(text, source, error.line) or error from None
    except RecursionError:
        raise UnreadableError(source, "Its aliases nest too deeply.", "Simplify it.") from None
    # Such a line parses, as a key of the wrong mapping.
    top_keys = (key for doc in found if isinstance(doc.content, dict) for key in doc.content)
    if any(map(_ODD_SPACE.match, top_keys)) and (odd := _paste_fault(text, source)):
        raise odd
    return found
