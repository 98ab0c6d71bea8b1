"""Speculative decoding"""

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.api.base import Object
from ascend_operator.engines import args, values
from ascend_operator.facts import chips, footprint
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

# Every attention backend takes at most 16 tokens of one sequence in a decode step.
_MOST_TOKENS = 15

CONFIG = Rule(
    "speculation-config",
    "The method has a token count, the model runner and the layers or draft that it needs.",
    waivable=True,
)
DRAFT = Rule("draft-model", "`model.draftUri` is used, and is the only place that names a draft.")
UNINSPECTED = Rule("draft-uninspected", "A draft is named by `model.draftUri`.", "warning")
BOTH_ROLES = Rule(
    "speculation-roles",
    "Prefill and decode speculate by one method, or neither does.",
    waivable=True,
)
TOKENS = Rule(
    "speculation-tokens",
    f"At most {_MOST_TOKENS} tokens are drafted, and for a hybrid model as many on both roles.",
    waivable=True,
)
LAYOUT = Rule(
    "speculation-layout",
    "With `decodeContext` the number of drafts is fixed, and a draft's KV heads have that many "
    "copies. In 0.23 only a prefill pipeline has multi-token prediction.",
    waivable=True,
    about_layout=True,
)
DRAFT_TENSOR = Rule("draft-tensor", "`draft_tensor_parallel_size` is 1 or the role's `tensor`.")

_FLAGS = ("--speculative-config", *args.SPECULATION_SHORTHANDS)
_NEEDS_DRAFT = ("dflash", "draft_model", "eagle", "eagle3", "medusa", "mlp_speculator")
_WITHOUT_DRAFT = ("ngram", "ngram_gpu", "suffix")
_SYNCHRONOUS = ("ngram", "suffix", "medusa", "mlp_speculator", "custom_class")


def _tokens(speculation: Object) -> int:
    return values.as_integer(speculation.get("num_speculative_tokens")) or 0


def _one_role(service: ResolvedService, role: ResolvedRole, speculation: Object) -> Findings:
    spec, field, method = service.spec, role.field(*_FLAGS), args.speculation_method(speculation)
    named, draft = speculation.get("model"), spec.model.draft_uri
    if draft and (named or "revision" in speculation):
        yield DRAFT.at(field, "spec.model.draftUri already names the draft.", "Remove it here.")
    elif draft and method in _WITHOUT_DRAFT:
        yield DRAFT.at("spec.model.draftUri", f"Method {method} uses no draft.", "Remove it.")
    elif method in _NEEDS_DRAFT and not draft:
        if named:
            message = "This draft is neither inspected, pinned nor mounted."
            yield UNINSPECTED.at(field, message, "Name it in spec.model.draftUri.")
        else:
            yield CONFIG.at(field, f"Method {method} needs a draft.", "Set spec.model.draftUri.")
    if _tokens(speculation) < 1:
        yield CONFIG.at(field, "It drafts no token.", "Set num_speculative_tokens to 1 or more.")
    if _tokens(speculation) > _MOST_TOKENS:
        message = f"It drafts {_tokens(speculation)} tokens, and attention takes {_MOST_TOKENS}."
        yield TOKENS.at(field, message, f"Set num_speculative_tokens to {_MOST_TOKENS} or less.")
    profile = service.profile
    if "method" in speculation and profile.runner(spec.model_runner) == "V2":
        otherwise = ", or model runner V1" if "V1" in profile.runners and spec.ffn is None else ""
        if method != "mtp" and not chips.can(spec.accelerator).whole_runner_v2:
            message = f"On {spec.accelerator}, model runner V2 has no method {method}."
            yield CONFIG.at(field, message, f"Use mtp{otherwise}.")
        elif method in profile.behaviour.speculation_only_on_v1:
            message = f"Model runner V2 has no method {method}."
            yield CONFIG.at(field, message, f"Use mtp or eagle3{otherwise}.")
    if method in _SYNCHRONOUS and role.settings.get("--async-scheduling"):
        message = f"Method {method} does not work with --async-scheduling."
        yield CONFIG.at(role.field("--async-scheduling"), message, "Remove that flag.")
    shape = role.shape
    # Some hybrid families have such layers and do not state it; those of one-job layers do.
    would_state = shape.ffn_only_layers or (
        footprint.is_counted_exactly(shape) and not shape.hybrid
    )
    if method == "mtp" and would_state and not (shape.prediction_layers or draft or named):
        message = "The model has no layers for multi-token prediction."
        yield CONFIG.at(field, message, "Use another method, or none.")
    shorthands = args.SPECULATION_SHORTHANDS.items()
    for flag in (f for f, key in shorthands if f in role.settings and role.key(_FLAGS[0], key)):
        yield CONFIG.at(role.field(flag), f"{_FLAGS[0]} also has this setting.", "Keep one.")


