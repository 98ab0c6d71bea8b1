"""Decides a script's tests and `case` patterns, where their values are known."""

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from tree_sitter import Node

from ascend_operator.cli.commands.importing.expansion import Scope
from ascend_operator.cli.commands.importing.unknowns import is_known

_EXPRESSIONS = ("binary_expression", "unary_expression", "parenthesized_expression")
_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}


@dataclass(frozen=True)
class Undecided:
    """The outcome of a test that only running the script would give."""

    # What it compares. A placeholder among these says which value is missing.
    operands: tuple[str, ...] = ()


Outcome = bool | Undecided


def _leaves(node: Node) -> Iterator[Node]:
    """The grammar groups a test's operators wrongly, so only their order is taken from it."""
    if node.type in _EXPRESSIONS:
        for child in node.children:
            yield from _leaves(child)
    else:
        yield node


def _pattern(scope: Scope, node: Node) -> str:
    """For `fnmatch`. Quotes turn off the wildcards inside them."""
    if node.type == "concatenation":
        return "".join(_pattern(scope, part) for part in node.children)
    if node.type in ("string", "raw_string"):
        return re.sub(r"[*?[]", r"[\g<0>]", scope.joined(node))
    text = scope.joined(node)
    # These are extended patterns, character classes and escapes, which fnmatch lacks.
    is_plain = not re.search(r"""[("'$]|\[[:^]""", text) and "\\" not in scope.text(node)
    return text if is_plain else scope.at_run_time(node)


def matches(scope: Scope, value: str, patterns: list[Node]) -> Outcome:
    """Whether one of the patterns of a `case` item takes the value."""
    texts = [_pattern(scope, pattern) for pattern in patterns]
    if "*" in texts:
        return True
    if not all(map(is_known, (value, *texts))):
        return Undecided((value, *texts))
    return any(fnmatchcase(value, text) for text in texts)


def _comparison(words: list[str], pattern: str | None) -> Outcome:
    if len(words) in (2, 3, 4) and words[0] == "!" and words[1] not in ("=", "==", "!="):
        inner = _comparison(words[1:], pattern)
        return inner if isinstance(inner, Undecided) else not inner
    if not all(map(is_known, (*words, pattern))):
        return Undecided(tuple(words))
    match words:
        case [text] | ["-n", text]:
            return bool(text)
        case ["-z", text]:
            return not text
        case [left, "=" | "==" | "!=" as sign, right]:
            same = left == right if pattern is None else fnmatchcase(left, pattern)
            return same != (sign == "!=")
        case [left, sign, right] if sign in _NUMERIC:
            if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", side) for side in (left, right)):
                return _NUMERIC[sign](int(left), int(right))
    return Undecided()


def _combined(outcomes: list[Outcome], *, deciding: bool) -> Outcome:
    """One False decides an `and`, and one True an `or`."""
    if deciding in outcomes:
        return deciding
    return next((each for each in outcomes if isinstance(each, Undecided)), not deciding)


def test(scope: Scope, operands: list[Node], *, with_patterns: bool) -> Outcome:
    """The outcome of `[ ... ]` or `test`, or with patterns of `[[ ... ]]`."""
    alternatives: list[list[list[Node]]] = [[[]]]
    for leaf in (leaf for operand in operands for leaf in _leaves(operand)):
        if (sign := scope.text(leaf)) in ("(", ")", "\\(", "\\)"):
            return Undecided()
        if sign in ("||", "-o"):
            alternatives.append([[]])
        elif sign in ("&&", "-a"):
            alternatives[-1].append([])
        else:
            alternatives[-1][-1].append(leaf)

    def one(nodes: list[Node]) -> Outcome:
        compares = with_patterns and len(nodes) > 2
        pattern = _pattern(scope, nodes[-1]) if compares else None
        return _comparison([scope.joined(node) for node in nodes], pattern)

    each = [_combined(list(map(one, terms)), deciding=False) for terms in alternatives]
    return _combined(each, deciding=True)


def arithmetic(scope: Scope, expression: Node) -> Outcome:
    """The outcome of `(( ... ))`."""
    try:
        return scope.integer(expression) != 0
    except (ValueError, ZeroDivisionError):
        names = (leaf for leaf in _leaves(expression) if leaf.type == "variable_name")
        return Undecided(tuple("".join(scope.lookup(scope.text(n), n)) for n in names))
