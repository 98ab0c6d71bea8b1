"""Follows a shell script to its `vllm serve` commands, with their variables. Nothing is run."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Final

from tree_sitter import Node

from ascend_operator.cli.commands.importing import conditions, syntax
from ascend_operator.cli.commands.importing.conditions import Outcome, Undecided
from ascend_operator.cli.commands.importing.expansion import Scope, printf
from ascend_operator.cli.commands.importing.unknowns import Place, Unknowns, is_known, shown
from ascend_operator.cli.errors import UnreadableError

LARGEST_SCRIPT: Final = 1 << 20

_WRAPPER = re.compile(r"nohup|exec|env|time|setsid|sudo|numactl|taskset|stdbuf|uv|python[\d.]*")
_SERVER_MODULE = "vllm.entrypoints.openai.api_server"
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.ASCII | re.DOTALL)
_SEQUENCES = ("program", "compound_statement", "do_group", "pipeline", "variable_assignments")
# These change nothing that an engine or its node would notice.
_HARMLESS = ("echo", "printf", "set", "sleep", "wait", "true", "false", ":", "trap", "exit")
# These are asked for their outcome. Any other program is a step, which is taken to succeed.
_QUESTIONS = ("grep", "command", "which", "type")


@dataclass(frozen=True)
class Command:
    """One `vllm serve`: the words after those two, and the variables exported to it."""

    place: Place
    words: list[str]
    environment: dict[str, str]
    # Those of them that the script has used itself.
    used: frozenset[str] = frozenset()


class _ExitError(Exception):
    """The script, or a subshell, ends here."""


class _ReturnError(Exception):
    """The function ends here."""


class _BreakError(Exception):
    """The loop ends here."""


class _ContinueError(Exception):
    """The loop's present pass ends here."""


_JUMPS = {"return": _ReturnError, "break": _BreakError, "continue": _ContinueError}