def _both_roles(prefill: ResolvedRole, decode: ResolvedRole) -> Findings:
    ours, theirs = prefill.speculation, decode.speculation
    if ours is None or theirs is None:
        if ours is not theirs:
            lone, other = (decode, prefill) if ours is None else (prefill, decode)
            message = f"Only {lone.name} speculates, so the two roles' caches have other layers."
            fix = f"Give spec.{other.name}.args the same method, or remove it."
            yield BOTH_ROLES.at(lone.field(*_FLAGS), message, fix)
        return
    field, first, second = prefill.field(*_FLAGS), _tokens(ours), _tokens(theirs)
    method, other_method = map(args.speculation_method, (ours, theirs))
    if method != other_method:
        message = f"Prefill speculates by {method}, and decode by {other_method}."
        yield BOTH_ROLES.at(field, message, "Use one method.")
    elif prefill.shape.hybrid and first != second:
        message = f"A hybrid model's state depends on the count, which is {first} and {second}."
        yield TOKENS.at(field, message, f"Set num_speculative_tokens to {second} on prefill.")


def check_layout(service: ResolvedService, role: ResolvedRole) -> Findings:
    """Check that the role can speculate in this layout."""
    if (speculation := role.speculation) is None:
        return
    sizes, profile, field = role.layout, service.profile, role.layout_field
    staged = (
        role.name == "decode"
        and sizes.pipeline > 1
        and args.speculation_method(speculation) == "mtp"
    )
    if staged and not profile.behaviour.pipeline_drafts_on_decode:
        message = f"vllm-ascend {profile.release} has multi-token prediction in no decode pipeline."
        yield LAYOUT.at(f"{field}.pipeline", message, "")
    key = "draft_tensor_parallel_size"
    has_draft = args.speculation_method(speculation) not in _WITHOUT_DRAFT
    if has_draft and (size := values.as_integer(speculation.get(key))) not in (
        None,
        1,
        sizes.tensor,
    ):
        message = f"{key} is {size}, and this role's tensor size is {sizes.tensor}."
        yield DRAFT_TENSOR.at(role.field(*_FLAGS), message, "Remove the key, or set it to 1.")
    if sizes.decode_context == 1:
        return
    field = f"{field}.decodeContext"
    if speculation.get("num_speculative_tokens_per_batch_size"):
        message = "The engine refuses it beside num_speculative_tokens_per_batch_size."
        yield LAYOUT.at(field, message, "Or remove that key.")
    draft = service.facts.draft.shape if service.facts and service.facts.draft else None
    if draft and draft.heads and not draft.latent_attention and sizes.prefill_context == 1:
        heads = footprint.cache_heads(draft)
        if (
            sizes.decode_context > sizes.tensor // heads
            or draft.heads // heads % sizes.decode_context
        ):
            message = f"It needs that many copies of each of the draft's {heads} KV heads."
            yield LAYOUT.at(field, message, "")


def check(service: ResolvedService) -> Findings:
    """Check each role's speculation, the draft, and that the roles agree."""
    roles = service.roles
    for role in roles.values():
        if (speculation := role.speculation) is not None:
            yield from _one_role(service, role, speculation)
    if service.spec.model.draft_uri and not any(role.speculation for role in roles.values()):
        fix = "Add --speculative-config with a method to args, or remove this."
        yield DRAFT.at("spec.model.draftUri", "No role speculates, so nothing uses it.", fix)
    if "prefill" in roles:
        yield from _both_roles(roles["prefill"], roles["decode"])
