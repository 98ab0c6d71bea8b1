"""The model

These need the model's own files, so in a cluster they arrive in the `Accepted` condition.
"""

from ascend_operator.admission.findings import Findings, Rule, one_of
from ascend_operator.engines import values
from ascend_operator.facts import chips
from ascend_operator.facts.model import ModelFacts
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

ARCHITECTURE = Rule("unknown-architecture", "The engine release knows the architecture.", "warning")
WEIGHTS = Rule("no-weights", "The model's folder holds weights.", "warning")
REMOTE_CODE = Rule(
    "remote-code", "A model that only its own code can read has `trustRemoteCode`.", waivable=True
)
LENGTH = Rule("max-length", "Each role's `maxLength` is within the model's.", waivable=True)
LONG = Rule("beyond-trained-length", "The model's length is not lifted by a variable.", "warning")
CHIP = Rule("model-chip", "A model on 310P has neither latent nor sparse attention.", waivable=True)
HALF = Rule("310p-dtype", "A model on 310P runs in float16.", waivable=True)
RECURRENT = Rule(
    "recurrent-dtype", "A model with gated delta layers runs in float16 on 310P.", waivable=True
)


def length_field(service: ResolvedService, role: ResolvedRole) -> str:
    """The field that sets this role's longest request."""
    name = role.kind.leader
    return f"spec.{name if getattr(service.spec, name).max_length else 'model'}.maxLength"


def _length(service: ResolvedService) -> Findings:
    for role in service.roles.values():
        asked, field = service.spec.max_length(role.name) or 0, length_field(service, role)
        if (limit := role.shape.longest_request) and asked > limit:
            message = f"It is {asked}, and the model takes {limit} tokens."
            if values.is_true(role.variables.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN")):
                yield LONG.at(field, message, "Expect poor or failed answers beyond that.")
            else:
                fix = f"Set it to {limit}, or extend max_position_embeddings by --hf-overrides."
                yield LENGTH.at(field, message, fix)


def _files(service: ResolvedService, facts: ModelFacts) -> Findings:
    spec, shape, known = service.spec, service.shape, service.profile
    if shape.architecture not in known.architectures:
        message = f"vllm-ascend {known.release} does not list {shape.architecture}."
        yield ARCHITECTURE.at("spec.model.uri", message, "Check that the image supports it.")
    unreadable = shape.remote_code and shape.model_type not in known.model_types
    if unreadable and not spec.model.trust_remote_code:
        rule = REMOTE_CODE if shape.architecture in known.architectures else ARCHITECTURE
        message = f"The engine can read a {shape.model_type} model only by the model's own code."
        yield rule.at("spec.model.trustRemoteCode", message, "Set it, if you trust that code.")
    if facts.has_weights is False and "--load-format" not in service.roles["decode"].settings:
        message = "It has a config.json, and some or all of its weights are missing."
        yield WEIGHTS.at("spec.model.uri", message, "Check that the download is complete.")


def _chip(service: ResolvedService) -> Findings:
    spec, shape, can = service.spec, service.shape, chips.can(service.spec.accelerator)
    if (shape.latent_attention or shape.sparse_attention) and not can.latent_attention:
        message = f"{spec.accelerator} has no latent or sparse attention, which this model uses."
        having = chips.those_with(lambda other: other.latent_attention)
        yield CHIP.at("spec.accelerator", message, f"Use {one_of(having)}.")
    # vLLM runs a float32 checkpoint in bfloat16.
    dtype = spec.model.dtype or ("bfloat16" if shape.dtype == "float32" else shape.dtype)
    field, fix = "spec.model.dtype", "Set it to float16."
    if not can.bfloat16 and shape.linear_key_heads and dtype not in (None, "float16"):
        message = f"On {spec.accelerator} this model's recurrent layers raise an error in {dtype}."
        yield RECURRENT.at(field, message, fix)
    elif not can.bfloat16 and dtype == "bfloat16":
        yield HALF.at(field, f"It would run in bfloat16, which {spec.accelerator} lacks.", fix)


def check(service: ResolvedService) -> Findings:
    """Hold the manifest against the model's files, once they have been read."""
    if service.facts:
        yield from _length(service)
        yield from _files(service, service.facts)
        yield from _chip(service)
