"""Pooling models

These embed, classify or score a text, and generate nothing.
"""

from typing import Final, Literal

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.api.base import Object
from ascend_operator.engines.profile import EngineProfile
from ascend_operator.facts import model_config
from ascend_operator.facts.json_reading import as_object
from ascend_operator.facts.model import ModelFacts, Shape
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

PREFILL = Rule("pooling-prefill", "A pooling model has no prefill role.")

FLAGS: Final = ("--runner", "--convert")
# vLLM converts a generating model whose architecture ends like this.
_ENDINGS = ("ForSequenceClassification", "ForTokenClassification", "ForRewardModeling")


def _by_flags(settings: Object) -> bool:
    runner, convert = (settings.get(flag, "auto") for flag in FLAGS)
    return bool(runner == "pooling" or (runner == "auto" and convert not in ("auto", "none")))


def _by_files(
    settings: Object, facts: ModelFacts | None, shape: Shape, profile: EngineProfile
) -> bool:
    if facts is None or settings.get("--runner", "auto") != "auto":
        return False
    name = shape.architecture or ""
    return facts.pools or name in profile.pooling_architectures or name.endswith(_ENDINGS)


def task(
    settings: Object, facts: ModelFacts | None, profile: EngineProfile
) -> Literal["embed", "classify"] | None:
    """What an engine with these flags pools for, or None if it generates."""
    shape = facts.shape if facts else Shape()
    shape = model_config.overridden(shape, as_object(settings.get("--hf-overrides")))
    if not (_by_flags(settings) or _by_files(settings, facts, shape, profile)):
        return None
    has_head = (shape.architecture or "").endswith((*_ENDINGS, "RewardModel"))
    convert = settings.get("--convert", "auto")
    return "classify" if convert == "classify" or (has_head and convert != "embed") else "embed"


def asked_for(role: ResolvedRole) -> bool:
    """Whether the role's flags make the engine pool."""
    return _by_flags(role.settings)


def is_default(service: ResolvedService, role: ResolvedRole) -> bool:
    """Whether the model's own files make the engine pool."""
    return _by_files(role.settings, service.facts, role.shape, service.profile)


def check(service: ResolvedService) -> Findings:
    """Refuse a prefill role for a model that pools."""
    roles = service.roles.values()
    if service.spec.prefill and any(asked_for(r) or is_default(service, r) for r in roles):
        message = "A pooling model generates nothing, so it has no KV cache to hand to decode."
        yield PREFILL.at("spec.prefill", message, "Remove it, and scale spec.decode.replicas.")
