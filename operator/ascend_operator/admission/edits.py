"""Reviewing a spec whose pods were accepted before."""

from pydantic import ValidationError

from ascend_operator.admission.findings import Finding
from ascend_operator.api.spec import Spec
from ascend_operator.plan import meaning

_CONTROL_FIELDS = (
    "spec.decode.replicas",
    "spec.prefill.replicas",
    "spec.repair",
    "spec.rollout",
    "spec.router.replicas",
    "spec.scaling",
)


def parsed(raw_spec: object) -> Spec | None:
    try:
        return Spec.model_validate(raw_spec)
    except ValidationError:
        return None


def has_same_pods(name: str, old_spec: object, new_spec: object) -> bool:
    old, new = parsed(old_spec), parsed(new_spec)
    if old is None or new is None:
        return False
    return meaning.revision_hash(name, old) == meaning.revision_hash(name, new)


def still_binding(errors: list[Finding]) -> list[Finding]:
    """A rule or pool that has changed since must not stop a service from being scaled."""
    return [error for error in errors if error.field.startswith(_CONTROL_FIELDS)]
