"""Batches, graphs and the KV cache"""

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.admission.rules.adapters import has_lora
from ascend_operator.engines import values
from ascend_operator.engines.profile import DEFAULT_BLOCK_SIZE
from ascend_operator.facts import chips
from ascend_operator.plan import batches, command, memory
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

BATCH = Rule(
    "batch-limits",
    "A batch has a token for each sequence, and without chunked prefill holds the longest request.",
)
BLOCK_SIZE = Rule(
    "block-size",
    "`--block-size` is one that vllm-ascend keeps: 128, with exceptions for hybrid models, "
    "DeepSeek-V4, an mxfp8 cache, and engines with neither prefix caching nor chunked prefill.",
    waivable=True,
)
HYBRID_BLOCK_SIZE = Rule(
    "hybrid-block-size",
    "A hybrid model has no `--block-size`, which the engine raises to hold a recurrent state.",
    "warning",
)
STATE_BLOCK_SIZE = Rule(
    "hybrid-block-too-large",
    "In 0.23, a hybrid model's `--block-size` is at most the size that holds a recurrent state.",
    waivable=True,
)
HYBRID_MANAGER = Rule(
    "hybrid-cache-manager",
    "A model with recurrent layers keeps the hybrid KV cache manager.",
    waivable=True,
)
CACHE_TYPE = Rule(
    "kv-cache-type",
    "The engine keeps the cache's type, and an fp8 or mxfp8 cache is on a chip that computes in "
    "fp8.",
    waivable=True,
)
PIPELINE_SCHEDULING = Rule(
    "pipeline-scheduling",
    "A decode pipeline on model runner V1 has no `--async-scheduling`, which gives wrong tokens.",
)
COMPANION = Rule("args-companion", "A flag that needs another has it.", waivable=True)
COMPILED = Rule(
    "ffn-compilation",
    "From 0.35, attention and FFN ranks run without torch.compile and without static kernels.",
)
CAPTURE_SIZES = Rule(
    "capture-sizes",
    "Where tensor ranks share a step's tokens, some graph's size is a multiple of `tensor`. On "
    "model runner V1, the largest graph holds one sequence with its drafts.",
    waivable=True,
)

_FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_e5m2", "mxfp8")
_MXFP8_BLOCK = 512
_COMPANIONS = {
    "--enable-auto-tool-choice": "--tool-call-parser",
    "--enable-log-outputs": "--enable-log-requests",
}
_ONLY_ON_RUNNER = {
    "--enable-eplb": "V2",
    "--enable-return-routed-experts": "V2",
    "--logits-processors": "V1",
}


def _capture_sizes(service: ResolvedService, role: ResolvedRole) -> Findings:
    tensor = role.layout.tensor
    shares_tokens = role.asks_for_sequence_parallelism or role.is_on("enable_shared_expert_dp")
    if not (shares_tokens and tensor > 1 and role.layout.expert) or role.name == "ffn":
        return
    if service.spec.graph_mode(role.name) == "Eager" or role.profile.behaviour.pads_capture_sizes:
        return
    largest, listed = batches.largest_step(service, role), batches.listed_capture_sizes(role)
    if largest < tensor or (listed and all(size % tensor or size > largest for size in listed)):
        flags = ("--compilation-config", "--cudagraph-capture-sizes", "--max-num-seqs")
        message = (
            f"{tensor} tensor ranks share a step's tokens, and no graph's size divides by that."
        )
        fix = f"Add {tensor} to cudagraph_capture_sizes, within --max-num-batched-tokens."
        yield CAPTURE_SIZES.at(role.field(*flags), message, fix)


def _graphs_hold_a_step(service: ResolvedService, role: ResolvedRole) -> Findings:
    on_v1 = service.profile.runner(service.spec.model_runner) == "V1"
    largest, step = batches.largest_step(service, role), batches.step_tokens(role)
    if on_v1 and largest < step:
        flags = (
            "--cudagraph-capture-sizes",
            "--max-cudagraph-capture-size",
            "--compilation-config",
        )
        message = (
            f"The largest graph holds {largest} tokens, and a sequence with drafts has {step}."
        )
        fix = f"Capture a size of at least {step}, within --max-num-batched-tokens."
        yield CAPTURE_SIZES.at(role.field(*flags), message, fix)


