"""Joins the commands of one or more scripts into one manifest."""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

from ascend_operator.admission.review import review
from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.cli import terminal
from ascend_operator.cli.commands.importing import launch, shell
from ascend_operator.cli.commands.importing.launch import Context, Launch, Path
from ascend_operator.cli.commands.verdicts import ACCEPTED, REFUSED, UNREADABLE
from ascend_operator.cli.errors import CommandError, UnreadableError
from ascend_operator.cli.manifests import drafts, reading
from ascend_operator.engines import images, profile
from ascend_operator.facts.chips import CHIPS
from ascend_runtime import pins

MOST_COMMANDS: Final = 512
_ROLES: Final = ("prefill", "decode", "ffn")
_ORDER: Final = (
    "accelerator",
    "model",
    "runtime",
    "kvTransfer",
    "kvPool",
    *_ROLES,
    "router",
    "timeouts",
)
_MODES: Final = {"MooncakeConnectorV1": None, "MooncakeD2RHConnectorV1": "D2H"}


def _title(path: Path) -> str:
    return f"{path[0]}'s {path[2]}" if path[1:2] in (("args",), ("env",)) else ".".join(path)


def _merged(launches: list[Launch], remarks: list[str]) -> tuple[dict[Path, Any], list[str]]:
    """Every field that a command sets, and the fields in which two commands differ."""
    setters: dict[Path, list[Launch]] = defaultdict(list)
    for each in launches:
        for path in each.fields:
            setters[path].append(each)
    conflicts, partial = [], defaultdict(list)
    for path, (first, *others) in setters.items():
        other = next((o for o in others if o.fields[path] != first.fields[path]), None)
        if other and path != ("defaultName",):
            here, there = (json.dumps(o.fields[path], ensure_ascii=False) for o in (other, first))
            fix = "Give --model." if path == ("model", "uri") else "Make them agree."
            conflicts.append(
                f"{other.place}: {_title(path)} is {here}, and {there} at {first.place}. {fix}"
            )
        concerned = [each for each in launches if each.role == path[0] or path[0] == "model"]
        if 1 + len(others) < len(concerned):
            partial[first.place].append(_title(path))
    for place, titles in partial.items():
        remarks.append(
            f"{place}: not every command has these, and now all do: {', '.join(titles)}."
        )
    return {path: found[0].fields[path] for path, found in setters.items()}, conflicts


