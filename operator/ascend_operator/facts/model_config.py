"""Reads a model's shape from config.json, in the spellings that publishers use."""

from ascend_operator.api.base import Object
from ascend_operator.facts import quantization
from ascend_operator.facts.json_reading import as_count, as_list, as_name, as_object
from ascend_operator.facts.model import Shape

_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_OTHER_MODALITIES = (
    *("vision_config", "audio_config", "visual", "vision_tower", "thinker_config"),
    "vision_n_layers",
)
_COUNTS = {
    "layers": ("num_hidden_layers", "n_layer", "n_layers", "num_layers"),
    "hidden": ("hidden_size", "n_embd", "d_model"),
    "vocabulary": ("vocab_size", "padded_vocab_size"),
    "positions": (
        "model_max_length",
        "max_position_embeddings",
        "n_positions",
        "max_seq_len",
        "seq_length",
        "max_sequence_length",
    ),
    "heads": ("num_attention_heads", "n_head", "n_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads", "n_head_kv", "multi_query_group_num"),
    "head_size": ("head_dim",),
    "query_rank": ("q_lora_rank",),
    "latent_rank": ("kv_lora_rank",),
    "rotary_size": ("qk_rope_head_dim",),
    "key_size": ("qk_nope_head_dim",),
    "value_size": ("v_head_dim",),
    "output_rank": ("o_lora_rank",),
    "output_groups": ("o_groups",),
    "index_top_k": ("index_topk",),
    "index_size": ("index_head_dim",),
    "linear_key_heads": ("linear_num_key_heads",),
    "intermediate": ("intermediate_size", "ffn_hidden_size"),
    "experts": ("num_experts", "moe_num_experts", "n_routed_experts", "num_local_experts"),
    "experts_per_token": ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"),
    "expert_intermediate": ("moe_intermediate_size",),
    "expert_hidden": ("moe_latent_size", "routed_expert_hidden_size"),
    "shared_experts": ("n_shared_experts", "num_shared_experts"),
    "shared_intermediate": (
        "shared_expert_intermediate_size",
        "moe_shared_expert_intermediate_size",
    ),
    "leading_dense_layers": ("first_k_dense_replace",),
    "expert_layer_step": (
        "moe_layer_freq",
        "decoder_sparse_step",
        "interleave_moe_layer_step",
        "expert_layer_period",
        "moe_layer_interval",
    ),
    "prediction_layers": ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"),
    "draft_block": ("dspark_block_size",),
}
# Nemotron-H's letters for its layers, each of which does one job.
_LAYER_LETTERS = {"M": "mamba", "*": "attention", "E": "moe", "-": "mlp"}
# Of DeepSeek-V4's layers, those with this compression ratio have an indexer.
_INDEXED_RATIO = 4


def _layer_kinds(text: Object, layers: int | None) -> Object:
    kinds = [
        str(kind) for kind in as_list(text.get("layer_types") or text.get("layers_block_type"))
    ]
    if isinstance(pattern := text.get("hybrid_override_pattern"), str):
        kinds = [_LAYER_LETTERS.get(letter, "") for letter in pattern]
    marked = as_list(text.get("moe_layer_freq"))
    linear = sum("linear" in kind or "mamba" in kind or kind == "conv" for kind in kinds)
    if not kinds and layers:
        if interval := as_count(text.get("full_attention_interval")):
            linear = layers - layers // interval
        elif listed := as_list(as_object(text.get("linear_attn_config")).get("kda_layers")):
            linear = len(listed)
        elif any(key.startswith(("mamba_", "linear_")) for key in text):
            # How many is unknown, so none is assumed to hold a KV cache.
            linear = layers
    window = as_count(text.get("sliding_window")) if text.get("use_sliding_window", True) else None
    sliding = sum("sliding" in kind for kind in kinds) if kinds else layers
    ratios = [ratio for ratio in as_list(text.get("compress_ratios"))[:layers] if as_count(ratio)]
    return {
        "linear_layers": linear or None,
        "ffn_only_layers": kinds.count("moe") + kinds.count("mlp") or None,
        "expert_layers": kinds.count("moe") or sum(map(bool, marked)) or None,
        "window": window,
        "sliding_layers": sliding if window else None,
        "compressed_layers": sum(1 / ratio for ratio in ratios) if ratios else None,
    }


