"""What validate, render and explain do."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TextIO

import yaml

from ascend_operator.admission import pod_shape
from ascend_operator.admission.findings import Finding, Findings, correction, quote
from ascend_operator.admission.gateway_review import review_gateway
from ascend_operator.admission.review import review
from ascend_operator.admission.rules import schema
from ascend_operator.api.base import API_VERSION, DNS_LABEL, GATEWAY_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.cli import terminal
from ascend_operator.cli.commands import explanation
from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import reading
from ascend_operator.cli.manifests.documents import Document
from ascend_operator.cli.manifests.kubectl_yaml import Dumper
from ascend_operator.facts import location
from ascend_operator.facts.json_reading import as_object
from ascend_operator.facts.model import ModelFacts
from ascend_operator.lifecycle import scaling
from ascend_operator.plan import identity
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import objects, revision

ACCEPTED, REFUSED, UNREADABLE = 0, 1, 2
_MOST_FINDINGS_AROUND_SPEC = 100
_TOP_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_GATEWAY_LEFT_OUT = {
    "render": "gateway {} is checked and not rendered: its objects depend on the cluster's "
    "services, and on a key that the operator makes.",
    "explain": "gateway {} is checked and not explained: it holds no devices. "
    "In a cluster, aisctl status shows its models.",
}


@dataclass(frozen=True)
class _Verdict:
    document: Document
    name: str
    namespace: str
    findings: list[Finding]
    # None if it is refused, or is a gateway.
    service: ResolvedService | None

    @property
    def is_refused(self) -> bool:
        return any(finding.severity == "error" for finding in self.findings)

    @property
    def shown_name(self) -> str:
        return terminal.one_line(self.name[:253])


def _around_spec(manifest: Object, metadata: object) -> Findings:
    """What the API server checks before any rule of ours runs."""
    if (version := manifest.get("apiVersion")) != API_VERSION:
        yield schema.FIELD_VALUE.at(
            "apiVersion", f"It is {quote(version)}.", f"Write {API_VERSION}."
        )
    for key in (key for key in manifest if key not in _TOP_FIELDS):
        fix = correction(key, _TOP_FIELDS, "Indent it under spec, or remove it.")
        yield schema.UNKNOWN_FIELD.at(key[:80], f"There is no field {quote(key)} here.", fix)
    for fault in pod_shape.faults(metadata, "V1ObjectMeta", "metadata"):
        yield schema.FIELD_VALUE.at(*fault)
    namespace = metadata.get("namespace") if isinstance(metadata, dict) else None
    if isinstance(namespace, str) and namespace and not re.fullmatch(DNS_LABEL, namespace):
        fix = "Use lower-case letters, digits and hyphens."
        yield schema.FIELD_VALUE.at("metadata.namespace", f"It is {quote(namespace)}.", fix)


def _judge(document: Document, site: Site, facts: ModelFacts | None) -> _Verdict:
    manifest = document.content
    written = manifest.get("metadata") or {}
    metadata = written if isinstance(written, dict) else {}
    name, namespace = str(metadata.get("name") or ""), str(metadata.get("namespace") or "default")
    around = list(islice(_around_spec(manifest, written), _MOST_FINDINGS_AROUND_SPEC))
    if manifest["kind"] == GATEWAY_KIND:
        gateway = review_gateway(name, manifest.get("spec"))
        findings = [*around, *gateway.errors, *gateway.warnings]
        return _Verdict(document, name, namespace, findings, None)
    found = review(name, manifest.get("spec"), site, facts)
    service = found.service if found.accepted and not around else None
    return _Verdict(document, name, namespace, [*around, *found.findings], service)


def _as_json(verdicts: list[_Verdict], unreadable: list[UnreadableError]) -> Iterator[Object]:
    for error in unreadable:
        finding = Finding("unreadable", "error", "", error.cause, error.fix)
        yield {**dataclasses.asdict(finding), "file": error.source, "line": error.line}
    for verdict in verdicts:
        for finding in verdict.findings:
            place = {
                "file": verdict.document.source,
                "line": verdict.document.line_of(finding.field),
            }
            yield {**dataclasses.asdict(finding), **place, "service": verdict.name}


def _print_findings(verdict: _Verdict, output: TextIO) -> None:
    for finding in verdict.findings:
        place = f"{verdict.document.source}, line {verdict.document.line_of(finding.field)}"
        print(f"{place}: {finding.severity}: {finding}", file=output)


def _print_outcome(verdict: _Verdict) -> None:
    outcome = "refused" if verdict.is_refused else "accepted"
    if verdict.service and verdict.service.facts is None:
        outcome += ", apart from the rules that need the model (give --model-config)"
    print(f"{verdict.shown_name or 'The service'}: {outcome}")


def _print_objects(service: ResolvedService, verdict: _Verdict) -> None:
    labels = verdict.document.content["metadata"].get("labels") or {}
    owner = objects.Owner(service.name, verdict.namespace, labels=labels)
    controls = identity.controls(service.spec)
    wanted = scaling.at_start(controls, service.roles)
    found = objects.everything(owner, revision.build(service), service.site, controls, wanted)
    yaml.dump_all(found, sys.stdout, Dumper, explicit_start=True, sort_keys=False, width=1000)


def _own_facts(document: Document) -> ModelFacts | None:
    """Read the model that a manifest names, if it is on a hub or in a folder of this machine."""
    uri = str(as_object(as_object(document.content.get("spec")).get("model")).get("uri"))
    where = location.parse(uri)
    try:
        if where and where.on_hub:
            return reading.model_facts(uri)
        if where and where.scheme == "hostpath" and Path(where.source).is_dir():
            return reading.model_facts(where.source)
    except UnreadableError as error:
        terminal.remark(f"aisctl: {terminal.one_line(error.cause)}")
    return None


def _read(arguments: argparse.Namespace) -> tuple[list[_Verdict], list[UnreadableError]]:
    try:
        site = reading.site(arguments.values) if arguments.values else Site()
        facts = reading.model_facts(arguments.model_config) if arguments.model_config else None
    except UnreadableError as error:
        return [], [error]
    verdicts, unreadable = [], []
    for path in arguments.files:
        try:
            for found in reading.manifests(path):
                looks_up = facts is None and arguments.offline_command == "explain"
                verdicts.append(_judge(found, site, _own_facts(found) if looks_up else facts))
        except UnreadableError as error:
            unreadable.append(error)
    return verdicts, unreadable


def run(arguments: argparse.Namespace) -> int:
    """Judge the files, and print what the command asks for."""
    verdicts, unreadable = _read(arguments)
    refused = any(verdict.is_refused for verdict in verdicts)
    status = UNREADABLE if unreadable else REFUSED if refused else ACCEPTED
    command = arguments.offline_command
    if command == "validate" and arguments.output == "json":
        terminal.print_json({"findings": list(_as_json(verdicts, unreadable))})
        return status
    for error in unreadable:
        print(f"aisctl: {error}", file=sys.stderr)
    for verdict in verdicts:
        _print_findings(verdict, sys.stdout if command == "validate" else sys.stderr)
        if command == "validate":
            _print_outcome(verdict)
        elif verdict.document.content["kind"] == GATEWAY_KIND:
            terminal.remark(f"aisctl: {_GATEWAY_LEFT_OUT[command].format(verdict.shown_name)}")
        elif command == "explain":
            if verdict.service and arguments.output == "text":
                print(explanation.text(verdict.service))
        # Half of a file's objects must not reach a pipe.
        elif verdict.service and status == ACCEPTED:
            _print_objects(verdict.service, verdict)
    if command == "explain" and arguments.output == "json":
        accepted = [verdict.service for verdict in verdicts if verdict.service]
        terminal.print_json({"services": list(map(explanation.data, accepted))})
    return status
