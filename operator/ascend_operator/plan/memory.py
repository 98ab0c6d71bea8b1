"""What one device of a role must hold: a floor that is certain, and an estimate."""

from dataclasses import dataclass
from typing import Final

from ascend_operator.engines import args
from ascend_operator.engines.profile import DEFAULT_MEMORY_USE
from ascend_operator.engines.values import as_integer
from ascend_operator.facts import chips, footprint, quantization
from ascend_operator.facts.footprint import Weights
from ascend_operator.facts.model import Checkpoint, Shape
from ascend_operator.plan import batches
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

GIB: Final = 2**30
_FEWEST_BITS = 4
_USUAL_BITS = 8
# Another family may have ungated FFNs, or experts in only some layers.
_FLOOR_OF_OTHER_FAMILIES = 0.2
# A checkpoint can hold parts that are not loaded, such as a vision tower.
_FLOOR_OF_CHECKPOINT = 0.9
# Some indexes state the size that 8-bit weights would have at 16 bits.
_OVERSTATED = 1.8
# vLLM schedules the next step while one runs.
_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Bytes:
    """A size that is certainly needed, and the likeliest one."""

    floor: float
    estimate: float


@dataclass(frozen=True)
class Footprint:
    """The memory of one device of a role."""

    weights: Bytes
    # Of one longest request.
    cache: Bytes
    tokens: int
    # What the engine lets itself use.
    budget: float
    # Nothing says how wide the weights are, or how the layers are built.
    guessed: bool


def _plain_bits(dtype: str | None) -> int:
    return 32 if dtype == "float32" else 16


def _named_bits(service: ResolvedService) -> int | None:
    """Given a config.json alone, only its name says that a checkpoint is ModelSlim's."""
    facts = service.facts
    if (
        facts is None
        or facts.has_weights is not None
        or facts.model_slim
        or facts.shape.weight_bits
    ):
        return None
    return quantization.bits_in_name(service.spec.model.uri)


def _bits(service: ResolvedService, shape: Shape, plain: int, unknown: int) -> Weights:
    """The width of each kind of weight, with `unknown` where a quantised one's is not stated."""
    if named := _named_bits(service):
        least = min(named, unknown) if service.quantization else named
        # In a model with experts, only those are narrower than 8 bits.
        others = max(least, unknown) if shape.experts else least
        return Weights(16, others, others, others, least)
    if service.quantization is None:
        return Weights(*[plain] * 5)
    if service.facts and (slim := service.facts.model_slim):
        attention, dense = slim.attention or unknown, slim.feed_forward or unknown
        return Weights(16, attention, attention, dense, slim.experts or unknown)
    bits = shape.weight_bits or unknown
    return Weights(16, bits, bits, bits, shape.expert_bits or bits)


def _prediction_layers(role: ResolvedRole) -> Shape | None:
    """The model's own draft layers, if this role loads them."""
    loads = (
        role.shape.prediction_layers and args.speculation_method(role.speculation or {}) == "mtp"
    )
    return footprint.prediction_layer(role.shape) if loads else None


def loads_experts(service: ResolvedService, role: ResolvedRole) -> bool:
    """Whether the role has any experts: beside an FFN role, attention has the draft layer's."""
    return service.holds_experts(role) or _prediction_layers(role) is not None


def _per_device(role: ResolvedRole, whole: Weights, *, with_ffn: bool) -> float:
    """Of all pipeline stages together."""
    sizes = role.layout
    # vLLM shares experts among all of a stage's ranks, by whole experts or by slices.
    experts = whole.experts / (sizes.data * sizes.tensor * sizes.prefill_context)
    ffn = whole.feed_forward / sizes.tensor + experts
    tables = (
        sizes.tensor
        * sizes.prefill_context
        * max(1, role.fine_grained("lmhead"), role.fine_grained("embedding"))
    )
    attention = (
        whole.embeddings / tables
        + whole.attention / (sizes.tensor * sizes.prefill_context)
        + whole.key_value / min(sizes.tensor, footprint.cache_heads(role.shape))
    )
    return (attention if role.name != "ffn" else 0) + (ffn if with_ffn else 0)


