"""How many weights a model has, and how much KV cache a request takes, from its shape."""

from typing import NamedTuple

from ascend_operator.facts.model import Shape

# Families whose layers are built as `count` assumes. For others it is only a guide.
_COUNTED_FAMILIES = (
    "deepseek_v2",
    "deepseek_v3",
    "deepseek_v4",
    "glm4_moe",
    "glm_moe_dsa",
    "kimi_k2",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
)
# DeepSeek-V4's two compression ratios, and how many rows of its cache one token's state takes.
_LIGHT_RATIO, _HEAVY_RATIO = 4, 128
_LIGHT_STATE_ROWS, _HEAVY_STATE_ROWS = 16, 4
# An 8-bit cache of sparse attention has a float32 scale for this many values of the latent.
_LATENT_TILE = 128


class Weights(NamedTuple):
    """A number for each kind of weight: a count, bits or bytes."""

    embeddings: float
    # Split among tensor ranks.
    attention: float
    # Split only as far as there are KV heads; low-rank projections count as one head.
    key_value: float
    # Dense layers and shared experts.
    feed_forward: float
    experts: float

    def times(self, other: "Weights") -> "Weights":
        return Weights(*(a * b for a, b in zip(self, other, strict=True)))


def is_counted_exactly(shape: Shape) -> bool:
    """Whether the model is of a family whose layers `count` knows."""
    family = shape.text_model_type or ""
    return family == "llama" or family.startswith(_COUNTED_FAMILIES)


def cache_heads(shape: Shape) -> int:
    """The heads among which the KV cache can be split."""
    return 1 if shape.latent_attention else shape.kv_heads or shape.heads or 1


def head_size(shape: Shape) -> int:
    """The width of one attention head."""
    return shape.head_size or (shape.hidden or 0) // (shape.heads or 1)


def _attention(shape: Shape, hidden: int, heads: int) -> tuple[int, int]:
    size, query_rank = head_size(shape), shape.query_rank or 0
    if shape.latent_rank:
        rotary, key, value = shape.rotary_size or 0, shape.key_size or 0, shape.value_size or 0
        queries = (query_rank or hidden) * (key + rotary)
        split = heads * (queries + shape.latent_rank * (key + value) + value * hidden)
        return split, hidden * (query_rank + shape.latent_rank + rotary)
    if shape.compressed_layers:
        output = (shape.output_rank or 0) * (heads * size + (shape.output_groups or 1) * hidden)
        return query_rank * heads * size + output, hidden * (query_rank + size)
    matrices = 3 if shape.gated_attention else 2
    return matrices * hidden * heads * size, 2 * hidden * cache_heads(shape) * size


def count(shape: Shape) -> Weights | None:
    """The language model's weights, without prediction layers. None if too little is stated."""
    layers, hidden, heads = shape.layers, shape.hidden, shape.heads
    expert = shape.expert_intermediate or shape.intermediate
    if not (layers and hidden and heads and expert) or not (shape.experts or shape.dense):
        return None
    sparse = 0
    if shape.experts:
        after_dense = max(0, layers - (shape.leading_dense_layers or 0))
        sparse = shape.expert_layers or after_dense // (shape.expert_layer_step or 1)
    dense = max(0, (shape.ffn_only_layers or layers) - sparse)
    # A recurrent layer projects to queries, keys, values and a gate, and back from the values.
    recurrent_width = 2 * (shape.linear_keys or 0) + 3 * (shape.linear_values or 0)
    recurrent = (shape.linear_layers or 0) if recurrent_width else 0
    attending = max(0, layers - (shape.ffn_only_layers or 0) - recurrent)
    shared = shape.shared_intermediate or (shape.shared_experts or 0) * expert
    split, key_value = _attention(shape, hidden, heads)
    matrices = 2 if shape.ungated else 3
    return Weights(
        embeddings=(shape.vocabulary or 0) * hidden * (2 if shape.tied_embeddings is False else 1),
        attention=attending * split + recurrent * hidden * recurrent_width,
        key_value=attending * key_value,
        feed_forward=matrices * hidden * (dense * (shape.intermediate or 0) + sparse * shared),
        experts=matrices * (shape.expert_hidden or hidden) * sparse * (shape.experts or 0) * expert,
    )


