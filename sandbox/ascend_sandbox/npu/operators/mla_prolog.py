"""MLAPO: MLA's projections, norms, rotation and cache write for decode, as one W8A8 operator."""

import torch
from torch import Tensor

from ascend_sandbox.npu.operators.basic import npu_rms_norm
from ascend_sandbox.npu.operators.int8_caches import packed_rows
from ascend_sandbox.npu.operators.kv_cache import write_rows
from ascend_sandbox.npu.operators.quantised import int_product, quantise_rows, scaled
from ascend_sandbox.npu.operators.registry import models, require
from ascend_sandbox.npu.operators.rotary import npu_interleave_rope

_ALL_WEIGHTS_QUANTISED = 2
# How the cache is quantised, whether the rotary key joins the latent, and whether the scales do.
_PLAIN_CACHES, _ONE_INT8_CACHE = (0, 0, 0), (3, 1, 1)


@models("npu")
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Tensor,
    kr_cache: Tensor,
    cache_index: Tensor,
    dequant_scale_x: Tensor,
    dequant_scale_w_dq: Tensor,
    dequant_scale_w_uq_qr: Tensor,
    dequant_scale_w_dkv_kr: Tensor,
    rmsnorm_epsilon_cq: float,
    rmsnorm_epsilon_ckv: float,
    weight_quant_mode: int,
    query_norm_flag: bool,
    kv_cache_quant_mode: int,
    ckvkr_repo_mode: int,
    quant_scale_repo_mode: int,
    tile_size: int,
    k_nope_clip_alpha: Tensor | None,
) -> tuple[Tensor, ...]:
    """Store each token's latent and rotary key, and return the two parts of its query.

    With `query_norm_flag`, the query's own latent follows, in int8, for an indexer.
    """
    layout = kv_cache_quant_mode, ckvkr_repo_mode, quant_scale_repo_mode
    require("the cache's modes", layout, _PLAIN_CACHES, _ONE_INT8_CACHE)
    require("clipping", k_nope_clip_alpha is not None and bool(k_nope_clip_alpha != 1), False)
    require("weight_quant_mode", weight_quant_mode, _ALL_WEIGHTS_QUANTISED)
    dtype, (heads, unrotated, _) = weight_uk.dtype, weight_uk.shape
    cos, sin = rope_cos.unsqueeze(1), rope_sin.unsqueeze(1)
    kv = scaled(int_product(token_x, weight_dkv_kr), dequant_scale_w_dkv_kr, dequant_scale_x)
    kv, rank = kv.to(dtype).unsqueeze(1), len(rmsnorm_gamma_ckv)
    normed = npu_rms_norm(kv[..., :rank], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0]
    rotated = npu_interleave_rope(kv[..., rank:], cos, sin)
    if layout == _ONE_INT8_CACHE:
        write_rows(kv_cache, cache_index, packed_rows(normed, rotated, tile_size))
    else:
        write_rows(kv_cache, cache_index, normed)
        write_rows(kr_cache, cache_index, rotated)
    latent = scaled(int_product(token_x, weight_dq), dequant_scale_w_dq, dequant_scale_x)
    latent, scale = quantise_rows(npu_rms_norm(latent, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0])
    query = scaled(int_product(latent, weight_uq_qr), dequant_scale_w_uq_qr, scale)
    query = query.to(dtype).unflatten(1, (heads, -1))
    absorbed = torch.einsum("thp,hpl->thl", query[..., :unrotated], weight_uk).contiguous()
    rotary = npu_interleave_rope(query[..., unrotated:], cos, sin)
    if query_norm_flag:
        return absorbed, rotary, torch.empty(0), latent, scale.unsqueeze(1)
    return absorbed, rotary, *(torch.empty(0) for _ in range(3))