def _recurrent_sizes(text: Object) -> Object:
    """Gated delta nets, Kimi's delta attention and Mamba-2 keep a matrix for each value head."""
    delta = as_object(text.get("linear_attn_config"))

    def stated(*values: object) -> int:
        return next(filter(None, map(as_count, values)), 0)

    heads = stated(*map(text.get, ("linear_num_value_heads", "mamba_num_heads", "mamba_n_heads")))
    value = stated(*map(text.get, ("linear_value_head_dim", "mamba_head_dim", "mamba_d_head")))
    key = stated(*map(text.get, ("linear_key_head_dim", "ssm_state_size", "mamba_d_state")))
    key_heads = stated(*map(text.get, ("linear_num_key_heads", "n_groups", "mamba_n_groups")))
    if delta:
        heads = key_heads = stated(delta.get("num_heads"))
        key = value = stated(delta.get("head_dim"))
    return {
        "linear_keys": as_count(key_heads * key),
        "linear_values": as_count(heads * value),
        "state_size": as_count(heads * value * key),
        "state_dtype": as_name(text.get("mamba_ssm_dtype") or text.get("mamba_ssm_cache_dtype")),
    }


def _index_layers(text: Object, layers: int | None) -> float | None:
    """None where every layer of a sparse model has an indexer, or the model has none."""
    if ratios := as_list(text.get("compress_ratios"))[:layers]:
        return ratios.count(_INDEXED_RATIO) / _INDEXED_RATIO
    if kinds := as_list(text.get("indexer_types")):
        return len(kinds) - kinds.count("shared")
    marked = as_list(as_object(text.get("sparse_attention_config")).get("sparse_attention_freq"))
    named = [kind for kind in as_list(text.get("layer_types")) if kind == "minimax_m3_sparse"]
    return sum(map(bool, marked)) or len(named) or None


def _mentions_experts(text: Object) -> bool:
    parts = (text, *(value for value in text.values() if isinstance(value, dict)))
    keys = [key for part in parts for key, value in part.items() if value]
    names = (*keys, str(text.get("model_type")), str(text.get("architectures")))
    return any("expert" in name.lower() or "moe" in name.lower() for name in names)


def shape_of(config: Object) -> Shape:
    """Only what `config` states is set, so a part of a file can be laid over a whole one."""
    text = config
    for part in _TEXT_PARTS:
        text = text | {k: v for k, v in as_object(text.get(part)).items() if v is not None}
    found: Object = {
        field: next((text[key] for key in keys if as_count(text.get(key))), None)
        for field, keys in _COUNTS.items()
    }
    rope = as_object(text.get("rope_scaling") or text.get("rope_parameters"))
    factor, tied = rope.get("factor"), text.get("tie_word_embeddings")
    found |= {
        "architecture": as_name(next(iter(as_list(config.get("architectures"))), None)),
        "model_type": as_name(config.get("model_type")),
        "text_model_type": as_name(text.get("model_type")),
        "dtype": as_name(text.get("dtype") or text.get("torch_dtype")),
        "remote_code": "AutoConfig" in as_object(config.get("auto_map")) or None,
        "multimodal": any(config.get(key) for key in _OTHER_MODALITIES) or None,
        "tied_embeddings": tied if isinstance(tied, bool) else None,
        "rope_type": as_name(rope.get("rope_type") or rope.get("type")),
        "rope_factor": factor if isinstance(factor, int | float) and 0 < factor < 2**20 else None,
        "ungated": text.get("mlp_hidden_act") == "relu2" or None,
        "mentions_experts": _mentions_experts(text) or None,
        "gated_attention": text.get("attn_output_gate") is True or None,
        "index_layers": _index_layers(text, found["layers"]),
        **_layer_kinds(text, found["layers"]),
        **_recurrent_sizes(text),
        **quantization.shape_fields(text),
    }
    if block_sparse := as_object(text.get("sparse_attention_config")):
        found["index_size"] = as_count(block_sparse.get("sparse_index_dim"))
    if text.get("multi_query") is True and not text.get("new_decoder_architecture"):
        found["kv_heads"] = 1
    return Shape(**{field: value for field, value in found.items() if value is not None})


def overridden(shape: Shape, overrides: Object) -> Shape:
    """As `--hf-overrides` leaves it."""
    changes = shape_of(overrides)
    return shape.model_copy(
        update={name: getattr(changes, name) for name in changes.model_fields_set}
    )