def _counted(
    service: ResolvedService, role: ResolvedRole, count: Weights, stored: int | None
) -> Bytes:
    shape, spec = role.shape, service.spec
    extra_layers = (shape.prediction_layers or 0) / (shape.layers or 1)
    has_fp8 = chips.can(spec.accelerator).fp8
    widened = service.quantization == "fp8" and not has_fp8 and not shape.expert_bits

    def in_bytes(weights: Weights, unknown: int) -> Weights:
        bits = _bits(service, shape, _plain_bits(spec.model.dtype), unknown)
        return weights.times(Weights(*(2 if widened else width / 8 for width in bits)))

    def loaded(unknown: int) -> float:
        held = _per_device(role, in_bytes(count, unknown), with_ffn=service.holds_experts(role))
        return held / role.layout.pipeline

    exact = footprint.is_counted_exactly(shape)
    floor = loaded(_FEWEST_BITS) * (1 if exact else _FLOOR_OF_OTHER_FAMILIES)
    estimate = loaded(_USUAL_BITS)
    if stored:
        on_disk = _bits(service, shape, _plain_bits(shape.dtype), _USUAL_BITS)
        scale = stored / (sum(count.times(on_disk)) / 8 * (1 + extra_layers))
        if not (shape.weight_bits and scale > _OVERSTATED):
            estimate *= scale
            floor = max(min(floor, estimate), estimate * _FLOOR_OF_CHECKPOINT)
    # The last stage loads the draft layers whole, experts included, also beside an FFN role.
    if (drafting := _prediction_layers(role)) and (layers := footprint.count(drafting)):
        own = in_bytes(layers._replace(embeddings=0), _USUAL_BITS)
        estimate += _per_device(role, own, with_ffn=True)
    return Bytes(floor, estimate)


def _draft_bytes(draft: Checkpoint | None) -> float:
    count = footprint.count(draft.shape) if draft else None
    return (draft.weight_bytes if draft else 0) or (2 * sum(count) if count else 0)


def _weights(
    service: ResolvedService, role: ResolvedRole, facts: Checkpoint, count: Weights | None
) -> Bytes | None:
    # With other layers than the checkpoint's, its size says nothing.
    stored = facts.weight_bytes if role.shape.layers == facts.shape.layers else None
    if count:
        found = _counted(service, role, count, stored)
    elif stored and not service.spec.ffn:
        share = stored * 16 / _plain_bits(role.shape.dtype) / role.layout.devices
        found = Bytes(share * _FLOOR_OF_CHECKPOINT, share)
    else:
        return None
    draft = _draft_bytes(service.facts and service.facts.draft) if role.speculation else 0
    offloaded = role.settings.get("--cpu-offload-gb")
    spared = offloaded * GIB if isinstance(offloaded, int | float) else 0
    floor = 0 if role.count("--offload-group-size") else found.floor - spared
    return Bytes(max(0, floor), max(0, found.estimate - spared + draft / role.layout.tensor))


def state_dtypes(service: ResolvedService, role: ResolvedRole) -> tuple[str, str]:
    """The types of a hybrid model's convolution state and of its recurrent state."""

    def chosen(flag: str, otherwise: str) -> str:
        value = str(role.settings.get(flag, "auto"))
        return otherwise if value == "auto" else value

    # vLLM runs a float32 checkpoint in bfloat16.
    own = "float16" if role.shape.dtype == "float16" else "bfloat16"
    convolution = chosen("--mamba-cache-dtype", service.spec.model.dtype or own)
    return convolution, chosen("--mamba-ssm-cache-dtype", role.shape.state_dtype or convolution)


