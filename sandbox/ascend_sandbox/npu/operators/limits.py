"""The data types and empty inputs that kernels refuse, from their definitions and tiling code.

The sources are CANN's ops-transformer, vllm-ascend's `csrc` and, for the quantising operators,
torch-npu's documentation. Limits on widths are left out, since the tests' models are narrower.
"""

from typing import Final

import torch

_HALVES = (torch.float16, torch.bfloat16)
_FLOATS = (*_HALVES, torch.float32)
# The kernels take only 16 bits. float32 lets tests compare with transformers closely.
_HALVES_OR_TESTS = _FLOATS
_INT8, _INT32, _INT64, _FLOAT32 = (torch.int8,), (torch.int32,), (torch.int64,), (torch.float32,)
_ATTENTION = {"query": _HALVES_OR_TESTS, "key": _HALVES_OR_TESTS, "block_table": _INT32}
_INT8_ATTENTION = {"query": _HALVES, "key": _INT8, "sparse_indices": _INT32, "block_table": _INT32}
_GROUPED_SWIGLU = {"x": _INT8, "x_scale": _FLOAT32, "group_list": _INT64}
_MC2 = {"expert_ids": _INT32, "x_active_mask": (torch.bool,)}
_PICKING = _ATTENTION | {"actual_seq_lengths_query": _INT32}
_STEP = {"cu_seqlens_q": _INT32, "metadata": _INT32}
_LORA_SHRINK = {"x": _HALVES_OR_TESTS, "y": _FLOAT32}
_LORA_EXPAND = {"x": _FLOAT32, "y": _HALVES_OR_TESTS}

DATA_TYPES: Final[dict[str, dict[str, tuple[torch.dtype, ...]]]] = {
    "bgmv_expand": _LORA_EXPAND | {"indices": _INT64},
    "bgmv_shrink": _LORA_SHRINK | {"indices": _INT64},
    "compressor": {"x": _HALVES, "wkv": _HALVES, "cu_seqlens": _INT32, "start_pos": _INT32}
    | dict.fromkeys(("state_cache", "ape", "norm_weight", "rope_cos"), _FLOAT32),
    "moe_gating_top_k_hash": {"x": _FLOATS, "input_ids": _INT32 + _INT64},
    "npu_hc_pre_v2": {"x": (torch.bfloat16,), "hc_fn": _FLOAT32},
    "sgmv_expand": _LORA_EXPAND | {"lora_indices": _INT64},
    "sgmv_shrink": _LORA_SHRINK | {"lora_indices": _INT64},
    "dispatch_ffn_combine": {
        "x": _HALVES_OR_TESTS,
        "expert_idx": _INT32,
        "probs": _FLOAT32,
        "x_active_mask": (torch.bool,),
        "expert_token_nums": _INT32,
    },
    "grouped_matmul_swiglu_quant_v2": _GROUPED_SWIGLU,
    "grouped_matmul_swiglu_quant_weight_nz": _GROUPED_SWIGLU,
    "grouped_matmul_swiglu_quant_weight_nz_tensor_list": _GROUPED_SWIGLU,
    "generic_block_sparse_attention": {
        "q": _HALVES_OR_TESTS,
        "sparse_block_idx": _INT32,
        "sparse_block_count": _INT32,
        "cu_seqlens_q": _INT64,
        "seqused_kv": _INT32,
        "block_table": _INT32,
    },
    "msa_index_score": {
        "query": _HALVES_OR_TESTS,
        "atten_mask": _INT8,
        **dict.fromkeys(("start_loc", "block_table", "actual_seq_qlen", "actual_seq_klen"), _INT32),
    },
    "npu_add_rms_norm_bias": {"x1": _FLOATS, "x2": _FLOATS, "gamma": _FLOATS},
    "npu_dequant_swiglu_quant": {
        "x": (*_HALVES, torch.int32),
        "weight_scale": _FLOAT32,
        "activation_scale": _FLOAT32,
    },
    "npu_dynamic_block_quant": {"x": _HALVES},
    "npu_dynamic_quant": {"input": _HALVES},
    "npu_fused_infer_attention_score": _ATTENTION,
    "npu_fused_infer_attention_score_v2": _ATTENTION,
    "npu_fusion_attention": {"query": _FLOATS, "key": _FLOATS, "value": _FLOATS},
    "npu_grouped_matmul": {"group_list": _INT64},
    "npu_interleave_rope": {"x": _HALVES_OR_TESTS},
    "npu_lightning_indexer": _PICKING | {"actual_seq_lengths_key": _INT32},
    "npu_kv_quant_sparse_flash_attention": _INT8_ATTENTION,
    "npu_kv_quant_sparse_flash_attention_vllm": _INT8_ATTENTION,
    "npu_mla_prolog_v3": {
        "weight_uk": (torch.bfloat16,),
        "cache_index": _INT64,
        "dequant_scale_x": _FLOAT32,
        "dequant_scale_w_dq": _FLOAT32,
    },
    "npu_moe_distribute_combine_v2": _MC2
    | {"expand_x": _HALVES_OR_TESTS, "ep_send_counts": _INT32, "expert_scales": _FLOAT32},
    "npu_moe_distribute_dispatch_v2": _MC2 | {"x": _HALVES_OR_TESTS},
    "npu_moe_gating_top_k": {"x": _FLOATS},
    "npu_moe_init_routing_v2": {"x": _FLOATS + _INT8, "expert_idx": _INT32, "scale": _FLOAT32},
    "npu_moe_token_permute": {"tokens": _FLOATS + _INT8, "indices": _INT32 + _INT64},
    "npu_moe_token_unpermute": {"permuted_tokens": _FLOATS, "sorted_indices": _INT32},
    "npu_mrope": {"positions": _INT64, "query": _FLOATS},
    "npu_quant_lightning_indexer": {
        "query": _INT8,
        "key": _INT8,
        **dict.fromkeys(("weights", "query_dequant_scale", "key_dequant_scale"), (torch.float16,)),
    },
    "npu_quant_matmul": {"pertoken_scale": _FLOAT32},
    "npu_sparse_flash_attention": _PICKING
    | {"sparse_indices": _INT32, "actual_seq_lengths_kv": _INT32},
    "npu_quant_lightning_indexer_v2": _STEP
    | {"query": _INT8, "key": _INT8, "block_table": _INT32, "seqused_k": _INT32}
    | dict.fromkeys(("weights", "query_dequant_scale", "key_dequant_scale"), (torch.float16,)),
    "npu_rms_norm_dynamic_quant": {"x": _HALVES, "gamma": _HALVES},
    "npu_sparse_attn_sharedkv": _STEP
    | {"q": _HALVES, "ori_kv": _HALVES, "cmp_kv": _HALVES, "sinks": _FLOAT32, "seqused_kv": _INT32},
    "transpose_kv_cache_by_block": {"blockIDs": _INT64},
}

# The argument of each that must not be empty.
NOT_EMPTY: Final = {
    "npu_add_rms_norm_bias": "x1",
    "npu_interleave_rope": "x",
    "npu_sparse_flash_attention": "query",
}