def _uncompiled_beside_ffn(service: ResolvedService, role: ResolvedRole) -> Findings:
    if not (service.spec.uses_ffn_connector(role.name) and role.profile.behaviour.breakable_graphs):
        return
    if role.is_on("ascend_compilation_config.enable_static_kernel"):
        message = "An FFN role does not work with static kernels."
        yield COMPILED.at(role.field("--additional-config"), message, "Remove the option.")
    if not role.kind.serves or service.spec.graph_mode(role.name) == "Eager":
        return
    message, variable = (
        "An FFN role does not work with torch.compile.",
        "VLLM_USE_BREAKABLE_CUDAGRAPH",
    )
    if not values.is_true(role.variables.get(variable, 1)):
        yield COMPILED.at("spec.decode.env", message, f"Remove {variable}.")


def _batch(service: ResolvedService, role: ResolvedRole) -> Findings:
    tokens_flag, sequences_flag = "--max-num-batched-tokens", "--max-num-seqs"
    tokens, sequences = role.count(tokens_flag), role.count(sequences_flag)
    if role.name == "decode" and service.spec.ffn:
        tokens = batches.limits(role)[0]
    length = service.spec.max_length(role.name) or role.shape.longest_request
    unchunked = role.settings.get("--enable-chunked-prefill") is False
    default = max(batches.DEFAULT_TOKENS, (length or 2**31) if unchunked else 0)
    if role.settings.get("--performance-mode") == "throughput":
        default = max(default, 2 * batches.DEFAULT_TOKENS)
    if sequences and sequences > (tokens or default):
        yield BATCH.at(
            role.field(sequences_flag),
            f"A batch of {tokens or default} tokens cannot hold {sequences} sequences.",
            f"Set {tokens_flag} to at least {sequences}.",
        )
    if unchunked and tokens and length and tokens < length:
        yield BATCH.at(
            role.field(tokens_flag, "--enable-chunked-prefill"),
            f"Without chunked prefill, a batch of {tokens} cannot hold {length} tokens.",
            f"Set {tokens_flag} to {length}, or leave chunked prefill on.",
        )
    if unchunked and role.shape.hybrid and role.settings.get("--enable-prefix-caching", True):
        message = "A hybrid model caches prefixes only with chunked prefill."
        fix = "Leave it on, or add --no-enable-prefix-caching."
        yield COMPANION.at(role.field("--enable-chunked-prefill"), message, fix)
    if role.speculation and has_lora(service, role):
        needed = (
            sequences or min(batches.DEFAULT_SEQUENCES, tokens or default)
        ) * batches.step_tokens(role)
        if (tokens or default) < needed:
            message = f"With LoRA, a batch must hold all sequences' drafts: {needed} tokens."
            fix = f"Set {tokens_flag} to {needed}, or lower {sequences_flag}."
            yield BATCH.at(role.field(tokens_flag, "--enable-lora"), message, fix)
    threshold_flag = "--long-prefill-token-threshold"
    if length and (threshold := role.count(threshold_flag) or 0) > length:
        message = f"{threshold_flag} is {threshold}, and no request exceeds {length} tokens."
        yield BATCH.at(role.field(threshold_flag), message, f"Make it at most {length}.")


def sets_block_size(role: ResolvedRole) -> bool:
    """Whether vllm-ascend puts its own block size in place of vLLM's."""
    features = ("--enable-prefix-caching", "--enable-chunked-prefill")
    return any(role.settings.get(flag, True) for flag in features)


