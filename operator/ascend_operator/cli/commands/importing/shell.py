"""Finds the `vllm serve` commands of a shell script, with their variables. Nothing is run.

A value that only running the script would give becomes a placeholder from `Unknowns`. It is an
error only if it reaches the manifest: most stand for addresses and ports, which are dropped.
"""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import PurePosixPath
from typing import Final

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import files

LARGEST_SCRIPT: Final = 1 << 20
# Loops and functions can multiply the work, and a variable can double on every line.
MOST_STEPS: Final = 100_000
MOST_EXPANDED_CHARACTERS: Final = 16 << 20

_MOST_PASSES = 8
_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")
_WRAPPER = re.compile(r"nohup|exec|env|time|setsid|sudo|numactl|taskset|stdbuf|uv|python[\d.]*")
_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?[-=?+]).*)?\}?", re.ASCII | re.DOTALL)
# A tutorial's <port> or <MODEL_PATH>, which bash would take for two redirections.
_TO_FILL_IN = re.compile(r"((?:\bserve|\s--[\w-]{1,80}) {1,8}|\w=)(<\w[\w .-]{0,60}>)(?=[\s/]|$)")
_SEQUENCES = ("program", "compound_statement", "do_group", "pipeline", "variable_assignments")
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right),
}
# These change nothing that an engine or its node would notice.
_HARMLESS = ("echo", "printf", "set", "sleep", "wait", "true", ":", "trap", "exit")


@dataclass(frozen=True)
class Place:
    """A line of a script."""

    source: str
    line: int

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}"


class Unknowns:
    """The values that could not be resolved, behind the placeholders that stand for them."""

    def __init__(self) -> None:
        self._errors: list[UnreadableError] = []

    def add(self, place: Place, cause: str, fix: str) -> str:
        self._errors.append(UnreadableError(place.source, cause, fix, place.line))
        return f"\ue000{len(self._errors) - 1}\ue001"

    def within(self, value: object) -> Iterator[UnreadableError]:
        """The error of each placeholder in a text, or in a JSON value."""
        if isinstance(value, str):
            yield from (self._errors[int(number)] for number in _PLACEHOLDER.findall(value))
        elif isinstance(value, dict | list | tuple):
            for item in value.items() if isinstance(value, dict) else value:
                yield from self.within(item)


def is_known(value: object) -> bool:
    """Whether a value is anything but a text with a placeholder."""
    return not (isinstance(value, str) and _PLACEHOLDER.search(value))


def shown(text: str) -> str:
    """A text for a message, with an ellipsis for each placeholder."""
    return _PLACEHOLDER.sub("…", text)


@dataclass(frozen=True)
class Command:
    """One `vllm serve`: the words after those two, and the variables exported to it."""

    place: Place
    words: list[str]
    environment: dict[str, str]


def _start(node: Node) -> int:
    """Within quotes, the parser counts the spaces before an expansion as part of it."""
    sign = re.search(rb"[$`]", node.text or b"") if node.type in _EXPANSIONS else None
    return node.start_byte + (sign.start() if sign else 0)


