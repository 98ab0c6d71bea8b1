"""Reads a role's `args` as vLLM would: aliases, underscores, abbreviations, dots."""

import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

from ascend_operator.engines.profile import EngineProfile

_SIZE = re.compile(r"(\d{1,18}(?:\.\d+(?=[kmgt]))?)([kmgtKMGT])")
SPECULATION_SHORTHANDS = {
    "--spec-method": "method",
    "--spec-model": "model",
    "--spec-tokens": "num_speculative_tokens",
}


@dataclass
class Argument:
    """One flag with its values."""

    # The flag's long name, or as it was written if the engine does not know it.
    name: str
    words: list[str]
    known: bool
    negated: bool = False
    # The keys after the first dot of `--flag.key.key`.
    keys: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    # The index of its first word.
    position: int = 0
    # How the engine's parser reads its values.
    kind: str = "list"


def _resolve(written: str, spellings: dict[str, str]) -> str | None:
    """The full spelling that argparse would choose."""
    if written in spellings:
        return written
    longer = [word for word in spellings if word.startswith(written)]
    return longer[0] if len(longer) == 1 else None


def _is_flag(word: str) -> bool:
    head = word.partition("=")[0]
    return word.startswith("-") and " " not in head and not re.fullmatch(r"-\d*", word)


def _is_opposite(spelling: str, name: str) -> bool:
    """Later releases pair --enable-x with --disable-x, as all do with --no-enable-x."""
    ours, theirs = (word.removeprefix("--").partition("-")[0] for word in (spelling, name))
    return (ours == "no" != theirs) or {ours, theirs} == {"enable", "disable"}


def _begin(word: str, profile: EngineProfile) -> Argument:
    spellings = profile.spellings
    head, equals, value = word.partition("=")
    if word.startswith("-O"):
        level = word[2:].removeprefix("=")
        name, values = "--optimization-level", [level] if level else []
        return Argument(name, [word], True, values=values, kind=profile.flags[name]["kind"])
    written, *keys = head.split(".")
    if written.startswith("--"):
        written = written.replace("_", "-")
    values = [value] if equals else []
    spelling = _resolve(written, spellings)
    if spelling is None and written[:2] in spellings:  # -n2, -qascend
        spelling, values, keys = written[:2], [word[2:]], []
    if spelling is None:
        return Argument(written, [word], False, keys=keys, values=values)
    name = spellings[spelling]
    negated = _is_opposite(spelling, name)
    return Argument(name, [word], True, negated, keys, values, kind=profile.flags[name]["kind"])


def split(words: list[str], profile: EngineProfile) -> list[Argument]:
    """Group words by flag. Words before the first flag form an argument with an empty name."""
    arguments: list[Argument] = []
    for position, word in enumerate(words):
        if _is_flag(word):
            arguments.append(_begin(word, profile))
            arguments[-1].position = position
            continue
        if not arguments:
            arguments.append(Argument("", [], False))
        arguments[-1].words.append(word)
        arguments[-1].values.append(word)
    return arguments


def _scalar(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    if size := _SIZE.fullmatch(text):
        base = 1024 if size[2].isupper() else 1000
        return int(float(size[1]) * base ** ("kmgt".index(size[2].lower()) + 1))
    with contextlib.suppress(ValueError):
        return int(text)
    return text


def _number(text: str, kind: str) -> Any:
    """The text itself where the engine's parser would refuse it."""
    with contextlib.suppress(ValueError):
        return float(text) if kind == "number" else int(text)
    return _scalar(text.strip()) if kind == "size" and _SIZE.fullmatch(text.strip()) else text


def value_of(argument: Argument) -> Any:
    """The value that the engine's parser makes of one argument."""
    if argument.kind == "switch":
        return not argument.negated
    if argument.kind == "list" and not argument.keys:
        return argument.values
    text = argument.values[0] if argument.values else ""
    if argument.keys or argument.kind == "json":
        return _scalar(text)
    return text if argument.kind == "text" else _number(text, argument.kind)


def settings(words: list[str], profile: EngineProfile) -> dict[str, Any]:
    """Each flag's final value, by long name. JSON flags are dicts, however they were spelled."""
    whole: dict[str, Any] = {}
    dotted: dict[str, Any] = {}
    for argument in split(words, profile):
        if not argument.keys:
            whole[argument.name] = value_of(argument)
            continue
        *path, leaf = argument.name, *argument.keys
        holder = dotted
        for key in path:
            if not isinstance(holder.get(key), dict):
                holder[key] = {}
            holder = holder[key]
        if leaf.endswith("+"):
            earlier = holder.get(leaf[:-1])
            added = ",".join(argument.values).split(",")
            holder[leaf[:-1]] = [*(earlier if isinstance(earlier, list) else ()), *added]
        else:
            holder[leaf] = value_of(argument)
    # vLLM appends the dotted form last, so it replaces the whole one.
    return whole | dotted


def is_unset(flag: str, value: object, profile: EngineProfile) -> bool:
    """Whether the engine reads this value of `settings` as no value at all."""
    if flag == "--reasoning-parser" and str(value).lower() == "none":
        value = "None"
    return value in ("", "None") and bool(profile.flags.get(flag, {}).get("optional"))


def key(given: dict[str, Any], flag: str, path: str) -> Any:
    """A dotted key of a JSON flag in `settings`."""
    value = given.get(flag)
    for name in path.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def option(given: dict[str, Any], path: str) -> Any:
    """A key of --additional-config. The scheduler's have two homes, and the nested one wins."""
    nested = key(given, "--additional-config", f"scheduler_config.{path}")
    return key(given, "--additional-config", path) if nested is None else nested


def speculation(given: dict[str, Any]) -> dict[str, Any] | None:
    """The speculative configuration in `settings`, with its three shorthand flags folded in."""
    whole = given.get("--speculative-config")
    found = {k.replace("-", "_"): v for k, v in whole.items()} if isinstance(whole, dict) else None
    for flag, key in SPECULATION_SHORTHANDS.items():
        if flag in given:
            found = {**(found or {}), key: given[flag]}
    return found


def speculation_method(speculation: dict[str, Any]) -> str:
    """The method that vLLM settles on, with every model's own kind of MTP called "mtp"."""
    unnamed = "ngram" if speculation.get("model") in ("ngram", "[ngram]") else "draft_model"
    method = str(speculation.get("method") or unnamed)
    return "mtp" if method.endswith("_mtp") else method
