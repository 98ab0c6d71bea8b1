"""Parses a shell script as people save it and as tutorials print it."""

import re
from collections.abc import Iterator
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from ascend_operator.cli.commands.importing.unknowns import Place, Unknowns
from ascend_operator.cli.errors import UnreadableError

_LANGUAGE = Language(tree_sitter_bash.language())
_MOST_PASSES = 8
# A tutorial's <port> or <MODEL_PATH>, which bash would take for two redirections.
_TO_FILL_IN = re.compile(r"((?:\bserve|\s--[\w-]{1,80}) {1,8}|\w=)(<\w[\w .-]{0,60}>)(?=[\s/]|$)")
# Inside quotes, a blank is taken for one only in capitals, and where one word is assigned.
_QUOTED_WORD = re.compile(r'\s*(export\s+)?\w+="[^"\s]*"(\s|$)')
_CAPITAL_BLANK = re.compile(r"()(<[A-Z][A-Z0-9_]{2,60}>)")


def _parse(script: bytes) -> tuple[Node, bytes]:
    """The grammar can run a command on into the next line, so such ends get a semicolon."""
    for _ in range(_MOST_PASSES):
        root = Parser(_LANGUAGE).parse(script).root_node
        commands = QueryCursor(Query(_LANGUAGE, "(command) @c")).captures(root).get("c", [])
        ends = sorted(
            left.end_byte
            for command in commands
            for left, right in pairwise(part for part in command.children if part.type != "comment")
            if re.search(rb"#|(?<!\\)\n", script[left.end_byte : right.start_byte])
        )
        if not ends:
            return root, script
        script = b";".join(script[a:b] for a, b in pairwise([0, *ends, len(script)]))
    raise RecursionError


def _first_fault(node: Node) -> Node:
    while inner := next((child for child in node.children if child.has_error), None):
        node = inner
    return node


def _with_placeholders(text: str, source: str, unknowns: Unknowns) -> Iterator[str]:
    # A blank stands for the same value wherever it appears.
    blanks: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        # The line's text, then in turn what precedes a blank to fill in, the blank, and text.
        parts = [f" {line}"]
        if "'" not in line and '"' not in line:
            parts = _TO_FILL_IN.split(parts[0])
        elif _QUOTED_WORD.match(line):
            parts = _CAPITAL_BLANK.split(parts[0])
        for blank in (blank for blank in parts[2::3] if blank not in blanks):
            cause = f"{blank} is not filled in."
            blanks[blank] = unknowns.add(Place(source, number), cause, "Write its value.")
        parts[2::3] = [blanks[blank] for blank in parts[2::3]]
        yield "".join(parts)[1:]


def _odd_character(character: str, source: str, line: int) -> UnreadableError:
    cause = f"It holds the character U+{ord(character):04X}."
    return UnreadableError(source, cause, "Use plain spaces and hyphens.", line)


def parse(text: str, source: str, unknowns: Unknowns) -> tuple[Node, bytes]:
    """The syntax tree, and the bytes that its nodes point into. Can raise RecursionError."""
    if odd := re.search("[\0\ue000\ue001]|(?<!\\S)[\xa0\u2013\u2014]", text):
        raise _odd_character(odd[0], source, text.count("\n", 0, odd.start()) + 1)
    text = "\n".join(_with_placeholders(text, source, unknowns))
    # An editor's spaces after a backslash, or a last line that still has one.
    content = re.sub(r"\\[ \t]+$", r"\\", text, flags=re.MULTILINE).rstrip().removesuffix("\\")
    root, parsed = _parse(f"{content}\n".encode())
    words = QueryCursor(Query(_LANGUAGE, "(word) @w")).captures(root).get("w", [])
    if glued := [w.start_point.row for w in words if "\xa0".encode() in (w.text or b"")]:
        raise _odd_character("\xa0", source, min(glued) + 1)
    if root.has_error:
        line = _first_fault(root).start_point.row + 1
        fix = "Check its quotes and brackets, and replace any <placeholder>."
        raise UnreadableError(source, "It is not a shell script from here on.", fix, line)
    return root, parsed