def state_block_size(service: ResolvedService, role: ResolvedRole) -> int | None:
    """The tokens whose keys take as much room as one layer's recurrent state."""
    shape, tensor = role.shape, role.layout.tensor
    keys = shape.latent_rank or footprint.head_size(shape)
    if not (shape.state_size and keys):
        return None
    state_bits = shape.state_size // tensor * _plain_bits(state_dtypes(service, role)[1])
    key_bits = keys * -(-footprint.cache_heads(shape) // tensor) * _cache_bits(service, role)[0]
    return state_bits // key_bits


def _cache_bits(service: ResolvedService, role: ResolvedRole) -> tuple[int, int]:
    """The likeliest width of a cached value, and the least that it can be."""
    kind = str(role.settings.get("--kv-cache-dtype", "auto"))
    plain, slim = _plain_bits(service.spec.model.dtype), service.facts and service.facts.model_slim
    if "16" in kind:
        return 16, 16
    if kind != "auto":
        return (8, 8) if "8" in kind and "turbo" not in kind else (4, 3)
    by_option = role.profile.behaviour.sparse_cache_by_option and role.is_on("enable_sparse_sfa_c8")
    if by_option or (slim and slim.quantised_cache):
        return 8, 8
    return plain, 8 if service.quantization and not slim else plain


def _index_bits(role: ResolvedRole) -> int:
    kind = str(role.key("--attention-config", "indexer_kv_dtype") or "auto")
    if kind.endswith("4"):
        return 4
    by_option = role.profile.behaviour.sparse_cache_by_option and role.is_on("enable_sparse_li_c8")
    return 8 if kind.endswith("8") or by_option else 16


def _state_bytes(service: ResolvedService, role: ResolvedRole) -> float:
    """Each drafted token gets a state of its own, since the draft may be rejected there.

    With prefix caching, one more is kept from the end of the last full block.
    """
    drafts = as_integer((role.speculation or {}).get("num_speculative_tokens")) or 0
    values = footprint.state_values(role.shape, role.layout.tensor) / role.layout.pipeline
    states = max(0, drafts) + (2 if role.settings.get("--enable-prefix-caching", True) else 1)
    return values * states * _plain_bits(state_dtypes(service, role)[1]) / 8


def _cache(service: ResolvedService, role: ResolvedRole, tokens: int) -> Bytes:
    shape, sizes = role.shape, role.layout
    if role.name == "ffn" or role.is_on("sparse_kv_offload_config.enabled"):
        return Bytes(0, 0)
    nominal, fewest = _cache_bits(service, role)
    values = footprint.cached_values(shape, tokens, sizes.tensor)
    sharing = (
        sizes.pipeline * sizes.decode_context * (sizes.tensor if role.is_on("enable_kvpp") else 1)
    )
    certain = 1 if footprint.is_counted_exactly(shape) else _FLOOR_OF_OTHER_FAMILIES
    floor = values * fewest / 8 / sharing / sizes.prefill_context * certain
    if shape.compressed_layers:
        drafts = (shape.prediction_layers or 0) if role.speculation else 0
        in_flight = _STEPS_IN_FLIGHT * batches.limits(role)[0]
        reserved = footprint.compressed_cache_bytes(shape, tokens, in_flight, drafts)
        return Bytes(floor, reserved / sharing)
    draft = service.facts.draft if service.facts and role.speculation else None
    drafting = draft.shape if draft else _prediction_layers(role)
    bits, index_bits = footprint.stored_bits(shape, nominal, _index_bits(role))
    index = footprint.index_values(shape, tokens) * index_bits
    if drafting:
        values += footprint.cached_values(drafting, tokens, sizes.tensor)
        index += footprint.index_values(drafting, tokens) * index_bits
    return Bytes(floor, (values * bits + index) / 8 / sharing + _state_bytes(service, role))


def of(service: ResolvedService, role: ResolvedRole) -> Footprint | None:
    """What one device of a role holds, or None while the model or its size is unknown."""
    facts, pool, shape = service.facts, service.pool, role.shape
    if facts is None:
        return None
    count = footprint.count(shape)
    if (weights := _weights(service, role, facts, count)) is None:
        return None
    tokens = service.spec.max_length(role.name) or shape.longest_request or 0
    share = role.settings.get("--gpu-memory-utilization")
    if not (isinstance(share, int | float) and 0 < share <= 1):
        share = DEFAULT_MEMORY_USE
    if role.name == "ffn" or role.count("--kv-cache-memory-bytes"):
        share = 1
    unstated = service.quantization is not None and not (facts.model_slim or shape.weight_bits)
    return Footprint(
        weights=weights,
        cache=_cache(service, role, tokens),
        tokens=tokens,
        budget=pool.device_memory_gi * GIB * share,
        guessed=not facts.weight_bytes and (unstated or not footprint.is_counted_exactly(shape)),
    )
