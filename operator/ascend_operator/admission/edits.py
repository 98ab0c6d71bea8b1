"""Judging an edit of a service that already runs."""

from dataclasses import replace

from pydantic import ValidationError

from ascend_operator.admission.findings import Finding
from ascend_operator.api.spec import Spec
from ascend_operator.plan.identity import CONTROL_FIELDS
from ascend_operator.plan.resolved import ResolvedService


def parsed(raw_spec: object) -> Spec | None:
    """The spec, or None if it does not fit the schema."""
    try:
        return Spec.model_validate(raw_spec)
    except ValidationError:
        return None


def spare_running_pods(service: ResolvedService, findings: list[Finding]) -> list[Finding]:
    """Turn errors about pods that the edit leaves alone into warnings.

    A rule or a pool that has changed since must not stop a service from being scaled or repaired.
    """
    running = service.running
    if running is None or running.roles != service.identity.roles:
        return findings
    edited: tuple[str, ...] = CONTROL_FIELDS
    if running.router != service.identity.router:
        edited += ("spec.router",)
    note = "The running pods are kept; an edit that replaces them must correct this."
    return [
        finding
        if finding.severity != "error" or finding.field.startswith(edited)
        else replace(finding, severity="warning", fix=f"{finding.fix} {note}".strip())
        for finding in findings
    ]
