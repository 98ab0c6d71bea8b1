"""Joins the commands of one or more scripts into one manifest."""

import argparse
import itertools
import json
import math
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, Final

from ascend_operator.admission.review import review
from ascend_operator.api.base import Object
from ascend_operator.api.roles import INSTANCE_ROLES, ROLES
from ascend_operator.api.site import Site
from ascend_operator.cli import terminal
from ascend_operator.cli.commands.importing import launch, shell, workloads
from ascend_operator.cli.commands.importing.launch import Context, Launch, Path
from ascend_operator.cli.commands.importing.unknowns import Unknowns, shown
from ascend_operator.cli.commands.verdicts import ACCEPTED, REFUSED, UNREADABLE
from ascend_operator.cli.errors import CommandError, UnreadableError
from ascend_operator.cli.manifests import documents, drafts, files, reading
from ascend_operator.engines import images, profile
from ascend_operator.facts.chips import CHIPS
from ascend_runtime import pins

MOST_COMMANDS: Final = 512
_ORDER: Final = (
    "accelerator",
    "model",
    "runtime",
    "kvTransfer",
    "kvPool",
    *ROLES,
    "router",
    "timeouts",
)


def _title(path: Path) -> str:
    return f"{path[0]}'s {path[2]}" if path[1:2] in (("args",), ("env",)) else ".".join(path)


def _reconcile(launches: list[Launch], remarks: list[str]) -> None:
    """Settle the differences between a role's commands that come from running on several hosts."""
    for path in dict.fromkeys(path for each in launches for path in each.fields):
        having = [each for each in launches if path in each.fields]
        found = [each.fields[path] for each in having]
        if all(value == found[0] for value in found):
            continue
        if path[1:2] == ("env",) and launch.HOST_VARIABLE.fullmatch(path[2]):
            remarks.append(f"{_title(path)} differs from host to host, and is left out.")
            for each in having:
                del each.fields[path]
        elif path[-1] == "--gpu-memory-utilization" and all(type(v) is float for v in found):
            remarks.append(f"{_title(path)} differs, and all pods get the least, {min(found)}.")
            for each in having:
                each.fields[path] = min(found)


def _share_request_flags(fields: dict[Path, Any], remarks: list[str]) -> None:
    """Our router sends each request to both roles, so both need what either has."""
    for ours, theirs in (("prefill", "decode"), ("decode", "prefill")):
        lacking = [
            flag
            for flag in profile.REQUEST_FLAGS
            if (theirs, "args", flag) in fields and (ours, "args", flag) not in fields
        ]
        for flag in lacking:
            fields[ours, "args", flag] = fields[theirs, "args", flag]
        if lacking:
            remarks.append(f"{ours} gets these too, as it sees each request: {', '.join(lacking)}.")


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
    role: Object = {
        "replicas": replicas if replicas > 1 and name in INSTANCE_ROLES else None,
        **given,
    }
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
    engines = [spec[role] for role in INSTANCE_ROLES if role in spec]
    if len({str(role.get("maxLength")) for role in engines}) == 1 and "maxLength" in engines[0]:
        for role in engines:
            spec["model"]["maxLength"] = role.pop("maxLength")
    transfer = spec.get("kvTransfer", {})
    if transfer.get("connector") == "MooncakeD2RHConnectorV1":
        del transfer["connector"]
        transfer["mode"] = "D2H"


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
    _reconcile(launches, remarks)
    fields, conflicts = _merged(launches, remarks)
    unresolved = [str(e) for each in launches for e in context.unknowns.within(each.fields)]
    if faults := [*_missing_roles(launches), *(unresolved or conflicts)]:
        raise CommandError("\naisctl: ".join(dict.fromkeys(faults)))
    if any(each.role == "prefill" for each in launches):
        _share_request_flags(fields, remarks)
    if (usual := fields.pop(("defaultName",), None)) and ("model", "servedName") not in fields:
        fields["model", "servedName"] = usual
    name = arguments.name or drafts.name_for(fields["model", "uri"])
    for each in launches:
        for path, key in each.secrets.items():
            fields[path] = {"name": name, "key": key}
            remarks.append(f"Create a Secret named {name} with the key {key}. No secret is copied.")
    for key in ("image", "release"):
        if value := getattr(arguments, key):
            fields["runtime", key] = value
    spec: Object = {"accelerator": arguments.accelerator}
    for (*parents, leaf), value in fields.items():
        holder = spec
        for parent in parents:
            holder = holder.setdefault(parent, {})
        holder[leaf] = value
    for role in (role for role in ROLES if role in spec):
        own = [each for each in launches if each.role == role]
        replicas = _replicas(spec[role], own, CHIPS[arguments.accelerator].devices_per_node)
        spec[role] = _role(role, spec[role], replicas, context)
        if len(launches) > 1:
            places = "; ".join(dict.fromkeys(str(each.place) for each in own))
            remarks.append(
                f"{role} has {replicas} instance{'s' if replicas > 1 else ''}, from {places}."
            )
    _tidy(spec)
    return name, {key: spec[key] for key in _ORDER if key in spec}


