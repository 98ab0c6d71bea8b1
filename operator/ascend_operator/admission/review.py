"""Runs every rule over one service."""

from dataclasses import dataclass, replace

from ascend_operator.admission import edits, nearest, other_releases, topics
from ascend_operator.admission.findings import Finding
from ascend_operator.admission.rules import basics, schema, waivers
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.engines import images
from ascend_operator.engines.profile import RELEASES
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan.identity import Identity
from ascend_operator.plan.resolved import ResolvedService


@dataclass(frozen=True)
class Review:
    """The verdict on one service."""

    # None if the spec does not fit the schema.
    service: ResolvedService | None
    # Errors come first.
    findings: tuple[Finding, ...]

    @property
    def spec(self) -> Spec | None:
        return self.service.spec if self.service else None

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


def _with_earlier_release(service: ResolvedService, found: list[Finding]) -> list[Finding]:
    """Offer our previous image for each error that its release would not give."""
    release, spec = service.profile.release, service.spec
    earlier = [
        r for r in RELEASES[: RELEASES.index(release)] if r in images.RUNTIME_RELEASES.values()
    ]
    if not earlier or all(finding.severity != "error" for finding in found):
        return found
    runtime = spec.runtime.model_copy(update={"release": earlier[-1], "image": None})
    there = ResolvedService.of(
        service.name, spec.model_copy(update={"runtime": runtime}), service.site, service.facts
    )
    remaining = {(f.rule, f.field) for f in topics.check_all(there) if f.severity == "error"}
    if remaining - {(finding.rule, finding.field) for finding in found}:
        return found
    return [
        finding
        if finding.severity != "error"
        or (finding.rule, finding.field) in remaining
        or finding.field == "spec.runtime.image"
        or other_releases.FIELD in finding.fix
        else replace(
            finding, fix=f"{finding.fix} Or {other_releases.way_out(earlier[-1:])}.".strip()
        )
        for finding in found
    ]


def _judge(service: ResolvedService, *, with_layout: bool) -> list[Finding]:
    waived = service.spec.waive
    found = [
        finding.waived()
        if finding.rule in waived and topics.BY_ID[finding.rule].waivable
        else finding
        for finding in topics.check_all(service)
        if with_layout or not _about_layout(finding)
    ]
    found = _with_earlier_release(service, found)
    errors = [finding for finding in found if finding.severity == "error"]
    advice = nearest.advice(service, errors) if any(map(_about_layout, errors)) else ""

    def advised(finding: Finding) -> Finding:
        first = advice if finding.severity == "error" else "If the pods fail, end the waiver."
        return replace(finding, fix=f"{first} {finding.fix}".strip())

    return [
        *(advised(finding) if _about_layout(finding) else finding for finding in found),
        *waivers.check_ids(waived, topics.BY_ID),
    ]


def review(
    name: str,
    raw_spec: object,
    site: Site,
    facts: ModelFacts | None,
    running: Identity | None = None,
) -> Review:
    """Judge a spec, or an edit of the service that is `running`.

    Without `facts`, the rules that need the model find nothing.
    """
    reading = schema.read(raw_spec)
    found = [*basics.check_name(name), *reading.findings]
    service = None
    if reading.spec:
        service = ResolvedService.of(name, reading.spec, site, facts, running)
        found += edits.spare_running_pods(service, _judge(service, with_layout=not reading.partial))
    mended = any(finding.severity == "error" for finding in reading.findings)
    ordered = sorted(dict.fromkeys(found), key=lambda finding: finding.severity != "error")
    return Review(None if mended else service, tuple(ordered))
