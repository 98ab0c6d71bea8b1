"""A script's variables, and the words that bash would make of them. Nothing is run."""

import operator
import re
from collections.abc import Callable, Iterator
from typing import Final

from tree_sitter import Node

from ascend_operator.cli.commands.importing.unknowns import Place, Unknowns, is_known
from ascend_operator.cli.errors import UnreadableError

# Loops and functions can multiply the work, and a variable can double on every line.
MOST_STEPS: Final = 100_000
MOST_EXPANDED_CHARACTERS: Final = 16 << 20

# The image sets these, so a script that extends one never starts from nothing.
SEARCH_PATHS: Final = ("LD_LIBRARY_PATH", "LD_PRELOAD", "PATH", "PYTHONPATH")

_PARAMETER = re.compile(r"\$\{?(\w+|[@*])(\[[@*]\])?(?:(:?[-=?+]).*)?\}?", re.ASCII | re.DOTALL)
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_ARITHMETIC: dict[str, Callable[[int, int], int]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda left, right: int(left / right),
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", '"': '"'}


def _start(node: Node) -> int:
    """Within quotes, the parser counts the spaces before an expansion as part of it."""
    sign = re.search(rb"[$`]", node.text or b"") if node.type in _EXPANSIONS else None
    return node.start_byte + (sign.start() if sign else 0)


def printf(form: str, arguments: list[str]) -> str | None:
    """What printf writes, or None for a format with more than %s, %d and plain escapes."""
    parts = re.split(r"(%.?|\\.?)", form, flags=re.DOTALL)
    slots = sum(part in ("%s", "%d") for part in parts)
    waiting, text = arguments[::-1], ""
    if len(form) * len(arguments) > MOST_EXPANDED_CHARACTERS // 16:
        return None
    while True:
        for literal, special in zip(parts[::2], [*parts[1::2], ""], strict=True):
            value = waiting.pop() if special in ("%s", "%d") and waiting else ""
            if special == "%d" and is_known(value):
                if not re.fullmatch(r"(0|-?[1-9][0-9]{0,17})?", value):
                    return None
                value = value or "0"
            elif special == "%%":
                value = "%"
            elif special[:1] == "\\" and special[1:] in _ESCAPES:
                value = _ESCAPES[special[1]]
            elif special not in ("", "%s", "%d"):
                return None
            text += literal + value
        # printf uses its format again while arguments are left.
        if not (waiting and slots):
            return text


class Scope:
    """The variables at one point of a script."""

    def __init__(
        self, source: str, text: bytes, given: dict[str, str], unknowns: Unknowns, set_prefix: str
    ) -> None:
        self._source, self._bytes, self._given, self.unknowns = source, text, given, unknowns
        self._set_prefix = set_prefix
        # As in bash, a plain variable is an array of one.
        self.values = {name: [value] for name, value in given.items()}
        self.exported: set[str] = set()
        # The variables whose values the script itself has used.
        self.used: set[str] = set()
        # The statement that decides at run time whether the present one runs, with the
        # placeholder that it waits for, if any.
        self.condition: tuple[Node, UnreadableError | None] | None = None
        self._unset: dict[str, str] = {}
        self._steps = self._characters = 0

    def _ask_for(self, name: str) -> str:
        return f"Give --set {self._set_prefix}{name}=VALUE."

    def place(self, node: Node) -> Place:
        return Place(self._source, node.start_point.row + 1)

    def text(self, node: Node) -> str:
        return self._bytes[_start(node) : node.end_byte].decode()

    def refuse(self, node: Node, cause: str, fix: str) -> UnreadableError:
        return UnreadableError(self._source, cause, fix, self.place(node).line)

    def spend(self, node: Node, characters: int = 0) -> None:
        self._steps, self._characters = self._steps + 1, self._characters + characters
        if self._steps > MOST_STEPS or self._characters > MOST_EXPANDED_CHARACTERS:
            limits = f"{MOST_STEPS} steps or {MOST_EXPANDED_CHARACTERS >> 20} MiB of text"
            raise self.refuse(node, f"It expands to more than {limits}.", "Simplify it.")

    def at_run_time(self, node: Node) -> str:
        cause = f"Only running the script would give {self.text(node)[:60]}."
        return self.unknowns.add(self.place(node), cause, "Write its value, or give --set.")

    def lookup(self, name: str, node: Node) -> list[str]:
        if name in self.values:
            self.spend(node, sum(map(len, self.values[name])) + len(self.values[name]))
            return self.values[name]
        if name in ("@", "*"):
            return []
        if name not in self._unset:
            cause = f"The script does not set ${name}."
            self._unset[name] = self.unknowns.add(self.place(node), cause, self._ask_for(name))
        return [self._unset[name]]

    def integer(self, node: Node) -> int:
        """Raises ValueError for anything but whole numbers, + - * / and comparisons."""
        parts = node.named_children
        if node.type == "binary_expression" and node.children[1].type in _ARITHMETIC:
            result = _ARITHMETIC[node.children[1].type](*map(self.integer, parts))
        elif node.type in ("arithmetic_expansion", "parenthesized_expression"):
            (result,) = map(self.integer, parts)
        elif node.type == "variable_name":
            result = int("".join(self.lookup(self.text(node), node)))
        else:
            result = int(self.joined(node))
        if abs(result) >= 2**53:
            raise ValueError
        return int(result)

    def _here_document(self, node: Node) -> str | None:
        """The text of $(cat <<EOF ... EOF), a usual way to write JSON."""
        start = re.match(r"\$\(\s*cat\s*<<\s*(['\"]?)\w+\1\s*\n", self.text(node))
        redirects = node.named_children[0].named_children[1:] if start else []
        for body in (part for each in redirects for part in each.named_children):
            if start and body.type == "heredoc_body":
                text = self.text(body) if start[1] else self._interpolated(body, "$`\\")[0]
                return text.rstrip("\n")
        return None

    def _printed(self, node: Node) -> str | None:
        """The text of $(printf ...) or $(echo ...)."""
        commands = [part for part in node.named_children if part.type != "comment"]
        if [part.type for part in commands] != ["command"] or commands[0].children_by_field_name(
            "redirect"
        ):
            return None
        if (program := self.text(commands[0].children[0])) not in ("printf", "echo"):
            return None
        words = self.words(commands[0].children_by_field_name("argument"))
        if not words or (words[0].startswith("-") and program == "printf"):
            return None
        if program == "echo":
            return None if re.fullmatch("-[neE]+", words[0]) else " ".join(words).rstrip("\n")
        text = printf(words[0], words[1:])
        self.spend(node, len(text or ""))
        return text and text.rstrip("\n")

    def _expand(self, node: Node) -> list[str]:
        """What an expansion stands for: one text, or those of an array."""
        if node.type == "arithmetic_expansion":
            try:
                return [str(self.integer(node))]
            except (ValueError, ZeroDivisionError):
                # If a variable is missing, that is what to ask for.
                names = re.findall(r"(?<=\$)[0-9]|[A-Za-z_]\w*", self.text(node))
                missing = ("".join(self.lookup(name, node)) for name in names)
                return [
                    next((v for v in missing if not is_known(v)), None) or self.at_run_time(node)
                ]
        if node.type == "command_substitution":
            text = self._here_document(node) or self._printed(node)
            return [self.at_run_time(node) if text is None else text]
        if not (parameter := _PARAMETER.fullmatch(self.text(node))):
            return [self.at_run_time(node)]
        name, every, test = parameter.groups()
        is_set = bool(self.values.get(name, name in SEARCH_PATHS))
        if name in self.values and test and test[0] == ":":
            is_set = any(self.values[name])
        if test and test[-1] != "?" and is_set == (test[-1] == "+"):
            # The word after the operator, with the spaces between its parts.
            word, end = "", next(c for c in node.children if c.type == test).end_byte
            for part in node.named_children[1:]:
                word += self._bytes[end : part.start_byte].decode() + self.joined(part)
                end = part.end_byte
            if test[-1] == "=":
                self.set(name, [word], node)
            return [word]
        if test and test[-1] == "+":
            return [""]
        values = self.lookup(name, node)
        self.used.add(name)
        if every and name in self._given:
            return self._given[name].split()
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
            first, *rest = (values if "@" in self.text(part) else [" ".join(values)]) or [""]
            words[-1] += literal(position, start) + first
            words += rest
            position = part.end_byte
        words[-1] += literal(position, node.end_byte - quote)
        return words

    def _pieces(self, node: Node, *, split: bool) -> Iterator[str | None]:
        """The parts of a word in order, with None where the shell starts another word."""
        self.spend(node)
        text = self.text(node)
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
                if index:
                    yield None
                if word:
                    yield word
        elif node.named_child_count or node.type == "ansi_c_string" or text.startswith("~"):
            yield self.at_run_time(node)
        else:
            yield re.sub(r"\\(?:\n|(.))", r"\1", text)

    def joined(self, node: Node) -> str:
        return "".join(" " if part is None else part for part in self._pieces(node, split=False))

    def words(self, nodes: list[Node]) -> list[str]:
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

    def set(self, name: str, values: list[str], node: Node) -> None:
        if self.condition:
            statement, cause = self.condition
            depends = f"The value of ${name} depends on line {self.place(statement).line}."
            reason = f"{depends} {cause.cause}" if cause else depends
            fix = cause.fix if cause and "--set " in cause.fix else self._ask_for(name)
            values = [self.unknowns.add(self.place(node), reason, fix)]
        self.values[name] = [self._given[name]] if name in self._given else values