class _Script:
    def __init__(self, source: str, text: bytes, given: dict[str, str], unknowns: Unknowns) -> None:
        self.commands: list[Command] = []
        self.skipped: dict[int, str] = {}
        self._source, self._bytes, self._given, self._unknowns = source, text, given, unknowns
        # As in bash, a plain variable is an array of one.
        self._values = {name: [value] for name, value in given.items()}
        self._exported: set[str] = set()
        self._functions: dict[str, Node] = {}
        # The statement that decides at run time whether the present one runs.
        self._condition: Node | None = None
        self._steps = self._characters = 0

    def _place(self, node: Node) -> Place:
        return Place(self._source, node.start_point.row + 1)

    def _text(self, node: Node) -> str:
        return self._bytes[_start(node) : node.end_byte].decode()

    def _refuse(self, node: Node, cause: str, fix: str) -> UnreadableError:
        return UnreadableError(self._source, cause, fix, self._place(node).line)

    def _cut_off(self, node: Node, flag: str) -> UnreadableError:
        fix = "End each line before it with a backslash, and put no comment or gap between."
        return self._refuse(node, f"{flag[:60]} is not part of a command.", fix)

    def _spend(self, node: Node, characters: int = 0) -> None:
        self._steps, self._characters = self._steps + 1, self._characters + characters
        if self._steps > MOST_STEPS or self._characters > MOST_EXPANDED_CHARACTERS:
            limits = f"{MOST_STEPS} steps or {MOST_EXPANDED_CHARACTERS >> 20} MiB of text"
            raise self._refuse(node, f"It expands to more than {limits}.", "Simplify it.")

    def _at_run_time(self, node: Node) -> str:
        cause = f"Only running the script would give {self._text(node)[:60]}."
        return self._unknowns.add(self._place(node), cause, "Write its value, or give --set.")

    def _lookup(self, name: str, node: Node) -> list[str]:
        if name in self._values:
            self._spend(node, sum(map(len, self._values[name])) + len(self._values[name]))
            return self._values[name]
        if name in ("@", "*"):
            return []
        fix = f"Give --set {name}=VALUE."
        return [self._unknowns.add(self._place(node), f"The script does not set ${name}.", fix)]

    def _integer(self, node: Node) -> int:
        """Raises ValueError for anything but whole numbers and + - * /."""
        parts = node.named_children
        if node.type == "binary_expression" and node.children[1].type in _ARITHMETIC:
            result = _ARITHMETIC[node.children[1].type](*map(self._integer, parts))
        elif node.type in ("arithmetic_expansion", "parenthesized_expression"):
            (result,) = map(self._integer, parts)
        elif node.type == "variable_name":
            result = int("".join(self._lookup(self._text(node), node)))
        else:
            result = int(self._joined(node))
        if abs(result) >= 2**53:
            raise ValueError
        return result

    def _here_document(self, node: Node) -> str | None:
        """The text of $(cat <<EOF ... EOF), a usual way to write JSON."""
        start = re.match(r"\$\(\s*cat\s*<<\s*(['\"]?)\w+\1\s*\n", self._text(node))
        redirects = node.named_children[0].named_children[1:] if start else []
        for body in (part for each in redirects for part in each.named_children):
            if start and body.type == "heredoc_body":
                text = self._text(body) if start[1] else self._interpolated(body, "$`\\")[0]
                return text.rstrip("\n")
        return None

    def _expand(self, node: Node) -> list[str]:
        """What an expansion stands for: one text, or those of an array."""
        if node.type == "arithmetic_expansion":
            try:
                return [str(self._integer(node))]
            except (ValueError, ZeroDivisionError):
                return [self._at_run_time(node)]
        if node.type == "command_substitution":
            return [self._here_document(node) or self._at_run_time(node)]
        if not (parameter := _PARAMETER.fullmatch(self._text(node))):
            return [self._at_run_time(node)]
        name, every, test = parameter.groups()
        is_set = name in self._values
        if is_set and test and test[0] == ":":
            is_set = any(self._values[name])
        if test and test[-1] != "?" and is_set == (test[-1] == "+"):
            # The word after the operator, with the spaces between its parts.
            word, end = "", next(c for c in node.children if c.type == test).end_byte
            for part in node.named_children[1:]:
                word += self._bytes[end : part.start_byte].decode() + self._joined(part)
                end = part.end_byte
            if test[-1] == "=":
                self._set(name, [word], node)
            return [word]
        if test and test[-1] == "+":
            return [""]
        values = self._lookup(name, node)
        return values if every or name in "@*" else values[:1] or [""]

    def _interpolated(self, node: Node, escapable: str) -> list[str]:
        """The inside of double quotes or of a here-document. Only an array makes several words."""

        def literal(start: int, end: int) -> str:
            pattern = rf"\\(?:\n|([{re.escape(escapable)}]))"
            return re.sub(pattern, r"\1", self._bytes[start:end].decode())

        quote = int(node.type == "string")
        words, position = [""], node.start_byte + quote
        for part in (child for child in node.named_children if child.type in _EXPANSIONS):
            start, values = _start(part), self._expand(part)
            if not values and part.end_byte - start == node.end_byte - node.start_byte - 2 * quote:
                return []
            first, *rest = (values if "@" in self._text(part) else [" ".join(values)]) or [""]
            words[-1] += literal(position, start) + first
            words += rest
            position = part.end_byte
        words[-1] += literal(position, node.end_byte - quote)
        return words

    def _pieces(self, node: Node, *, split: bool) -> Iterator[str | None]:
        """The parts of a word in order, with None where the shell starts another word."""
        self._spend(node)
        text = self._text(node)
        if node.type in ("concatenation", "command_name"):
            for child in node.children:
                yield from self._pieces(child, split=split)
        elif node.type == "raw_string":
            yield text[1:-1]
        elif node.type == "ansi_c_string" and "\\" not in text:
            yield text[2:-1]
        elif node.type == "string":
            for index, word in enumerate(self._interpolated(node, '$`"\\')):
                yield from (None, word) if index else (word,)
        elif node.type in _EXPANSIONS:
            value = " ".join(self._expand(node))
            for index, word in enumerate(re.split(r"[ \t\n]+", value) if split else [value]):
                yield from [None] * bool(index) + [word] * bool(word)
        elif node.named_child_count or node.type == "ansi_c_string" or text.startswith("~"):
            yield self._at_run_time(node)
        else:
            yield re.sub(r"\\(?:\n|(.))", r"\1", text)

    def _joined(self, node: Node) -> str:
        return "".join(" " if part is None else part for part in self._pieces(node, split=False))

    def _words(self, nodes: list[Node]) -> list[str]:
        words: list[list[str]] = []
        end = 0
        for node in (node for node in nodes if node.type != "comment"):
            # A backslash with no space around it continues a word.
            if not words or self._bytes[end : node.start_byte].replace(b"\\\n", b""):
                words.append([])
            for piece in self._pieces(node, split=True):
                if piece is None:
                    words.append([])
                else:
                    words[-1].append(piece)
            end = node.end_byte
        return ["".join(word) for word in words if word]

    def _set(self, name: str, values: list[str], node: Node) -> None:
        if self._condition:
            cause = f"The value of ${name} depends on line {self._place(self._condition).line}."
            values = [self._unknowns.add(self._place(node), cause, f"Give --set {name}=VALUE.")]
        self._values[name] = [self._given[name]] if name in self._given else values

    def _assign(self, node: Node) -> str:
        target, sign, *rest = node.children
        name = self._text(target).partition("[")[0]
        if name.startswith("-"):
            raise self._cut_off(node, name)
        is_array = bool(rest) and rest[0].type == "array"
        values = (
            self._words(rest[0].named_children) if is_array else ["".join(map(self._joined, rest))]
        )
        if target.type == "subscript":
            values = [self._at_run_time(node)]
        elif sign.type == "+=" and name in self._values:
            earlier = self._lookup(name, node)
            values = [*earlier, *values] if is_array else ["".join(earlier[:1] + values)]
        self._set(name, values, node)
        return name

    def _declare(self, node: Node) -> None:
        exports = node.children[0].type == "export"
        for part in node.named_children:
            name = self._assign(part) if part.type == "variable_assignment" else self._joined(part)
            if quoted := _ASSIGNMENT.fullmatch(name):
                name = quoted[1]
                self._set(name, [quoted[2]], part)
            if name.startswith("-"):
                exports = "n" not in name and (exports or "x" in name)
            elif exports:
                self._exported.add(name)
                self._values[name] = self._lookup(name, part)

    def _serve(self, node: Node, words: list[str]) -> bool:
        """Record the command if it starts vLLM's server."""
        programs = [PurePosixPath(word).name for word in words]
        starts = [
            at + 2
            for at in range(len(words) - 1)
            if (programs[at], words[at + 1]) in (("vllm", "serve"), ("-m", _SERVER_MODULE))
        ]
        if not starts or not (starts[0] == 2 or _WRAPPER.fullmatch(programs[0])):
            return False
        if self._condition:
            cause = f"Whether this runs depends on line {self._place(self._condition).line}."
            raise self._refuse(node, cause, "Keep only the vllm serve commands that run.")
        found = {
            name: "".join(self._values[name][:1]) for name in self._values if name in self._exported
        }
        found |= {m[1]: m[2] for word in words[: starts[0]] if (m := _ASSIGNMENT.fullmatch(word))}
        self._spend(node, sum(map(len, found.values())) + len(found))
        self.commands.append(Command(self._place(node), words[starts[0] :], found))
        return True

    def _call(self, body: Node, arguments: list[str]) -> None:
        def positional(*, wanted: bool) -> dict[str, list[str]]:
            return {n: v for n, v in self._values.items() if (n.isdecimal() or n in "@*") == wanted}

        outer = positional(wanted=True)
        numbered = {str(number): [word] for number, word in enumerate(arguments, 1)}
        self._values = positional(wanted=False) | numbered | dict.fromkeys("@*", arguments)
        self.walk(body)
        self._values = positional(wanted=False) | outer

    def _command(self, node: Node, outer_redirects: list[Node]) -> None:
        redirects = [*node.children_by_field_name("redirect"), *outer_redirects]
        # The parser takes the words after a redirection for further file names.
        later = [word for r in redirects for word in r.children_by_field_name("destination")[1:]]
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        words = self._words(parts + later)
        own = [part for part in node.children if part.type == "variable_assignment"]
        before = (dict(self._values), set(self._exported)) if own else None
        self._exported.update(map(self._assign, own))
        program = words[0] if words else ":"
        if program.startswith("-"):
            raise self._cut_off(node, shown(program).partition("=")[0])
        if program in self._functions:
            self._call(self._functions[program], words[1:])
        elif self._serve(node, words):
            for redirect in redirects:
                if re.match(r"<\w", self._text(redirect)):
                    cause = f"{self._text(redirect).split()[0]}> looks like a placeholder."
                    raise self._refuse(redirect, cause, "Write its value.")
        elif program == "shift":
            self._values = {n: v for n, v in self._values.items() if not n.isdecimal()}
        elif program not in _HARMLESS:
            self.skipped.setdefault(self._place(node).line, shown(program)[:40])
        if before:
            self._values, self._exported = before

    def _perhaps(self, condition: Node, nodes: list[Node]) -> None:
        outer, self._condition = self._condition, self._condition or condition
        for node in nodes:
            self.walk(node)
        self._condition = outer

    def _loop(self, node: Node) -> None:
        name, *_, body = node.named_children
        items = self._words(node.children_by_field_name("value"))
        if not items or not all(map(is_known, items)):
            return self._perhaps(node, [body])
        for item in items:
            self._set(self._text(name), [item], node)
            self.walk(body)

    def walk(self, node: Node, redirects: list[Node] | None = None) -> None:
        """Follow one statement. The redirections are those of its last command."""
        self._spend(node)
        parts = node.named_children
        if node.type == "command":
            self._command(node, redirects or [])
        elif node.type == "redirected_statement":
            self.walk(parts[0], parts[1:])
        elif node.type == "variable_assignment":
            self._assign(node)
        elif node.type == "declaration_command":
            self._declare(node)
        elif node.type == "unset_command":
            for name in map(self._joined, parts):
                self._set(name, [], node)
                if not self._condition:
                    self._exported.discard(name)
        elif node.type == "function_definition":
            self._functions[self._text(parts[0])] = parts[1]
        elif node.type == "for_statement":
            self._loop(node)
        elif node.type == "subshell":
            before = dict(self._values), set(self._exported)
            for part in parts:
                self.walk(part)
            self._values, self._exported = before
        elif node.type == "list" and not self._succeeds(node):
            self.walk(parts[0])
            self._perhaps(node, parts[1:])
        elif node.type in ("list", *_SEQUENCES):
            for part in parts:
                self.walk(part, redirects if part is parts[-1] else None)
        else:
            self._perhaps(node, parts)

    def _succeeds(self, node: Node) -> bool:
        """In `cd x && vllm serve`, the first part is a step. In `[ x ] && y`, it is a test."""
        if node.type == "list":
            return node.children[1].type == "&&" and self._succeeds(node.children[0])
        return not re.match(r"\[|\(\(|!|(test|grep|command|which)\s", self._text(node))


