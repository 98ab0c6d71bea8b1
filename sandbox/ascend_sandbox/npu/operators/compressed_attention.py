"""DeepSeek-V4's attention over a sliding window and compressed entries, and its indexer.

Each kernel follows a plan that another operator makes from the step's lengths. The real plan
shares the work among the cores. This one is a digest, so that a stale plan is refused.
"""

import itertools
import math
import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_sandbox.npu import recording
from ascend_sandbox.npu.operators.basic import npu_rms_norm
from ascend_sandbox.npu.operators.quantised import quantise_rows
from ascend_sandbox.npu.operators.registry import check, models, require

_PLAN_WORDS = 1024
_INT8_MODE = 2
_NOT_CHOSEN = -1


@models("_C_ascend")
def npu_rms_norm_dynamic_quant(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Normalise the queries' latent rows and quantise them, with no rounding to 16 bits between."""
    return quantise_rows(npu_rms_norm(x.float(), gamma, epsilon)[0])


def _plan(ratio: int, query_bounds: Tensor, key_lengths: Tensor) -> Tensor:
    digests = [zlib.crc32(str(each.tolist()).encode()) >> 1 for each in (query_bounds, key_lengths)]
    plan = torch.zeros(_PLAN_WORDS, dtype=torch.int32)
    plan[:3] = torch.tensor([ratio, *digests])
    return plan


def _check_plan(given: Tensor, due: Tensor) -> None:
    # In a capture, neither the plan nor the lengths need have been computed.
    check(bool(recording.current()) or given.equal(due), "got a plan for other lengths")


def _requests(bounds: Tensor, lengths: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """Each request that has rows: its number, its rows, and their positions as a column."""
    spans = zip(itertools.pairwise(bounds.tolist()), lengths.tolist(), strict=False)
    for request, ((first, end), length) in enumerate(spans):
        if end > first:
            yield request, slice(first, end), torch.arange(length - end + first, length)[:, None]


def _paged(cache: Tensor, blocks: Tensor, positions: Tensor) -> Tensor:
    return cache[blocks[positions // cache.shape[1]].long(), positions % cache.shape[1], 0]


def _completed(positions: Tensor, ratio: int) -> tuple[Tensor, Tensor]:
    """The compressed entries that the last row sees, and which of them each row sees."""
    counts = (positions + 1) // ratio
    entries = torch.arange(max(int(counts[-1]), 0))
    return entries, entries < counts


@models("_C_ascend")
def npu_quant_lightning_indexer_v2_metadata(
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    topk: int,
    quant_mode: int,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    cmp_residual_k: Tensor,
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    cmp_ratio: int,
) -> Tensor:
    """Plan the indexer's work."""
    return _plan(cmp_ratio, cu_seqlens_q, seqused_k * cmp_ratio + cmp_residual_k)


@models("_C_ascend")
def npu_quant_lightning_indexer_v2(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    topk: int,
    quant_mode: int,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    cmp_residual_k: Tensor,
    block_table: Tensor,
    metadata: Tensor,
    cmp_ratio: int,
) -> tuple[Tensor, Tensor]:
    """Choose each row's best entries, by a weighted sum of its heads' positive scores."""
    require("quant_mode", quant_mode, _INT8_MODE)
    lengths = seqused_k * cmp_ratio + cmp_residual_k
    _check_plan(metadata, _plan(cmp_ratio, cu_seqlens_q, lengths))
    chosen = torch.full((len(query), 1, topk), _NOT_CHOSEN, dtype=torch.int32)
    by_head = (weights.double() * query_dequant_scale).unsqueeze(-1)
    for request, rows, positions in _requests(cu_seqlens_q, lengths):
        entries, visible = _completed(positions, cmp_ratio)
        keys = _paged(key, block_table[request], entries).double()
        scores = ((query[rows].double() @ keys.T).relu() * by_head[rows]).sum(dim=1)
        scores *= _paged(key_dequant_scale, block_table[request], entries)
        ranked = scores.masked_fill(~visible, -math.inf).argsort(descending=True, stable=True)
        best = ranked[:, :topk]
        chosen[rows, 0, : best.shape[1]] = best.where(visible.gather(1, best), _NOT_CHOSEN).int()
    return chosen, torch.empty(0)


@models("_C_ascend")
def npu_sparse_attn_sharedkv_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    cu_seqlens_q: Tensor,
    cu_seqlens_ori_kv: Tensor | None,
    cu_seqlens_cmp_kv: Tensor | None,
    seqused_q: Tensor | None,
    seqused_kv: Tensor,
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    cmp_topk: int,
    cmp_ratio: int,
    ori_mask_mode: int,
    ori_win_left: int,
    layout_q: str,
    has_cmp_kv: bool,
) -> Tensor:
    """Plan attention's work."""
    return _plan(cmp_ratio, cu_seqlens_q, seqused_kv)


def _listed(entries: Tensor, lists: Tensor) -> Tensor:
    """Which entries each row's list names."""
    return (lists[:, 0, :, None] == entries).any(dim=1)


def _attend(queries: Tensor, keys: Tensor, visible: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """The keys are also the values. Each head's sink takes a share of the weight."""
    keys = keys.double()
    scores = (queries.double() @ keys.T * scale).masked_fill(~visible.unsqueeze(1), -math.inf)
    with_sinks = torch.cat([scores, sinks.double().expand(len(scores), -1).unsqueeze(-1)], dim=-1)
    return with_sinks.softmax(dim=-1)[..., :-1] @ keys


@models("_C_ascend")
def npu_sparse_attn_sharedkv(
    q: Tensor,
    ori_kv: Tensor,
    cmp_kv: Tensor | None,
    ori_sparse_indices: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    ori_block_table: Tensor,
    cmp_block_table: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_ori_kv: Tensor | None,  # The kernel ignores both of these for a paged cache.
    cu_seqlens_cmp_kv: Tensor | None,
    seqused_kv: Tensor,
    sinks: Tensor,
    metadata: Tensor,
    softmax_scale: float,
    cmp_ratio: int,
    ori_win_left: int,
    layout_q: str,
) -> tuple[Tensor, Tensor]:
    """Attend to the latest tokens, and to the chosen compressed entries or else to all of them.

    A block of DSpark's drafts has a list of the cache's slots in place of its window.
    """
    require("layout_q", layout_q, "TND")
    planned = seqused_kv
    if ori_sparse_indices is not None:
        require("compressed entries beside a list of slots", cmp_kv is not None, False)
        planned = seqused_kv.clamp(max=ori_win_left + 1).where(cu_seqlens_q.diff() > 0, seqused_kv)
    _check_plan(metadata, _plan(cmp_ratio, cu_seqlens_q, planned))
    output = torch.full_like(q, math.nan)
    for request, rows, positions in _requests(cu_seqlens_q, seqused_kv):
        if ori_sparse_indices is None:
            oldest, newest = int(positions[0]) - ori_win_left, int(positions[-1])
            tokens = torch.arange(max(oldest, 0), max(newest + 1, 0))
            keys = _paged(ori_kv, ori_block_table[request], tokens)
            visible = (tokens <= positions) & (tokens >= positions - ori_win_left)
        else:
            slots = ori_sparse_indices[rows].unique()
            slots = slots[slots >= 0].long()
            keys = ori_kv[slots // ori_kv.shape[1], slots % ori_kv.shape[1], 0]
            visible = _listed(slots, ori_sparse_indices[rows])
        if cmp_kv is not None:
            entries, completed = _completed(positions, cmp_ratio)
            if cmp_sparse_indices is not None:
                completed &= _listed(entries, cmp_sparse_indices[rows])
            keys = torch.cat([keys, _paged(cmp_kv, cmp_block_table[request], entries)])
            visible = torch.cat([visible, completed], dim=1)
        output[rows] = _attend(q[rows], keys, visible, sinks, softmax_scale)
    return output, torch.empty(0)