def prediction_layer(shape: Shape) -> Shape:
    """A model of only the layers for multi-token prediction, which are built like its last."""
    plain = dict.fromkeys(
        ("leading_dense_layers", "expert_layers", "expert_layer_step", "ffn_only_layers")
    )
    attention = dict.fromkeys(("linear_layers", "sliding_layers", "index_layers"))
    return shape.model_copy(update=plain | attention | {"layers": shape.prediction_layers})


def cached_values(shape: Shape, tokens: int, tensor: int) -> float:
    """The values that one tensor rank caches for a request, over all layers."""
    sliding = shape.sliding_layers or 0
    if shape.compressed_layers:
        recent = sliding * min(tokens, shape.window or 0)
        return (tokens * shape.compressed_layers + recent) * head_size(shape)
    without_cache = (shape.linear_layers or 0) + (shape.ffn_only_layers or 0)
    full = max(0, (shape.layers or 0) - without_cache - sliding)
    positions = full * tokens + sliding * min(tokens, shape.window or tokens)
    if shape.latent_rank:
        return positions * (shape.latent_rank + (shape.rotary_size or 0))
    return positions * 2 * -(-cache_heads(shape) // tensor) * head_size(shape)


def compressed_cache_bytes(shape: Shape, tokens: int, in_flight: int, draft_layers: int) -> float:
    """What vllm-ascend reserves on each rank for one request to DeepSeek-V4, on an A2 or A3.

    All its caches draw on one pool, whose rows span every indexed layer and every draft layer.
    The compressors' float32 states and the windows stay there for all the tokens in flight.
    """
    indexed = round((shape.index_layers or 0) * _LIGHT_RATIO)
    windows = -(-((shape.layers or 0) + draft_layers) // max(indexed, 1))
    rows = tokens / _LIGHT_RATIO + tokens / _HEAVY_RATIO
    for rows_per_token, kept in (
        (windows, shape.window or 0),
        (_LIGHT_STATE_ROWS, 2 * _LIGHT_RATIO),
        (_HEAVY_STATE_ROWS, _HEAVY_RATIO),
    ):
        rows += rows_per_token * min(tokens, in_flight + kept)
    # A row has room for 16-bit keys, and for int8 index keys with their 16-bit scale.
    return rows * (indexed + draft_layers) * (2 * head_size(shape) + (shape.index_size or 0) + 2)


def index_values(shape: Shape, tokens: int) -> float:
    """The index keys that each rank caches for a request, where attention is sparse."""
    every_layer = shape.layers if shape.sparse_attention else 0
    return tokens * (shape.index_layers or every_layer or 0) * (shape.index_size or 0)


def stored_bits(shape: Shape, cache: int, index: int) -> tuple[float, float]:
    """The mean room of a cached value and of an index key's, given their nominal widths."""
    latent, rotary, size = shape.latent_rank, shape.rotary_size or 0, shape.index_size
    if not size:
        return cache, index
    if not latent:
        # MiniMax-M3 keeps its index in the type of its cache.
        return cache, cache
    # The rotary key keeps 16 bits, and each index key has a float16 scale.
    packed = (8 * latent + 32 * latent / _LATENT_TILE + 16 * rotary) / (latent + rotary)
    return packed if cache == 8 else cache, index + 16 / size if index == 8 else index


def state_values(shape: Shape, tensor: int) -> float:
    """The recurrent state that one tensor rank keeps for a request of any length."""
    return (shape.linear_layers or 0) * (shape.state_size or 0) / tensor
