"""A config.json for each model that a case or an example names, built from its published sizes."""

import json
from pathlib import Path


def _decoder(
    architecture, model_type, layers, hidden, heads, kv_heads, width, vocabulary, positions
):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "torch_dtype": "bfloat16",
        "hidden_act": "silu",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        **({"intermediate_size": width} if width else {}),
        "vocab_size": vocabulary,
        "max_position_embeddings": positions,
        "tie_word_embeddings": False,
    }


def _qwen3(layers, hidden, heads, width):
    sizes = (layers, hidden, heads, 8, width, 151936, 40960)
    return _decoder("Qwen3ForCausalLM", "qwen3", *sizes) | {"head_dim": 128}


def _qwen3_moe(layers, hidden, heads, expert_width):
    sizes = (layers, hidden, heads, 4, 3 * hidden, 151936, 40960)
    return _decoder("Qwen3MoeForCausalLM", "qwen3_moe", *sizes) | {
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": expert_width,
    }


def _latent(*, query_rank, experts, shared, expert_width, dense_layers, key=128, value=128):
    return {
        "q_lora_rank": query_rank,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": key,
        "v_head_dim": value,
        "n_routed_experts": experts,
        "n_shared_experts": shared,
        "num_experts_per_tok": 8 if experts > 64 else 6,
        "moe_intermediate_size": expert_width,
        "first_k_dense_replace": dense_layers,
    }


def _with_vision(architecture, model_type, text, text_type, **more):
    text = {key: value for key, value in text.items() if key != "architectures"}
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "tie_word_embeddings": False,
        "text_config": text | {"model_type": text_type, "max_position_embeddings": 262144} | more,
        "vision_config": {"hidden_size": 1152},
    }


def _qwen3_vl(text):
    return _with_vision(
        "Qwen3VLMoeForConditionalGeneration", "qwen3_vl_moe", text, "qwen3_vl_moe_text"
    )


def _without(config, key):
    return {name: value for name, value in config.items() if name != key}


def _qwen3_5(text, *, kv_heads, value_heads):
    moe = "num_experts" in text
    return _with_vision(
        f"Qwen3_5{'Moe' if moe else ''}ForConditionalGeneration",
        "qwen3_5_moe" if moe else "qwen3_5",
        text,
        "qwen3_5_moe_text" if moe else "qwen3_5_text",
        head_dim=256,
        num_key_value_heads=kv_heads,
        vocab_size=248320,
        layer_types=[*["linear_attention"] * 3, "full_attention"]
        * (text["num_hidden_layers"] // 4),
        linear_num_key_heads=16,
        linear_num_value_heads=value_heads,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        mamba_ssm_dtype="float32",
        attn_output_gate=True,
        mtp_num_hidden_layers=1,
    )


def _qwen3_5_moe(layers, hidden, heads, width, *, experts, value_heads):
    text = _without(_qwen3_moe(layers, hidden, heads, width), "intermediate_size")
    text |= {"num_experts": experts, "shared_expert_intermediate_size": width}
    return _qwen3_5(text, kv_heads=2, value_heads=value_heads)


_QWEN3_5_397B = _qwen3_5_moe(60, 4096, 32, 1024, experts=512, value_heads=64)
_QWEN3_5_397B["text_config"]["num_experts_per_tok"] = 10
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_DEEPSEEK_V3 = {
    **_decoder("DeepseekV3ForCausalLM", "deepseek_v3", 61, 7168, 128, 128, 18432, 129280, 163840),
    **_latent(query_rank=1536, experts=256, shared=1, expert_width=2048, dense_layers=3),
    "num_nextn_predict_layers": 1,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
}
_DEEPSEEK_V4 = {
    **_decoder("DeepseekV4ForCausalLM", "deepseek_v4", 43, 4096, 64, 1, None, 129280, 1048576),
    **_INDEXER,
    "index_topk": 512,
    "head_dim": 512,
    "q_lora_rank": 1024,
    "qk_rope_head_dim": 64,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 2048,
    "num_nextn_predict_layers": 1,
    "sliding_window": 128,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
}
_DEEPSEEK_V3_2 = {
    **_DEEPSEEK_V3,
    **_INDEXER,
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
}
_GLM_5 = {
    **_decoder("GlmMoeDsaForCausalLM", "glm_moe_dsa", 78, 6144, 64, 64, 12288, 154880, 202752),
    **_latent(
        query_rank=2048,
        experts=256,
        shared=1,
        expert_width=2048,
        dense_layers=3,
        key=192,
        value=256,
    ),
    **_INDEXER,
    "index_n_heads": 32,
    "num_nextn_predict_layers": 1,
}
_GLM_5_2 = _GLM_5 | {
    "max_position_embeddings": 1048576,
    "indexer_types": ["full", "full", *["full", "shared", "shared", "shared"] * 19],
}
_KIMI_TEXT = {
    **_decoder("DeepseekV3ForCausalLM", "kimi_k2", 61, 7168, 64, 64, 18432, 163840, 262144),
    **_latent(query_rank=1536, experts=384, shared=1, expert_width=2048, dense_layers=1),
}
_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {
        "all": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32},
        }
    },
}


def _kimi(**more):
    return _with_vision(
        "KimiK25ForConditionalGeneration", "kimi_k25", _KIMI_TEXT, "kimi_k2", **more
    )