def _parse(script: bytes) -> tuple[Node, bytes]:
    """The grammar can run a command on into the next line, so such ends get a semicolon."""
    language = Language(tree_sitter_bash.language())
    for _ in range(_MOST_PASSES):
        root = Parser(language).parse(script).root_node
        commands = QueryCursor(Query(language, "(command) @c")).captures(root).get("c", [])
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
    for number, line in enumerate(text.split("\n"), 1):
        # The line's text, then in turn what precedes a blank to fill in, the blank, and text.
        parts = (
            _TO_FILL_IN.split(f" {line}") if "'" not in line and '"' not in line else [f" {line}"]
        )
        parts[2::3] = [
            unknowns.add(Place(source, number), f"{blank} is not filled in.", "Write its value.")
            for blank in parts[2::3]
        ]
        yield "".join(parts)[1:]


def read(path: str, given: dict[str, str], unknowns: Unknowns) -> tuple[list[Command], list[str]]:
    """Find a script's commands, with `given` variables fixed. Also returns remarks."""
    source = files.name_of(path)
    text = files.read_text(path, LARGEST_SCRIPT)
    if odd := re.search("[\0\ue000\ue001]|(?<!\\S)[\xa0\u2013\u2014]", text):
        cause = f"It holds the character U+{ord(odd[0]):04X}."
        line = text.count("\n", 0, odd.start()) + 1
        raise UnreadableError(source, cause, "Use plain spaces and hyphens.", line)
    text = "\n".join(_with_placeholders(text, source, unknowns))
    # An editor's spaces after a backslash, or a last line that still has one.
    content = re.sub(r"\\[ \t]+$", r"\\", text, flags=re.MULTILINE).rstrip().removesuffix("\\")
    try:
        root, parsed = _parse(f"{content}\n".encode())
        if root.has_error:
            line = _first_fault(root).start_point.row + 1
            fix = "Check its quotes and brackets, and replace any <placeholder>."
            raise UnreadableError(source, "It is not a shell script from here on.", fix, line)
        script = _Script(source, parsed, given, unknowns)
        script.walk(root)
    except RecursionError:
        raise UnreadableError(source, "It nests too deeply.", "Simplify it.") from None
    if not script.commands:
        fix = "Name the script that has it. If docker or bash -c starts it, copy the command out."
        raise UnreadableError(source, "It runs no vllm serve command.", fix)
    skipped = ", ".join(f"{program} (line {line})" for line, program in script.skipped.items())
    remark = f"{source}: neither run nor carried over: {skipped}."
    return script.commands, [remark] if skipped else []
