"""Parallelism"""

from ascend_operator.admission.findings import Findings, Rule, one_of, quote
from ascend_operator.admission.rules.adapters import has_lora
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE
from ascend_operator.engines import args, values
from ascend_operator.facts import chips, footprint
from ascend_operator.plan import layout, memory
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

DEVICES = Rule(
    "device-count",
    f"A role takes at most {MAX_DEVICES_PER_ROLE} devices in one instance.",
    about_layout=True,
)
POD_SIZE = Rule(
    "pod-size", "The pool's Volcano policy accepts each pod's device count.", about_layout=True
)
DENSE_DATA = Rule("dense-data-parallel", "A dense model has `data: 1`.", about_layout=True)
DENSE_EXPERT = Rule("dense-expert-parallel", "A dense model has no `expert`.", about_layout=True)
HEADS = Rule(
    "tensor-heads",
    "`tensor` divides the attention heads and output groups, and divides or is a multiple of the "
    "KV heads.",
    about_layout=True,
)
WIDTH = Rule(
    "tensor-width", "Each matrix divides among the ranks that share it.", about_layout=True
)
EXPERTS = Rule("expert-count", "With `expert`, every rank gets an expert.", about_layout=True)
UNEVEN = Rule("uneven-experts", "With `expert`, all ranks get equally many.", "warning")
PIPELINE = Rule("pipeline-depth", "Every pipeline stage gets a layer.", about_layout=True)
CONTEXT = Rule(
    "context-parallel",
    "The context sizes suit `tensor`, `pipeline`, each other and the model's attention. "
    "`prefillContext` goes with LoRA, media and speculation only as far as the release does.",
    waivable=True,
    about_layout=True,
)
RUNNER = Rule(
    "runner-layout",
    "On 310P, model runner V2 has tensor parallelism only.",
    waivable=True,
    about_layout=True,
)

# vLLM pads the vocabulary to a multiple of this before it shares it out.
_VOCABULARY_PADDING = 64


def _devices(service: ResolvedService, role: ResolvedRole) -> Findings:
    devices, pool, spec = role.layout.devices, service.pool, service.spec
    if devices > MAX_DEVICES_PER_ROLE:
        message = f"One instance takes {devices} devices, and the limit is {MAX_DEVICES_PER_ROLE}."
        yield DEVICES.at(role.layout_field, message, "Scale with replicas.")
    elif pool and pool.volcano:
        size = layout.members(spec, role.name, pool)[0].devices
        alone = size == devices and not spec.uses_ffn_connector(role.name)
        if size not in (sizes := pool.pod_sizes(alone=alone)):
            taken = [count for count in range(1, pool.devices_per_node + 1) if count in sizes]
            message = f"Pool {pool.name} would never schedule this pod of {size} devices."
            yield POD_SIZE.at(role.layout_field, message, f"It takes {one_of(taken)}.")


