"""Runs every rule over one service."""

from dataclasses import dataclass

from pydantic import ValidationError

from ascend_operator.admission.findings import Finding, Rule, quote
from ascend_operator.api.site import Site
from ascend_operator.api.spec import Spec
from ascend_operator.facts import location
from ascend_operator.facts.chips import pool_of
from ascend_operator.facts.model import ModelFacts

SCHEMA = Rule("schema", "Every field is known, and has a value of its type and range.")
URI = Rule("model-uri", "A model's URI has one of the four forms.")
POOL = Rule("pool", "The pool exists.")
HAND_OVER = Rule("prefill-tensor", "Prefill's tensor size is a multiple of decode's.")
RULES = (SCHEMA, URI, POOL, HAND_OVER)


@dataclass(frozen=True)
class Review:
    # None if the spec does not fit the schema.
    spec: Spec | None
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


def review(name: str, raw_spec: object, site: Site, facts: ModelFacts | None) -> Review:
    try:
        spec = Spec.model_validate(raw_spec)
    except ValidationError as invalid:
        faults = (
            SCHEMA.at(".".join(map(str, ("spec", *e["loc"]))), f"{e['msg']}.", "Correct it.")
            for e in invalid.errors()
        )
        return Review(None, tuple(faults))
    found = []
    for field, uri in (("uri", spec.model.uri), ("draftUri", spec.model.draft_uri)):
        if uri and location.parse(uri) is None:
            message = f"{quote(uri)} is not a model URI."
            found.append(URI.at(f"spec.model.{field}", message, f"Use {location.FORMS}."))
    if pool_of(spec, site) is None:
        found.append(POOL.at("spec.pool", f"There is no pool {spec.pool}.", "Remove the field."))
    if spec.prefill and spec.prefill.parallelism.tensor % spec.decode.parallelism.tensor:
        field = "spec.prefill.parallelism.tensor"
        found.append(HAND_OVER.at(field, "It is no multiple of decode's.", "Make them equal."))
    return Review(spec, tuple(found))
