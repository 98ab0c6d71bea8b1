"""Reads YAML or JSON within limits, keeping the line of each value."""

import json
import re
from dataclasses import dataclass
from typing import Any, Final

import yaml

from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import files
from ascend_operator.cli.manifests.kubectl_yaml import TAG, Loader

LARGEST_FILE: Final = 4 << 20
# Values are counted after aliases are expanded.
LIMITS: Final = {"levels of nesting": 64, "aliases": 1000, "values, with aliases expanded": 200_000}

_FIELD_STEP = re.compile(r"\[(\d+)\]|\.?([^.\[]+)")
# Valid YAML or JSON that libyaml refuses.
_MARK_OF_JOINED_FILE = re.compile(r"^\ufeff+", re.MULTILINE)
_BLANK_WITH_TAB = re.compile(r"^ *\t[ \t]*+(?=#|$)|\A\s++(?=[{\[])", re.MULTILINE)
_SURROGATE_PAIR = re.compile(r"(?<!\\)\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """One value of a file, with the place of everything in it."""

    source: str
    content: Any
    node: yaml.Node
    # The key and value nodes of each mapping node, by key.
    entries: dict[yaml.Node, dict[str, tuple[yaml.Node, yaml.Node]]]

    def _find(self, field: str) -> tuple[yaml.Node, yaml.Node]:
        key = node = self.node
        for index, name in _FIELD_STEP.findall(field):
            if isinstance(node, yaml.SequenceNode) and index and int(index) < len(node.value):
                key = node = node.value[int(index)]
            elif entry := self.entries.get(node, {}).get(name):
                key, node = entry
            else:
                break
        return key, node

    def line_of(self, field: str) -> int:
        """The line of a path like spec.decode.args[2], or of as much of it as is written."""
        return int(self._find(field)[0].start_mark.line) + 1

    def part(self, field: str, content: Any) -> "Document":
        return Document(self.source, content, self._find(field)[1], self.entries)


def _within_limits(text: str, source: str) -> str:
    """Check the flat stream of events before anything recurses, and return the text to load."""
    spaced = _BLANK_WITH_TAB.sub(lambda blank: blank[0].replace("\t", " "), text)
    open_nodes: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    pieces, values, aliases, done = [], 0, 0, 0
    for event in yaml.parse(spaced, Loader):
        start, end = event.start_mark, event.end_mark
        assert start and end
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in open_nodes):
                cause = "An alias refers to itself."
                raise UnreadableError(source, cause, "Remove it.", start.line + 1)
            aliases, values = aliases + 1, values + sizes.get(event.anchor, 0)
        elif isinstance(event, yaml.ScalarEvent) and event.style:
            # Within a block or quotes, a tab is the user's text.
            pieces += [spaced[done : start.index], text[start.index : end.index]]
            done = end.index
        values += 1
        for count, what in zip((len(open_nodes), aliases, values), LIMITS, strict=True):
            if count > LIMITS[what]:
                cause = f"It has more than {LIMITS[what]} {what}."
                raise UnreadableError(source, cause, "Simplify or split it.", start.line + 1)
    return "".join(pieces) + spaced[done:]


def _index(node: yaml.Node, entries: dict[yaml.Node, Any], source: str) -> None:
    """Fill `entries`, and refuse a repeated key. Every key is text, as it is for kubectl."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _index(item, entries, source)
    elif isinstance(node, yaml.MappingNode):
        own = entries[node] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                fix = "If this is a template, render it first."
                raise UnreadableError(source, "A key is itself a mapping or a list.", fix, line)
            if key.tag != f"{TAG}merge":
                if first := own.get(key.value):
                    where = f"already on line {first[0].start_mark.line + 1}"
                    cause = f"The key {key.value[:80]!r} is {where}."
                    raise UnreadableError(source, cause, "Keep one of the two.", line)
                own[key.value], key.tag = (key, value), f"{TAG}str"
            _index(value, entries, source)


def read(path: str) -> list[Document]:
    """Read every document of a file, or of standard input for -."""
    return parse(files.read_text(path, LARGEST_FILE), files.name_of(path))


def parse(text: str, source: str) -> list[Document]:
    """The documents of a file's text."""
    found, line = [], 1
    text = _MARK_OF_JOINED_FILE.sub("", text)
    if text.lstrip().startswith(("{", "[")):
        text = _SURROGATE_PAIR.sub(lambda pair: json.loads(f'"{pair[0]}"'), text)
    try:
        loader = Loader(_within_limits(text, source))
        while loader.check_node() and (node := loader.get_node()):
            line, entries = node.start_mark.line + 1, dict[yaml.Node, Any]()
            _index(node, entries, source)
            found.append(Document(source, loader.construct_document(node), node, entries))
    except yaml.MarkedYAMLError as failure:
        line = failure.problem_mark.line + 1 if failure.problem_mark else line
        begins = "".join(text.split("\n")[line - 1 : line])[:12]
        since = failure.context_mark
        context = f" ({failure.context}, from line {since.line + 1})" if since else ""
        cause = f"It is not YAML or JSON at {begins!r}: {failure.problem}{context}."
        fix = "Indent with plain spaces, and check the quotes and brackets."
        # The parser stumbles some lines after one of these, in words that do not name it.
        if "\xa0" in text and (odd := text.count("\n", 0, text.index("\xa0")) + 1) <= line:
            fix = f"Line {odd} has a no-break space. {fix}"
        raise UnreadableError(source, cause, fix, line) from None
    except yaml.reader.ReaderError as failure:
        line = text.encode().count(b"\n", 0, failure.position) + 1
        cause = f"It holds the control character U+{failure.character:04X}."
        raise UnreadableError(source, cause, "Remove it.", line) from None
    except RecursionError:
        raise UnreadableError(source, "Its aliases nest too deeply.", "Simplify it.") from None
    except (ValueError, IndexError):
        cause = "A number in this document cannot be read."
        raise UnreadableError(source, cause, "Correct it, or put it in quotes.", line) from None
    return found
