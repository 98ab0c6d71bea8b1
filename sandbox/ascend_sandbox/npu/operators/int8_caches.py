"""Sparse attention over int8 caches: `--kv-cache-dtype=int8` and `indexer_kv_dtype=int8`.

A row of the main cache is bytes: the int8 latent, the rotary key in the query's type, and a
float32 scale for each tile of the latent.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ascend_sandbox.npu.operators import quantised, sparse_attention
from ascend_sandbox.npu.operators.kv_cache import read_rows
from ascend_sandbox.npu.operators.registry import check, models, require
from ascend_sandbox.npu.operators.sparse_attention import Request

_CAUSAL = 3
_ABSORBED_MLA = 2
_BY_TOKEN_AND_HEAD = 0
_BY_TILE = 2
_SCALES_IN_ROW = 1
_TILE = 128
# The indexer's products pass through float16, and are divided by this so that they fit.
_PRODUCT_DIVISOR = 1024


@models("npu")
def npu_dynamic_block_quant(x: Tensor, col_block_size: int) -> tuple[Tensor, Tensor]:
    """Quantise each tile of a row by its own scale."""
    require("col_block_size", col_block_size, _TILE)
    require("the width of a last, partial tile", x.shape[-1] % _TILE, 0)
    integers, scales = quantised.quantise_rows(x.unflatten(-1, (-1, _TILE)))
    return integers.flatten(-2), scales


def packed_rows(latent: Tensor, rotary: Tensor, tile_size: int) -> Tensor:
    """Lay out rows of the main cache."""
    integers, scales = npu_dynamic_block_quant(latent, tile_size)
    parts = integers, rotary, scales
    return torch.cat([part.contiguous().view(torch.int8) for part in parts], dim=-1)


@models("npu")
def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> Tensor:
    """Pick keys as `npu_lightning_indexer` does, with a scale for each query head and each key."""
    require("layouts", (layout_query, layout_key), ("TND", "PA_BSND"))
    require("sparse_mode", sparse_mode, _CAUSAL)
    require("query_quant_mode", query_quant_mode, _BY_TOKEN_AND_HEAD)
    require("key_quant_mode", key_quant_mode, _BY_TOKEN_AND_HEAD)
    check(key_dequant_scale.shape == key.shape[:3], "takes one scale for each key")

    def score(request: Request) -> Tensor:
        keys, by_key = (
            read_rows(cache, block_table[request.number], 0, request.keys)[:, 0].float()
            for cache in (key, key_dequant_scale)
        )
        by_head = ((query[request.rows].float() @ keys.T).relu() / _PRODUCT_DIVISOR).half()
        shares = weights[request.rows] * query_dequant_scale[request.rows]
        return torch.einsum("qh,qhk->qk", shares.float(), by_head.float()) * by_key

    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    return sparse_attention.pick_keys(score, *lengths, len(query), sparse_count)


@models("npu")
def npu_kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
    quant_scale_repo_mode: int,
    tile_size: int,
    rope_head_dim: int,
) -> Tensor:
    """MLA over the picked rows. The values are the keys' latents, whatever `value` holds."""
    require("layouts", (layout_query, layout_kv), ("TND", "PA_BSND"))
    require("modes", (sparse_mode, attention_mode), (_CAUSAL, _ABSORBED_MLA))
    require("quantisation modes", (key_quant_mode, value_quant_mode), (_BY_TILE, _BY_TILE))
    require("scales", (quant_scale_repo_mode, tile_size), (_SCALES_IN_ROW, _TILE))
    width = query.shape[-1] - rope_head_dim
    sizes = [width, rope_head_dim * query.itemsize, width // _TILE * torch.float32.itemsize]
    check(key.shape[2:] == (1, sum(sizes)), f"takes one key head of {sum(sizes)} bytes")

    def read(request: Request) -> tuple[Tensor, Tensor]:
        rows = read_rows(key, block_table[request.number], 0, request.keys)[:, 0]
        integers, rotary, scales = rows.split(sizes, dim=-1)
        by_value = scales.view(torch.float32).repeat_interleave(_TILE, dim=-1)
        latent = (integers * by_value).to(query.dtype)
        return torch.cat([latent, rotary.view(query.dtype)], dim=-1), latent

    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    return sparse_attention.attend_to_picked(
        query, read, sparse_indices, *lengths, scale_value, width=width
    )


@models("_C_ascend")
@functools.wraps(npu_kv_quant_sparse_flash_attention, assigned=())
def npu_kv_quant_sparse_flash_attention_vllm(**arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Do the same in vllm-ascend's own build of that kernel, which GLM takes."""
    return npu_kv_quant_sparse_flash_attention(**arguments), torch.empty(0), torch.empty(0)
