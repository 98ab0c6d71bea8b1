"""Reads a model's shape from config.json, in the spellings that publishers use."""

from typing import Any

from ascend_operator.api.base import Object
from ascend_operator.facts.model import Shape

_LONGEST_NAME = 80
_LARGEST = 2**31
_TEXT_PARTS = ("thinker_config", "text_config", "llm_config", "language_config")
_OTHER_MODALITIES = ("vision_config", "audio_config", "visual", "vision_tower", "thinker_config")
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
    "expert_intermediate": ("moe_intermediate_size",),
    "shared_experts": ("n_shared_experts", "num_shared_experts"),
    "shared_intermediate": ("shared_expert_intermediate_size",),
    "leading_dense_layers": ("first_k_dense_replace",),
    "expert_layer_step": ("moe_layer_freq", "decoder_sparse_step"),
    "prediction_layers": ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_modules"),
}
_FLOAT_BITS = {"fp8": 8, "mxfp8": 8, "modelopt_mxfp8": 8, "mxfp4": 4, "fp4": 4}


def _count(value: Any) -> int | None:
    return value if type(value) is int and 0 < value < _LARGEST else None


def _name(value: Any) -> str | None:
    plain = isinstance(value, str) and value.isascii() and value.isprintable()
    return value[:_LONGEST_NAME] or None if plain else None


def _object(value: Any) -> Object:
    return value if isinstance(value, dict) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _layer_kinds(text: Object, layers: int | None) -> Object:
    kinds = [str(kind) for kind in _list(text.get("layer_types") or text.get("layers_block_type"))]
    linear = sum("linear" in kind or "mamba" in kind or kind == "conv" for kind in kinds)
    if not kinds and layers:
        if interval := _count(text.get("full_attention_interval")):
            linear = layers - layers // interval
        elif listed := _list(_object(text.get("linear_attn_config")).get("kda_layers")):
            linear = len(listed)
        elif any(key.startswith(("mamba_", "linear_", "hybrid_override")) for key in text):
            # How many is unknown, so none is assumed to hold a KV cache.
            linear = layers
    window = _count(text.get("sliding_window")) if text.get("use_sliding_window", True) else None
    sliding = sum("sliding" in kind for kind in kinds) if kinds else layers
    ratios = [ratio for ratio in _list(text.get("compress_ratios"))[:layers] if _count(ratio)]
    return {
        "linear_layers": linear or None,
        "window": window,
        "sliding_layers": sliding if window else None,
        "compressed_layers": sum(1 / ratio for ratio in ratios) if ratios else None,
    }


def _quantization(text: Object) -> Object:
    given = _object(text.get("quantization_config"))
    if not given:
        return {}
    # vllm-ascend claims a block that names no method.
    method = (_name(given.get("quant_method")) or "ascend").lower()
    groups = _object(given.get("config_groups")).values()
    stated = [_object(_object(group).get("weights")).get("num_bits") for group in groups]
    bits = [count for value in (*stated, given.get("bits")) if (count := _count(value))]
    return {
        "quantization": method,
        "weight_bits": min(bits, default=_FLOAT_BITS.get(method)),
        "expert_bits": _FLOAT_BITS.get(str(text.get("expert_dtype"))),
        "block_scales": bool(given.get("weight_block_size")) or None,
    }


def _mentions_experts(text: Object) -> bool:
    parts = (text, *(value for value in text.values() if isinstance(value, dict)))
    keys = [key for part in parts for key, value in part.items() if value]
    names = (*keys, str(text.get("model_type")), str(text.get("architectures")))
    return any("expert" in name.lower() or "moe" in name.lower() for name in names)


def shape_of(config: Object) -> Shape:
    """Only what `config` states is set, so a part of a file can be laid over a whole one."""
    text = config
    for part in _TEXT_PARTS:
        text = text | {k: v for k, v in _object(text.get(part)).items() if v is not None}
    found: Object = {
        field: next((text[key] for key in keys if _count(text.get(key))), None)
        for field, keys in _COUNTS.items()
    }
    rope = _object(text.get("rope_scaling") or text.get("rope_parameters"))
    factor, tied = rope.get("factor"), text.get("tie_word_embeddings")
    found |= {
        "architecture": _name(next(iter(_list(config.get("architectures"))), None)),
        "model_type": _name(config.get("model_type")),
        "text_model_type": _name(text.get("model_type")),
        "dtype": _name(text.get("dtype") or text.get("torch_dtype")),
        "remote_code": "AutoConfig" in _object(config.get("auto_map")) or None,
        "multimodal": any(config.get(key) for key in _OTHER_MODALITIES) or None,
        "tied_embeddings": tied if isinstance(tied, bool) else None,
        "rope_type": _name(rope.get("rope_type") or rope.get("type")),
        "rope_factor": factor if isinstance(factor, int | float) and 0 < factor < 2**20 else None,
        "mentions_experts": _mentions_experts(text) or None,
        **_layer_kinds(text, found["layers"]),
        **_quantization(text),
    }
    if text.get("multi_query") is True and not text.get("new_decoder_architecture"):
        found["kv_heads"] = 1
    return Shape(**{field: value for field, value in found.items() if value is not None})


def overridden(shape: Shape, overrides: Object) -> Shape:
    """As `--hf-overrides` leaves it."""
    changes = shape_of(overrides)
    return shape.model_copy(
        update={name: getattr(changes, name) for name in changes.model_fields_set}
    )