SHAPES = {
    "DeepSeek-R1": _DEEPSEEK_V3 | {"quantization_config": _FP8},
    "DeepSeek-R1-W8A8": _DEEPSEEK_V3,
    "DeepSeek-V2-Lite": {
        **_decoder("DeepseekV2ForCausalLM", "deepseek_v2", 27, 2048, 16, 16, 10944, 102400, 163840),
        **_latent(query_rank=None, experts=64, shared=2, expert_width=1408, dense_layers=1),
    },
    "DeepSeek-V3.2": _DEEPSEEK_V3_2 | {"quantization_config": _FP8},
    "DeepSeek-V3.2-W8A8": _DEEPSEEK_V3_2,
    "DeepSeek-V4-Flash": _DEEPSEEK_V4 | {"quantization_config": _FP8, "expert_dtype": "fp4"},
    "DeepSeek-V4-Flash-W8A8": _DEEPSEEK_V4,
    # An assumption: the first release's sizes, with the DSpark block that the tutorial describes.
    "DeepSeek-V4-Flash-0731-W8A8": _DEEPSEEK_V4
    | {"dspark_block_size": 5, "dspark_target_layer_ids": [40, 41, 42]},
    "GLM-5": _GLM_5,
    "GLM-5.2": _GLM_5_2,
    "GLM-5.2-W4A8C8": _GLM_5_2,
    "GLM-5.2-W8A8C8": _GLM_5_2,
    "Kimi-K2.5": _kimi(
        quantization_config=_INT4
        | {"ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"]}
    ),
    "Kimi-K2.5-W4A8": _kimi(),
    # An assumption: one layer of the target's width, as EAGLE-3 drafts have.
    "kimi-k2.5-eagle3": _decoder(
        "LlamaForCausalLMEagle3", "llama", 1, 7168, 64, 64, 12288, 163840, 262144
    ),
    "Meta-Llama-3.1-70B": {
        **_decoder("LlamaForCausalLM", "llama", 80, 8192, 64, 8, 28672, 128256, 131072),
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    # An assumption: a few layers of the target's width.
    "MiniMax-M3-DSpark": _decoder(
        "Qwen3DSparkModel", "qwen3", 4, 6144, 64, 4, 12288, 200064, 262144
    )
    | {"head_dim": 128, "block_size": 7, "markov_rank": 256, "target_layer_ids": [1, 29, 57]},
    "MiniMax-M3-W8A8": _with_vision(
        "MiniMaxM3SparseForConditionalGeneration",
        "minimax_m3_vl",
        _decoder(None, None, 60, 6144, 64, 4, 3072, 200064, 524288)
        | {
            "head_dim": 128,
            "dense_intermediate_size": 12288,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
            "n_shared_experts": 1,
            "moe_layer_freq": [0] * 3 + [1] * 57,
            "sparse_attention_config": {
                "sparse_index_dim": 128,
                "sparse_attention_freq": [0] * 3 + [1] * 57,
            },
        },
        "minimax_m3_vl_text",
    ),
    "Mixtral-8x7B-v0.1": {
        **_decoder("MixtralForCausalLM", "mixtral", 32, 4096, 32, 8, 14336, 32000, 32768),
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "Nemotron-3-Super-120B-A12B": {
        **_decoder("NemotronHForCausalLM", "nemotron_h", 88, 4096, 32, 2, 2688, 131072, 262144),
        # The published numbers of each kind of layer, in another order.
        "hybrid_override_pattern": "MEMEMEMEM*E" * 8,
        "head_dim": 128,
        "mlp_hidden_act": "relu2",
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
        "moe_intermediate_size": 2688,
        "moe_latent_size": 1024,
        "moe_shared_expert_intermediate_size": 5376,
    },
    "Qwen2.5-VL-7B-Instruct": {
        **_decoder(
            "Qwen2_5_VLForConditionalGeneration",
            "qwen2_5_vl",
            28,
            3584,
            28,
            4,
            18944,
            152064,
            128000,
        ),
        "vision_config": {"hidden_size": 1280},
    },
    "Qwen3-8B": _qwen3(36, 4096, 32, 12288),
    "Qwen3-32B": _qwen3(64, 5120, 64, 25600),
    "Qwen3-32B-W4A16": _qwen3(64, 5120, 64, 25600) | {"quantization_config": _INT4},
    "Qwen3-32B-W8A8C8": _qwen3(64, 5120, 64, 25600)
    | {"quantization_config": {"model_quant_type": "W8A8", "kv_cache_type": "C8"}},
    "Qwen3-Embedding-8B": _qwen3(36, 4096, 32, 12288) | {"vocab_size": 151665},
    "Qwen3-235B-A22B-FP8": _qwen3_moe(94, 4096, 64, 1536) | {"quantization_config": _FP8},
    "Qwen3-30B-A3B": _qwen3_moe(48, 2048, 32, 768),
    "Qwen3-235B-A22B": _qwen3_moe(94, 4096, 64, 1536),
    "Qwen3-235B-A22B-W8A8": _qwen3_moe(94, 4096, 64, 1536),
    "Qwen3-VL-30B-A3B-Instruct": _qwen3_vl(_qwen3_moe(48, 2048, 32, 768)),
    "Qwen3-VL-235B-A22B-Instruct": _qwen3_vl(_qwen3_moe(94, 4096, 64, 1536)),
    "Qwen3.5-27B-W8A8": _qwen3_5(_qwen3(64, 5120, 24, 17408), kv_heads=4, value_heads=48),
    "Qwen3.5-35B-A3B": _qwen3_5_moe(40, 2048, 16, 512, experts=256, value_heads=32),
    "Qwen3.5-397B-A17B-W4A8": _QWEN3_5_397B,
    "Qwen3.5-397B-A17B-W8A8": _QWEN3_5_397B,
}


def name_in(uri):
    return uri.rpartition("/")[2]


def write(name, parent):
    """A model folder with nothing but its config.json."""
    folder = Path(parent, name)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SHAPES[name]))
    return folder


def write_all(parent):
    for name in SHAPES:
        write(name, parent)