class _Script:
    """Walks the statements. Each gives its outcome, or None if it is a step like `cd`."""

    def __init__(self, scope: Scope) -> None:
        self.commands: list[Command] = []
        self.skipped: dict[int, str] = {}
        self._scope = scope
        self._functions: dict[str, Node] = {}

    def _cut_off(self, node: Node, flag: str) -> UnreadableError:
        fix = "End each line before it with a backslash, and put no comment or gap between."
        return self._scope.refuse(node, f"{flag[:60]} is not part of a command.", fix)

    def _assign(self, node: Node) -> str:
        scope = self._scope
        target, sign, *rest = node.children
        name = scope.text(target).partition("[")[0]
        if name.startswith("-"):
            raise self._cut_off(node, name)
        was_used = name in scope.used
        is_array = bool(rest) and rest[0].type == "array"
        values = (
            scope.words(rest[0].named_children) if is_array else ["".join(map(scope.joined, rest))]
        )
        if target.type == "subscript":
            values = [scope.at_run_time(node)]
        elif sign.type == "+=" and name in scope.values:
            earlier = scope.lookup(name, node)
            values = [*earlier, *values] if is_array else ["".join(earlier[:1] + values)]
        scope.set(name, values, node)
        # To extend a variable, or to give it a default, is no use of it.
        if not was_used:
            scope.used.discard(name)
        return name

    def _declare(self, node: Node) -> None:
        scope = self._scope
        exports = node.children[0].type == "export"
        for part in node.named_children:
            name = self._assign(part) if part.type == "variable_assignment" else scope.joined(part)
            if quoted := _ASSIGNMENT.fullmatch(name):
                name = quoted[1]
                scope.set(name, [quoted[2]], part)
            if name.startswith("-"):
                exports = "n" not in name and (exports or "x" in name)
            elif exports:
                scope.exported.add(name)
                scope.values[name] = scope.lookup(name, part)

    def _serve(self, node: Node, words: list[str]) -> bool:
        """Record the command if it starts vLLM's server."""
        scope = self._scope
        programs = [PurePosixPath(word).name for word in words]
        starts = [
            at + 2
            for at in range(len(words) - 1)
            if (programs[at], words[at + 1]) in (("vllm", "serve"), ("-m", _SERVER_MODULE))
        ]
        if not starts or not (starts[0] == 2 or _WRAPPER.fullmatch(programs[0])):
            return False
        if scope.condition:
            statement, why = scope.condition
            cause = f"Whether this runs depends on line {scope.place(statement).line}."
            if why and "--set " in why.fix:
                raise scope.refuse(node, f"{cause} {why.cause}", why.fix)
            raise scope.refuse(node, cause, "Keep only the vllm serve commands that run.")
        found = {
            name: "".join(scope.values[name][:1]) for name in scope.values if name in scope.exported
        }
        found |= {m[1]: m[2] for word in words[: starts[0]] if (m := _ASSIGNMENT.fullmatch(word))}
        scope.spend(node, sum(map(len, found.values())) + len(found))
        used = frozenset(scope.used & found.keys())
        self.commands.append(Command(scope.place(node), words[starts[0] :], found, used))
        return True

    def _call(self, body: Node, arguments: list[str]) -> None:
        scope = self._scope

        def positional(*, wanted: bool) -> dict[str, list[str]]:
            return {n: v for n, v in scope.values.items() if (n.isdecimal() or n in "@*") == wanted}

        outer = positional(wanted=True)
        numbered = {str(number): [word] for number, word in enumerate(arguments, 1)}
        scope.values = positional(wanted=False) | numbered | dict.fromkeys("@*", arguments)
        with suppress(_ReturnError):
            self.walk(body)
        scope.values = positional(wanted=False) | outer

    def _jump(self, words: list[str]) -> None:
        """An exit with an error before any server only checks the arguments, which may be open."""
        if self._scope.condition:
            return
        if words[0] in _JUMPS:
            raise _JUMPS[words[0]]
        if self.commands or words[1:] in ([], ["0"]):
            raise _ExitError

    def _command(self, node: Node, outer_redirects: list[Node]) -> Outcome | None:
        scope, arguments = self._scope, node.children_by_field_name("argument")
        redirects = [*node.children_by_field_name("redirect"), *outer_redirects]
        # The parser takes the words after a redirection for further file names.
        later = [word for r in redirects for word in r.children_by_field_name("destination")[1:]]
        used = set(scope.used)
        words = scope.words([*node.children_by_field_name("name"), *arguments, *later])
        own = [part for part in node.children if part.type == "variable_assignment"]
        before = (dict(scope.values), set(scope.exported)) if own else None
        scope.exported.update(map(self._assign, own))
        program = words[0] if words else ":"
        if program.startswith("-"):
            raise self._cut_off(node, shown(program).partition("=")[0])
        if program in self._functions:
            self._call(self._functions[program], words[1:])
        elif self._serve(node, words):
            for redirect in redirects:
                if re.match(r"<\w", scope.text(redirect)):
                    cause = f"{scope.text(redirect).split()[0]}> looks like a placeholder."
                    raise scope.refuse(redirect, cause, "Write its value.")
            if program == "exec":
                raise _ExitError
        elif program == "test":
            return conditions.test(scope, arguments, with_patterns=False)
        elif program == "exit" or program in _JUMPS:
            self._jump(words)
        elif program == "shift":
            scope.values = {n: v for n, v in scope.values.items() if not n.isdecimal()}
        elif words[:2] == ["printf", "-v"] and words[3:]:
            text = printf(words[3], words[4:])
            scope.set(words[2], [scope.at_run_time(node) if text is None else text], node)
        else:
            # To print a variable, or to hand it to another program, says nothing of whom it is for.
            scope.used = used
            if program not in _HARMLESS:
                self.skipped.setdefault(scope.place(node).line, shown(program)[:40])
        if before:
            scope.values, scope.exported = before
        return Undecided() if program in _QUESTIONS else {"true": True, "false": False}.get(program)

    def _perhaps(self, statement: Node, nodes: list[Node], why: Outcome | None = None) -> Undecided:
        scope, outer = self._scope, self._scope.condition
        why = why if isinstance(why, Undecided) else Undecided()
        scope.condition = outer or (statement, next(scope.unknowns.within(why.operands), None))
        for node in nodes:
            self.walk(node)
        scope.condition = outer
        return why

    def _all(self, nodes: list[Node], redirects: list[Node] | None = None) -> Outcome | None:
        outcome = None
        for node in (node for node in nodes if node.type != "comment"):
            outcome = self.walk(node, redirects if node is nodes[-1] else None)
        return outcome

    def _loop(self, node: Node) -> None:
        name, *_, body = node.named_children
        items = self._scope.words(node.children_by_field_name("value"))
        if not items or not all(map(is_known, items)):
            self._perhaps(node, [body], Undecided(tuple(items)))
            return
        with suppress(_BreakError):
            for item in items:
                self._scope.set(self._scope.text(name), [item], node)
                with suppress(_ContinueError):
                    self.walk(body)

    def _passed_over(self, node: Node) -> None:
        """A variable that only a branch not taken would set is the script's own, and so empty."""
        self._scope.spend(node)
        if node.type == "variable_assignment":
            self._scope.values.setdefault(self._scope.text(node.children[0]), [])
        for part in node.named_children:
            self._passed_over(part)

    def _if(self, node: Node) -> None:
        clauses = [part for part in node.children if part.type in ("elif_clause", "else_clause")]
        for index, clause in enumerate([node, *clauses]):
            parts = [part for part in clause.children if part not in clauses]
            then = next((at for at, part in enumerate(parts) if part.type == "then"), 0)
            tests, body = ([p for p in half if p.is_named] for half in (parts[:then], parts[then:]))
            outcome = self._all(tests) if tests else True
            if outcome is True:
                self._all(body)
                return
            if outcome is not False:
                self._perhaps(node, [*body, *clauses[index:]], outcome)
                return

    def _case(self, node: Node) -> None:
        subject, *parts = node.named_children
        value, items = self._scope.joined(subject), [p for p in parts if p.type == "case_item"]

        def body(item: Node) -> list[Node]:
            return [p for p in item.named_children if p not in item.children_by_field_name("value")]

        for index, item in enumerate(items):
            outcome = conditions.matches(self._scope, value, item.children_by_field_name("value"))
            falls_through = item.children[-1].type in (";&", ";;&")
            if outcome is True and not falls_through:
                self._all(body(item))
                return
            if outcome is not False:
                self._perhaps(
                    node, [part for each in items[index:] for part in body(each)], outcome
                )
                return

    def _list(self, node: Node, redirects: list[Node] | None) -> Outcome | None:
        """In `cd x && vllm serve`, the first part is a step. In `[ x ] && y`, it is a test."""
        first, *rest = node.named_children
        outcome, goes_on_if = self.walk(first), node.children[1].type == "&&"
        if outcome is goes_on_if:
            return self._all(rest, redirects)
        if outcome is None and goes_on_if:
            # As the condition of an `if`, a step may still fail.
            return None if (last := self._all(rest, redirects)) is True else last
        if not isinstance(outcome, bool):
            return self._perhaps(node, rest, outcome)
        self._passed_over(rest[-1])
        return outcome

    def _subshell(self, node: Node) -> None:
        scope = self._scope
        before = dict(scope.values), set(scope.exported)
        with suppress(_ExitError):
            self._all(node.named_children)
        scope.values, scope.exported = before

    def _unset(self, node: Node) -> None:
        scope = self._scope
        for name in map(scope.joined, node.named_children):
            scope.set(name, [], node)
            if not scope.condition:
                scope.exported.discard(name)

    def walk(self, node: Node, redirects: list[Node] | None = None) -> Outcome | None:
        """Follow one statement. The redirections are those of its last command."""
        scope, parts = self._scope, node.named_children
        scope.spend(node)
        opening = node.children[0].type if node.children else ""
        match node.type:
            case "command":
                return self._command(node, redirects or [])
            case "redirected_statement":
                return self.walk(parts[0], parts[1:])
            case "list":
                return self._list(node, redirects)
            case "test_command" | "compound_statement" if opening == "((" and len(parts) == 1:
                return conditions.arithmetic(scope, parts[0])
            case "test_command":
                return conditions.test(scope, parts, with_patterns=opening == "[[")
            case "negated_command":
                outcome = self._all(parts)
                return not outcome if isinstance(outcome, bool) else outcome or Undecided()
            case "function_definition":
                self._functions[scope.text(parts[0])] = parts[1]
            case kind if kind in _SEQUENCES:
                return self._all(parts, redirects)
            case kind if kind in _STATEMENTS:
                _STATEMENTS[kind](self, node)
                if kind in ("if_statement", "case_statement"):
                    self._passed_over(node)
            case _:
                return self._perhaps(node, parts)
        return None


