"""MiniMax-M3's attention: an indexer picks blocks of keys for each token and each KV head.

The operators are in CANN's ops-transformer, whose wrappers give these signatures.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ascend_sandbox.npu import recording
from ascend_sandbox.npu.modules import provide
from ascend_sandbox.npu.operators import registry
from ascend_sandbox.npu.operators.kv_cache import read_rows
from ascend_sandbox.npu.operators.registry import check, require

_BLOCK = 128
_NO_BLOCK = -1
_SCORES, _BEST_BLOCKS = 0, 1
_SCORE_ALIGNMENT = 16
_UNSEEN = torch.finfo(torch.float32).min
_INITIAL_SCORE, _LOCAL_SCORE = 1e30, 1e29
_INDEXER_CAUSAL, _ATTENTION_CAUSAL = 3, 1
_METADATA_WORDS = 1024


def _requests(starts: Tensor, key_counts: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """Each request's number and rows, and which of its keys each row may see.

    A capture needs only the shapes of the results, and its lengths are not yet set.
    """
    check(len(starts) == len(key_counts) + 1, "takes as many lengths of keys as of queries")
    if recording.current():
        return
    spans = zip(itertools.pairwise(starts.tolist()), key_counts.tolist(), strict=True)
    for number, ((start, end), keys) in enumerate(spans):
        if end > start and keys > 0:
            everything = torch.ones(end - start, keys, dtype=torch.bool)
            yield number, slice(start, end), everything.tril(keys - (end - start))


def _best_blocks(scores: Tensor, count: int) -> Tensor:
    """In rising order, and then -1 for those that a row lacks."""
    width = max(scores.shape[-1], count)
    scores = torch.nn.functional.pad(scores, (0, width - scores.shape[-1]), value=_UNSEEN)
    best, blocks = (part[..., :count] for part in scores.sort(descending=True, stable=True))
    rising = blocks.where(best > _UNSEEN, width).sort().values
    return rising.where(rising < width, _NO_BLOCK).int()


def msa_index_score(
    query: Tensor,
    key: Tensor,
    start_loc: Tensor,
    block_table: Tensor,
    atten_mask: Tensor | None,
    actual_seq_qlen: Tensor,
    actual_seq_klen: Tensor,
    layout_key: str = "BBND",
    sparse_mode: int = _INDEXER_CAUSAL,
    init_blocks: int = 0,
    local_blocks: int = 1,
    return_choice: int = _SCORES,
    topk: int = 16,
) -> Tensor:
    """Score each block by its best key, for each head and row, and perhaps pick the best blocks.

    The local blocks end at `start_loc` for all of a request's rows, even those in later blocks.
    """
    require("layout_key", layout_key, "BBND")
    require("sparse_mode", sparse_mode, _INDEXER_CAUSAL)
    check(atten_mask is not None, "needs a mask to be causal")
    require("return_choice", return_choice, _SCORES, _BEST_BLOCKS)
    check(key.dtype == query.dtype, "takes keys only of the query's type")
    check(key.shape[1:3] == (_BLOCK, 1), f"takes only blocks of {_BLOCK} keys of one head")
    width = math.ceil(block_table.shape[1] / _SCORE_ALIGNMENT) * _SCORE_ALIGNMENT
    scores = torch.full((query.shape[1], len(query), width), _UNSEEN, dtype=torch.float32)
    for number, rows, visible in _requests(actual_seq_qlen, actual_seq_klen):
        keys = read_rows(key, block_table[number], 0, visible.shape[1])[:, 0]
        products = torch.einsum("qhd,kd->hqk", query[rows].float(), keys.float())
        by_block = torch.max_pool1d(products.where(visible, _UNSEEN), _BLOCK, ceil_mode=True)
        last = int(start_loc[number])
        by_block[..., :init_blocks] = _INITIAL_SCORE
        by_block[..., max(0, last + 1 - local_blocks) : last + 1] = _LOCAL_SCORE
        scores[:, rows, : by_block.shape[-1]] = by_block.where(visible[:, ::_BLOCK], _UNSEEN)
    return _best_blocks(scores, topk) if return_choice else scores


def generic_block_sparse_attention_metadata(
    sparse_block_idx: Tensor,
    sparse_block_count: Tensor,
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    block_shape: list[int],
    cu_seqlens_q: Tensor,
    seqused_kv: Tensor,
    max_seqlen_q: int = -1,
    layout_q: str = "TND",
    layout_kv: str = "PA_BBND",
    mask_mode: int = _ATTENTION_CAUSAL,
    quant_mode: int = 0,
    softmax_precision: int = 1,
) -> Tensor:
    """Stand in for the cores' schedule with the sizes that it would be made for."""
    metadata = torch.zeros(_METADATA_WORDS, dtype=torch.int32)
    for place, size in enumerate((num_heads_q, num_heads_kv, head_dim)):
        metadata[place] = size
    return metadata