def _block_size(service: ResolvedService, role: ResolvedRole) -> Findings:
    size, field = role.count("--block-size"), role.field("--block-size")
    if size is None:
        return
    if role.settings.get("--kv-cache-dtype") == "mxfp8":
        if size % _MXFP8_BLOCK:
            message = f"An mxfp8 cache takes multiples of {_MXFP8_BLOCK}, not {size}."
            yield BLOCK_SIZE.at(field, message, "Remove the flag.")
    elif role.shape.model_type == "deepseek_v4":
        if size not in (32, 64, 128):
            yield BLOCK_SIZE.at(field, f"The engine would replace {size}.", "Use 32, 64 or 128.")
    elif role.shape.hybrid:
        largest = memory.state_block_size(service, role) or DEFAULT_BLOCK_SIZE
        fix = "Remove the flag; the engine logs its size."
        if size > largest and role.profile.behaviour.large_blocks_overwrite_states:
            message = (
                f"In {role.profile.release}, blocks of more than {largest} tokens would overwrite "
                "this model's recurrent states, and give wrong text."
            )
            yield STATE_BLOCK_SIZE.at(field, message, fix)
        else:
            message = "block_size has no effect below the size that holds a recurrent state."
            yield HYBRID_BLOCK_SIZE.at(field, message, fix)
    elif service.facts and size != DEFAULT_BLOCK_SIZE and sets_block_size(role):
        message = f"The engine would silently replace {size} with {DEFAULT_BLOCK_SIZE}."
        yield BLOCK_SIZE.at(field, message, "Remove the flag.")


def _cache_types(service: ResolvedService, role: ResolvedRole) -> Findings:
    chip, cache = service.spec.accelerator, role.settings.get("--kv-cache-dtype", "auto")
    for flag, kind in (
        ("--kv-cache-dtype", cache),
        ("--attention-config", role.key("--attention-config", "indexer_kv_dtype")),
    ):
        if kind in _FP8_CACHES and not chips.can(chip).fp8:
            message = f"{chip} has no {kind} attention."
            yield CACHE_TYPE.at(role.field(flag), message, "Remove the setting.")
    replaced = service.profile.behaviour.sparse_cache_by_option and role.shape.index_top_k
    if replaced and cache not in ("auto", "bfloat16", "float16"):
        message = f"With sparse attention, {service.profile.release} silently drops {cache}."
        fix = "Use --additional-config.enable_sparse_sfa_c8."
        yield CACHE_TYPE.at(role.field("--kv-cache-dtype"), message, fix)


def check_layout(service: ResolvedService, role: ResolvedRole) -> Findings:
    """Check the graph sizes and the scheduling that depend on the layout."""
    yield from _capture_sizes(service, role)
    flag = "--async-scheduling"
    if role.settings.get(flag) and command.needs_synchronous_scheduling(service, role.name):
        message = (
            f"With {role.layout.pipeline} pipeline stages on model runner V1, "
            "a prompt longer than one batch gets wrong tokens."
        )
        fix = f"Remove {flag}{_or_runner(service, 'V2')}."
        yield PIPELINE_SCHEDULING.at(role.field(flag), message, fix)


def _or_runner(service: ResolvedService, runner: str) -> str:
    has_it = runner in service.profile.runners
    return f", or set spec.runtime.modelRunner to {runner}" if has_it else ""


def check(service: ResolvedService) -> Findings:
    """Check each role's batch limits and cache settings."""
    spec, profile = service.spec, service.profile
    for role in service.roles.values():
        yield from _batch(service, role)
        yield from _block_size(service, role)
        yield from _cache_types(service, role)
        yield from _graphs_hold_a_step(service, role)
        yield from _uncompiled_beside_ffn(service, role)
        if role.shape.hybrid and role.settings.get(flag := "--disable-hybrid-kv-cache-manager"):
            message = "Without that manager, the engine finds no cache for the recurrent layers."
            yield HYBRID_MANAGER.at(role.field(flag), message, "Remove the flag.")
        for flag, needed in _COMPANIONS.items():
            if role.settings.get(flag) and not role.settings.get(needed):
                yield COMPANION.at(role.field(flag), f"{flag} needs {needed}.", f"Add {needed}.")
        # A release with one runner has these on that one, except vLLM's own EPLB on V1.
        limited = _ONLY_ON_RUNNER if len(profile.runners) > 1 else {"--enable-eplb": "V2"}
        for flag, runner in limited.items():
            if role.settings.get(flag) and profile.runner(spec.model_runner) != runner:
                message = f"{flag} needs model runner {runner}."
                fix = f"Remove it{_or_runner(service, runner)}."
                yield COMPANION.at(role.field(flag), message, fix)
