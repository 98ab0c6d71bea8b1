"""Runs every rule over one gateway."""

from dataclasses import dataclass

from ascend_operator.admission import hostnames, pod_shape
from ascend_operator.admission.findings import Finding, Findings
from ascend_operator.admission.rules import basics, gateways, pod_templates, schema
from ascend_operator.api.gateway import GatewaySpec
from ascend_operator.render import gateway


@dataclass(frozen=True)
class GatewayReview:
    """The verdict on one gateway."""

    # None if it is refused.
    spec: GatewaySpec | None
    errors: list[Finding]
    warnings: list[Finding]


def _check(spec: GatewaySpec) -> Findings:
    yield from gateways.check_gateway(spec)
    yield from hostnames.check(spec.parent_refs, spec.hostnames, "spec")
    yield from pod_templates.check_proxy(spec.pod_template, gateway.CONTAINER, "spec.podTemplate")
    path = "spec.service.annotations"
    for fault in pod_shape.label_faults(spec.service.annotations, path, values=False):
        yield pod_templates.LABELS.at(*fault)


def review_gateway(name: str, raw_spec: object) -> GatewayReview:
    """Judge a spec. Whether its services exist is no matter here; status tells that."""
    reading = schema.read_as(GatewaySpec, raw_spec)
    found = [*basics.check_name(name), *reading.findings]
    if reading.spec and not reading.partial:
        found += _check(reading.spec)
    errors = [finding for finding in found if finding.severity == "error"]
    warnings = [finding for finding in found if finding.severity == "warning"]
    return GatewayReview(None if errors else reading.spec, errors, warnings)