def generic_block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sparse_block_idx: Tensor,
    sparse_block_count: Tensor,
    block_shape: list[int],
    metadata: Tensor,
    cu_seqlens_q: Tensor,
    seqused_kv: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    layout_q: str = "TND",
    layout_kv: str = "PA_BBND",
    mask_mode: int = _ATTENTION_CAUSAL,
    quant_mode: int = 0,
    softmax_precision: int = 1,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attend each row to the blocks that its KV head picked. A row of no request is left unset."""
    require("layouts", (layout_q, layout_kv), ("TND", "PA_BBND"))
    require("(mask_mode, quant_mode)", (mask_mode, quant_mode), (_ATTENTION_CAUSAL, 0))
    require("return_softmax_lse", return_softmax_lse, False)
    require("block_shape", list(block_shape), [1, _BLOCK])
    (_, heads, width), kv_heads = q.shape, k.shape[2]
    check(k.shape[1] == _BLOCK, f"takes only pages of {_BLOCK} keys")
    check(sparse_block_idx.shape[:2] == (kv_heads, len(q)), "takes blocks for each head and row")
    output = torch.full_like(q, math.nan)
    for number, rows, visible in _requests(cu_seqlens_q, seqused_kv):
        check(metadata[:3].tolist() == [heads, kv_heads, width], "got another call's metadata")
        count, picked = visible.shape[1], sparse_block_idx[:, rows]
        keys, values = (read_rows(cache, block_table[number], 0, count).float() for cache in (k, v))
        is_read = torch.arange(picked.shape[-1]) < sparse_block_count[:, rows, None]
        check(bool((picked[is_read] >= 0).all()), "would read a block that was not picked")
        blocks = torch.arange(math.ceil(count / _BLOCK))
        chosen = (picked.where(is_read, _NO_BLOCK).unsqueeze(-1) == blocks).any(dim=-2)
        seen = (chosen.repeat_interleave(_BLOCK, dim=-1)[..., :count] & visible).unsqueeze(1)
        grouped = q[rows].float().unflatten(1, (kv_heads, -1))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * softmax_scale
        shares = scores.where(seen, -math.inf).softmax(dim=-1).where(seen, 0)
        output[rows] = torch.einsum("hgqk,khd->qhgd", shares, values).flatten(1, 2).to(q.dtype)
    return output, torch.empty(0)


def _wrapper(model: Callable[..., Any]) -> Callable[..., Any]:
    """vllm-ascend reads a wrapper's signature to learn what the installed CANN can do."""
    registry.define("cann_ops_transformer", model, written=())
    operator = getattr(torch.ops.cann_ops_transformer, model.__name__)
    return functools.wraps(model)(lambda *args, **options: operator(*args, **options))


def install() -> None:
    """Offer the operators where vllm-ascend imports them."""
    each = msa_index_score, generic_block_sparse_attention_metadata, generic_block_sparse_attention
    provide("cann_ops_transformer.ops", **{model.__name__: _wrapper(model) for model in each})