def _is_named(path: str, name: str) -> bool:
    return os.path.normpath(name) in (os.path.normpath(path), os.path.basename(path))


def _commands(
    path: str, arguments: argparse.Namespace, unknowns: Unknowns
) -> tuple[list[shell.Command], list[str]]:
    # A value for this script wins over one for all.
    given = {name: value for script, name, value in arguments.set if not script}
    given |= {name: value for script, name, value in arguments.set if _is_named(path, script)}
    source, text = files.name_of(path), files.read_text(path, shell.LARGEST_SCRIPT)
    if workloads.is_manifest(text):
        commands, remarks = workloads.read(documents.parse(text, source), given, unknowns)
        cause = "It is a Kubernetes manifest, and none of its containers runs vllm serve."
        fix = "Name the script that a container starts, or copy its vllm serve command into a file."
    else:
        prefix = f"{path}:" if len(arguments.files) > 1 else ""
        commands, remarks = shell.read(text, source, given, unknowns, prefix)
        cause = "It runs no vllm serve command."
        fix = "Name the script that has it. If docker or bash -c starts it, copy the command out."
    if not commands:
        raise UnreadableError(source, cause, fix)
    return commands, remarks


def _launches(arguments: argparse.Namespace, context: Context, remarks: list[str]) -> list[Launch]:
    found: list[Launch] = []
    for script, _, _ in arguments.set:
        if script and not any(_is_named(path, script) for path in arguments.files):
            raise CommandError(f"--set names {script}, which is not among the files.")
    for path in arguments.files:
        commands, said = _commands(path, arguments, context.unknowns)
        if len(found) + len(commands) > MOST_COMMANDS:
            cause = f"The scripts run more than {MOST_COMMANDS} commands."
            raise UnreadableError(commands[0].place.source, cause, "Give one for each node.")
        found += [launch.read(command, context) for command in commands]
        remarks += said
    remarks += [remark for each in found for remark in each.remarks]
    if dropped := dict.fromkeys(name for each in found for name in each.dropped):
        remarks.append(f"Left out, as the operator decides them: {', '.join(dropped)}.")
    if own := dict.fromkeys(name for each in found for name in each.own_variables):
        remarks.append(f"Left out, as the scripts' own variables: {', '.join(own)}.")
        # One script may export such a variable and never come to use it.
        for each, name in itertools.product(found, own):
            each.fields.pop((each.role, "env", name), None)
    return found


def run(arguments: argparse.Namespace) -> int:
    """Print the manifest, then remarks and what admission finds in it."""
    release = arguments.release or images.release_of(arguments.image or "") or pins.VLLM_ASCEND
    uris = arguments.model, arguments.draft_model
    context, remarks = Context(profile.nearest(release), Unknowns(), *uris), list[str]()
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
    drafts.print_remarks(map(shown, remarks), verdict.findings)
    return ACCEPTED if verdict.accepted else REFUSED
