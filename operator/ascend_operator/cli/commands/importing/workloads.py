"""Finds the `vllm serve` commands in the containers of Kubernetes manifests."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from pathlib import PurePosixPath

from ascend_operator.api.base import Object
from ascend_operator.api.spec import MAX_REPLICAS
from ascend_operator.cli.commands.importing import shell
from ascend_operator.cli.commands.importing.unknowns import Place, Unknowns, is_known
from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests.documents import Document
from ascend_operator.facts.json_reading import as_count, as_list, as_object

_SHELLS = ("sh", "bash")


def is_manifest(text: str) -> bool:
    """Whether a file is YAML or JSON for Kubernetes. A script can hold one in a here-document."""
    first = re.search(r"^[ \t]*(?!#|---|%)\S.*", text, re.MULTILINE)
    opens_as_data = first and re.match(r"""\s*(\{\s*("|$|\w+:)|["']?\w+["']?:(\s|$))""", first[0])
    return bool(opens_as_data and re.search(r"""\bapiVersion["']?\s*:""", text))


def _containers(value: object, field: str, copies: int) -> Iterator[tuple[str, Object, int]]:
    """Each container at any depth, with its field and the product of the `replicas` above it."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _containers(item, f"{field}[{index}]", copies)
    elif isinstance(value, dict):
        copies *= as_count(value.get("replicas")) or 1
        for key, item in value.items():
            if key != "containers":
                yield from _containers(item, f"{field}.{key}", copies)
                continue
            for index, container in enumerate(as_list(item)):
                yield f"{field}.{key}[{index}]", as_object(container), copies


def _expanded(word: object, variables: dict[str, str]) -> str:
    """Kubernetes replaces $(NAME) where it knows the variable, and $$ with $."""
    return re.sub(
        r"\$\$|\$\((\w+)\)", lambda m: variables.get(m[1], m[0]) if m[1] else "$", str(word)
    )


def _variables(
    container: Object, place: Place, given: dict[str, str], unknowns: Unknowns
) -> dict[str, str]:
    found: dict[str, str] = {}
    for variable in map(as_object, as_list(container.get("env"))):
        name, value = str(variable.get("name")), variable.get("value")
        found[name] = _expanded("" if value is None else value, found)
        if name in given:
            found[name] = given[name]
        elif variable.get("valueFrom"):
            cause = f"Only the cluster knows the value of {name[:60]}."
            found[name] = unknowns.add(place, cause, f"Give --set {name[:60]}=VALUE.")
    return found


def _script(container: Object, variables: dict[str, str]) -> str:
    """The container's command line, as a shell would be given it."""
    words = [*as_list(container.get("command")), *as_list(container.get("args"))]
    # vLLM's own image starts its server, and takes only the arguments.
    if words and not container.get("command") and "vllm-openai" in str(container.get("image")):
        words = ["vllm", "serve", *words]
    # A value that is not known is left to the shell's reader, which has a placeholder for it.
    known = {name: value for name, value in variables.items() if is_known(value)}
    expanded = [_expanded(word, known) for word in words]
    open_names = "|".join(map(re.escape, variables.keys() - known.keys()))
    reference = re.compile(rf"\$\(({open_names or '(?!)'})\)")
    if expanded and PurePosixPath(expanded[0]).name in _SHELLS:
        for option, script in pairwise(expanded):
            if re.fullmatch(r"-[a-z]*c[a-z]*", option):
                return reference.sub(r"${\1}", script)
    return reference.sub("'\"${\\1}\"'", shlex.join(expanded))


def read(
    documents: list[Document], given: dict[str, str], unknowns: Unknowns
) -> tuple[list[shell.Command], list[str]]:
    """The commands of every pod that these would start. Also returns remarks."""
    commands, remarks = [], []
    for document in documents:
        for field, container, copies in _containers(document.content, "", 1):
            place = Place(document.source, document.line_of(field))
            variables = _variables(container, place, given, unknowns)
            if "vllm" not in (script := _script(container, variables)):
                continue
            if copies > MAX_REPLICAS:
                cause = f"It runs more than {MAX_REPLICAS} times."
                raise UnreadableError(place.source, cause, "Lower its replicas.", place.line)
            source = f"{place}, the container's command"
            found, said = shell.read(script, source, given, unknowns, environment=variables)
            # Kubernetes has put these into the command, as a script would its own.
            written = str([container.get("command"), container.get("args")])
            used = {name for name in variables if f"$({name})" in written}
            commands += [replace(c, place=place, used=c.used | used) for c in found] * copies
            remarks += said
            if found:
                remarks.append(
                    f"{place}: only this container's command and env were read. Its image is "
                    f"{str(container.get('image'))[:200]}: to keep that, give --image."
                )
    return commands, remarks
