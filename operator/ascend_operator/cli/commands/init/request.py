"""What `init` was asked for, and the remarks that it gathers on the way."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ascend_operator.admission.findings import Finding
from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan.resolved import ResolvedService


@dataclass
class Request:
    """One run of `init`."""

    name: str
    nodes: int
    max_length: int | None
    site: Site
    facts: ModelFacts
    # The spec's accelerator, pool and model.
    base: Object
    # What every role gets, whatever the layout.
    flags: Object = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)

    def resolved(self, spec: Object) -> ResolvedService:
        return ResolvedService.of(self.name, Spec.model_validate(spec), self.site, self.facts)


def count(number: int, noun: str) -> str:
    """A number with its noun, such as "2 nodes"."""
    return f"{number} {noun}{'' if number == 1 else 's'}"


def errors(findings: Iterable[Finding]) -> list[Finding]:
    """Those that refuse a service."""
    return [finding for finding in findings if finding.severity == "error"]