_STATEMENTS: dict[str, Callable[[_Script, Node], object]] = {
    "variable_assignment": _Script._assign,
    "declaration_command": _Script._declare,
    "unset_command": _Script._unset,
    "for_statement": _Script._loop,
    "if_statement": _Script._if,
    "case_statement": _Script._case,
    "subshell": _Script._subshell,
}


def read(
    text: str,
    source: str,
    given: dict[str, str],
    unknowns: Unknowns,
    set_prefix: str = "",
    environment: dict[str, str] | None = None,
) -> tuple[list[Command], list[str]]:
    """Find a script's commands, with `given` variables fixed. Also returns remarks.

    An error that asks for a value writes `set_prefix` before its name. The script starts with
    the variables of `environment`.
    """
    try:
        root, parsed = syntax.parse(text, source, unknowns)
        scope = Scope(source, parsed, given, unknowns, set_prefix)
        for name, value in (environment or {}).items():
            scope.set(name, [value], root)
            scope.exported.add(name)
        script = _Script(scope)
        with suppress(_ExitError, *_JUMPS.values()):
            script.walk(root)
    except RecursionError:
        raise UnreadableError(source, "It nests too deeply.", "Simplify it.") from None
    skipped = ", ".join(f"{program} (line {line})" for line, program in script.skipped.items())
    remark = f"{source}: neither run nor carried over: {skipped}."
    return script.commands, [remark] if skipped else []