def _replicas(role: Object, own: list[Launch], devices_per_node: int) -> int:
    if all(each.leads is not None for each in own):
        return max(1, sum(bool(each.leads) for each in own))
    # A launcher gives these their ranks, and has one script for each node.
    sizes = [size for key, size in role["parallelism"].items() if key != "decodeContext"]
    devices = math.prod(size for size in sizes if type(size) is int and size > 0)
    return max(1, len(own) // math.ceil(devices / devices_per_node))


def _role(name: str, given: Object, replicas: int, context: Context) -> Object:
    role: Object = {"replicas": replicas if replicas > 1 and name != "ffn" else None, **given}
    sizes = given["parallelism"].items()
    role["parallelism"] = {
        key: size for key, size in sizes if size is True or size not in (1, False)
    }
    role["args"] = drafts.flag_words(role.pop("args", {}), context.profile)
    role["env"] = [
        {"name": key, "value": value}
        if isinstance(value, str)
        else {"name": key, "valueFrom": {"secretKeyRef": value}}
        for key, value in role.pop("env", {}).items()
    ]
    return {key: value for key, value in role.items() if value not in (None, {}, [])}


def _tidy(spec: Object) -> None:
    """Say once what both roles share, and leave out what is the default."""
    engines = [spec[role] for role in ("prefill", "decode") if role in spec]
    if len({str(role.get("maxLength")) for role in engines}) == 1 and "maxLength" in engines[0]:
        for role in engines:
            spec["model"]["maxLength"] = role.pop("maxLength")
    transfer = spec.get("kvTransfer", {})
    if (connector := str(transfer.get("connector"))) in _MODES:
        del transfer["connector"]
        transfer |= {"mode": _MODES[connector]} if _MODES[connector] else {}
    if not transfer:
        spec.pop("kvTransfer", None)


def _missing_roles(launches: list[Launch]) -> Iterator[str]:
    roles = {each.role for each in launches}
    for each in launches:
        needs = {"decode"} | {"ffn" for path in each.fields if path[0] == "ffn"}
        needs |= {"prefill" for path in each.fields if path[0] == "kvTransfer"}
        for role in needs - roles:
            yield f"{each.place}: this {each.role} command needs a {role} one. Give its script too."


def _service(
    launches: list[Launch], arguments: argparse.Namespace, context: Context, remarks: list[str]
) -> tuple[str, Object]:
    fields, conflicts = _merged(launches, remarks)
    unresolved = [str(e) for each in launches for e in context.unknowns.within(each.fields)]
    if faults := [*_missing_roles(launches), *(unresolved or conflicts)]:
        raise CommandError("\naisctl: ".join(dict.fromkeys(faults)))
    if (usual := fields.pop(("defaultName",), None)) and ("model", "servedName") not in fields:
        fields["model", "servedName"] = usual
    name = arguments.name or drafts.name_for(fields["model", "uri"])
    for each in launches:
        for path, key in each.secrets.items():
            fields[path] = {"name": name, "key": key}
            remarks.append(f"Create a Secret named {name} with the key {key}. No secret is copied.")
    if arguments.image:
        fields["runtime", "image"] = arguments.image
    spec: Object = {"accelerator": arguments.accelerator}
    for (*parents, leaf), value in fields.items():
        holder = spec
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[leaf] = value
    for role in (role for role in _ROLES if role in spec):
        own = [each for each in launches if each.role == role]
        replicas = _replicas(spec[role], own, CHIPS[arguments.accelerator].devices_per_node)
        spec[role] = _role(role, spec[role], replicas, context)
        if len(launches) > 1:
            places = "; ".join(dict.fromkeys(str(each.place) for each in own))
            remarks.append(f"{role} has {replicas} instance{'s' * (replicas > 1)}, from {places}.")
    _tidy(spec)
    return name, {key: spec[key] for key in _ORDER if key in spec}


def _launches(arguments: argparse.Namespace, context: Context, remarks: list[str]) -> list[Launch]:
    found: list[Launch] = []
    for path in arguments.files:
        commands, said = shell.read(path, dict(arguments.set), context.unknowns)
        if len(found) + len(commands) > MOST_COMMANDS:
            cause = f"The scripts run more than {MOST_COMMANDS} commands."
            raise UnreadableError(commands[0].place.source, cause, "Give one for each node.")
        found += [launch.read(command, context) for command in commands]
        remarks += said
    remarks += [remark for each in found for remark in each.remarks]
    if dropped := dict.fromkeys(name for each in found for name in each.dropped):
        remarks.append(f"Left out, as the operator decides them: {', '.join(dropped)}.")
    return found


def run(arguments: argparse.Namespace) -> int:
    """Print the manifest, then remarks and what admission finds in it."""
    release = images.release_of(arguments.image or "") or pins.VLLM_ASCEND
    uris = arguments.model, arguments.draft_model
    context, remarks = Context(profile.nearest(release), shell.Unknowns(), *uris), list[str]()
    try:
        site = reading.site(arguments.values) if arguments.values else Site()
        facts = reading.model_facts(arguments.model_config) if arguments.model_config else None
        name, spec = _service(_launches(arguments, context, remarks), arguments, context, remarks)
    except CommandError as error:
        terminal.remark(f"aisctl: {error}")
        return UNREADABLE
    verdict = review(name, spec, site, facts)
    if facts is None:
        remarks.append("The rules that need the model were not checked: give --model-config.")
    drafts.print_manifest(name, spec)
    drafts.print_remarks(map(shell.shown, remarks), verdict.findings)
    return ACCEPTED if verdict.accepted else REFUSED
