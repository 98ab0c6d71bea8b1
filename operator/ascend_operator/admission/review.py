"""Runs every rule over one service."""

from dataclasses import dataclass, replace

from ascend_operator.admission import nearest, topics
from ascend_operator.admission.findings import Finding
from ascend_operator.admission.rules import basics, schema, waivers
from ascend_operator.admission.service import Service
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts.model import ModelFacts


@dataclass(frozen=True)
class Review:
    # None if the spec does not fit the schema.
    spec: Spec | None
    # Errors come first.
    findings: tuple[Finding, ...]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def warnings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "warning"]

    @property
    def accepted(self) -> bool:
        return not self.errors


def _about_layout(finding: Finding) -> bool:
    return topics.BY_ID[finding.rule].about_layout


def _judge(service: Service, *, with_layout: bool) -> list[Finding]:
    waived = service.spec.waive
    found = [
        finding.waived()
        if finding.rule in waived and topics.BY_ID[finding.rule].waivable
        else finding
        for finding in topics.check_all(service)
        if with_layout or not _about_layout(finding)
    ]
    errors = [finding for finding in found if finding.severity == "error"]
    advice = nearest.advice(service, errors) if any(map(_about_layout, errors)) else ""

    def advised(finding: Finding) -> Finding:
        first = advice if finding.severity == "error" else "If the pods fail, end the waiver."
        return replace(finding, fix=f"{first} {finding.fix}".strip())

    return [
        *(advised(finding) if _about_layout(finding) else finding for finding in found),
        *waivers.check(waived, topics.BY_ID),
    ]


def review(name: str, raw_spec: object, site: Site, facts: ModelFacts | None) -> Review:
    """Without `facts`, the rules that need the model find nothing."""
    reading = schema.read(raw_spec)
    found = [*basics.check_name(name), *reading.findings]
    if reading.spec:
        found += _judge(
            Service.of(name, reading.spec, site, facts), with_layout=not reading.partial
        )
    mended = any(finding.severity == "error" for finding in reading.findings)
    ordered = sorted(dict.fromkeys(found), key=lambda finding: finding.severity != "error")
    return Review(None if mended else reading.spec, tuple(ordered))