def _tensor(role: ResolvedRole) -> Findings:
    shape, tensor, field = role.shape, role.layout.tensor, f"{role.layout_field}.tensor"
    kv_heads = footprint.cache_heads(shape)
    if shape.heads and shape.heads % tensor:
        yield HEADS.at(field, f"{shape.heads} attention heads do not divide by {tensor}.", "")
    elif kv_heads % tensor and tensor % kv_heads:
        message = f"{kv_heads} KV heads can be neither split nor copied over {tensor} ranks."
        yield HEADS.at(field, message, "")
    elif (shape.linear_key_heads or 0) % tensor:
        message = f"{shape.linear_key_heads} linear-attention heads do not divide by {tensor}."
        yield HEADS.at(field, message, "")
    elif (shape.output_groups or 0) % tensor:
        message = f"Attention's {shape.output_groups} output groups do not divide by {tensor}."
        yield HEADS.at(field, message, "")
    elif (
        shape.vocabulary
        and -(-shape.vocabulary // _VOCABULARY_PADDING) * _VOCABULARY_PADDING % tensor
    ):
        yield WIDTH.at(
            field, f"The vocabulary of {shape.vocabulary} does not divide by {tensor}.", ""
        )
    elif (shape.dense or shape.leading_dense_layers) and (shape.intermediate or 0) % tensor:
        yield WIDTH.at(
            field, f"The FFN's width, {shape.intermediate}, does not divide by {tensor}.", ""
        )


def _experts(service: ResolvedService, role: ResolvedRole) -> Findings:
    shape, sizes, field = role.shape, role.layout, role.layout_field
    if shape.dense and sizes.data > 1:
        message = f"The model has no experts, so {sizes.data} data-parallel ranks form no group."
        yield DENSE_DATA.at(f"{field}.data", message, "A dense model scales with replicas.")
    if shape.dense and sizes.expert:
        yield DENSE_EXPERT.at(f"{field}.expert", "The model has no experts to spread.", "")
    if not (shape.experts and memory.loads_experts(service, role)):
        return
    ranks, width = sizes.devices // sizes.pipeline, shape.expert_intermediate or shape.intermediate
    if sizes.expert and ranks > shape.experts:
        yield EXPERTS.at(field, f"{shape.experts} experts cannot fill {ranks} ranks.", "")
    elif sizes.expert and shape.experts % ranks and not role.option("eplb_config"):
        message = (
            f"{shape.experts} experts do not divide by {ranks}, which fused dispatch may refuse."
        )
        yield UNEVEN.at(field, message, "Make data x tensor divide the experts.")
    elif not sizes.expert and width and width % ranks:
        message = f"Without expert, {ranks} ranks share each expert, whose width is {width}."
        yield WIDTH.at(field, message, "")


def _context_fault(role: ResolvedRole) -> str | None:
    shape, sizes = role.shape, role.layout
    tensor, prefill, decode = sizes.tensor, sizes.prefill_context, sizes.decode_context
    behaviour, release = role.profile.behaviour, f"vllm-ascend {role.profile.release}"
    if prefill > 1 and sizes.pipeline > 1 and not behaviour.prefill_context_with_pipeline:
        return f"In {release}, prefillContext and pipeline cannot both be above 1."
    if prefill > 1 and sizes.data > 1 and not behaviour.prefill_context_with_data:
        return f"In {release}, prefillContext and data cannot both be above 1."
    if decode == 1:
        return None
    if prefill == 1 and tensor % decode:
        return f"decodeContext {decode} does not divide tensor {tensor}."
    if (prefill > 1 or shape.sparse_attention) and decode not in (prefill, prefill * tensor):
        allowed = one_of(sorted({1, prefill, prefill * tensor}))
        return f"decodeContext is {decode}, and must be {allowed}."
    if shape.heads and not shape.latent_attention:
        kv_heads = footprint.cache_heads(shape)
        if not behaviour.decode_context_with_grouped_queries:
            return f"{release} has decodeContext only for models with latent attention."
        if prefill > 1 and prefill != decode:
            return (
                f"With grouped-query attention, decodeContext must equal prefillContext {prefill}."
            )
        if decode > tensor // kv_heads or shape.heads // kv_heads % decode:
            return (
                f"decodeContext {decode} needs that many copies of each of the {kv_heads} KV heads "
                f"over {tensor} ranks, and must divide the queries of one."
            )
    return None


def _takes_media(role: ResolvedRole) -> bool:
    """As vLLM decides it. A kind of media with no limit given is allowed."""
    if not role.shape.multimodal:
        return False
    given = role.settings.get("--limit-mm-per-prompt")
    limits = {"image": 1, "video": 1} | (given if isinstance(given, dict) else {})
    counts = (n.get("count") if isinstance(n, dict) else n for n in limits.values())
    is_off = role.settings.get("--language-model-only") or all(
        values.as_integer(count) == 0 for count in counts
    )
    return bool(role.settings.get("--enable-mm-embeds") or not is_off)


def _prefill_context_features(service: ResolvedService, role: ResolvedRole) -> Findings:
    behaviour, field = role.profile.behaviour, f"{role.layout_field}.prefillContext"
    lacks = f"vllm-ascend {role.profile.release} has no prefillContext with"
    if has_lora(service, role) and not behaviour.prefill_context_with_lora:
        yield CONTEXT.at(field, f"{lacks} LoRA.", "Or remove the adapters.")
    if _takes_media(role) and not behaviour.prefill_context_with_media:
        yield CONTEXT.at(field, f"{lacks} images or audio.", "Or add --language-model-only.")
    methods, speculation = behaviour.prefill_context_methods, role.speculation or {}
    method = args.speculation_method(speculation)
    # Without a method, the engine finds one in the draft's files.
    if methods and speculation.get("method") and method not in methods:
        yield CONTEXT.at(field, f"{lacks} method {quote(method)}.", f"Or use {one_of(methods)}.")


def check_layout(service: ResolvedService, role: ResolvedRole) -> Findings:
    """Check that the model and the pool's nodes divide as the role's layout says."""
    yield from _devices(service, role)
    yield from _tensor(role)
    yield from _experts(service, role)
    stages, layers = role.layout.pipeline, role.shape.layers
    if layers and stages > layers:
        message = f"{layers} layers cannot fill {stages} stages."
        yield PIPELINE.at(f"{role.layout_field}.pipeline", message, "")
    if fault := _context_fault(role):
        yield CONTEXT.at(role.layout_field, fault, "")
    sizes, spec = role.layout, service.spec
    if sizes.prefill_context > 1:
        yield from _prefill_context_features(service, role)
    beyond_tensor = sizes.expert or sizes.devices * sizes.decode_context > sizes.tensor
    on_v2 = service.profile.runner(spec.model_runner) == "V2"
    if beyond_tensor and on_v2 and not chips.can(spec.accelerator).whole_runner_v2:
        message = f"On {spec.accelerator}, model runner V2 has tensor parallelism only."
        fix = "Model runner V1 has no such limit." if "V1" in service.profile.runners else ""
        yield RUNNER.at(role.layout_field, message, fix)
