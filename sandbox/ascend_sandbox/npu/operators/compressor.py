"""DeepSeek-V4's compressor, which pools each window of tokens into one entry of a cache."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ascend_sandbox.npu.operators.registry import models, require
from ascend_sandbox.npu.operators.rotary import npu_rotary_mul

_BLOCK_AND_OFFSET = _INTERLEAVED = 2
_PAGED = 1
# vLLM keeps this block for padding, and the kernels write nothing to it.
_NULL_BLOCK = 0


def _requests(bounds: Tensor, starts: Tensor) -> Iterator[tuple[int, slice, int, int]]:
    """Each request that has rows: its number, its rows, and the positions that they span."""
    spans = zip(itertools.pairwise(bounds.tolist()), starts.tolist(), strict=False)
    for request, ((first, end), start) in enumerate(spans):
        if start >= 0 and end > first:
            yield request, slice(first, end), start, start + end - first


@models("_C_ascend")
def compressor_metadata(
    rope_cos: Tensor,
    rope_sin: Tensor,
    cu_seqlens: Tensor,
    start_pos: Tensor,
    kv_block_table: Tensor,
    kv_block_size: int,
    slot_mapping_format: int,
    compress_ratio: int,
    num_compressed_tokens: int,
    num_reqs_actual: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Give the angles and the slot of each window that this step completes, and then padding."""
    require("slot_mapping_format", slot_mapping_format, _BLOCK_AND_OFFSET)
    shape = num_compressed_tokens, 1, 1, rope_cos.shape[-1]
    cos, sin = rope_cos.new_ones(shape), rope_sin.new_zeros(shape)
    slots = torch.tensor([-1, kv_block_size - 1], dtype=torch.int32).repeat(len(cos), 1)
    windows = [
        (request, window)
        for request, _, start, end in _requests(cu_seqlens, start_pos[:num_reqs_actual])
        for window in range(start // compress_ratio, end // compress_ratio)
    ]
    for row, (request, window) in enumerate(windows[:num_compressed_tokens]):
        page, offset = divmod(window, kv_block_size)
        position = window * compress_ratio
        if page < kv_block_table.shape[1] and position < len(rope_cos):
            block = int(kv_block_table[request, page])
            if block > _NULL_BLOCK:
                slots[row, 0], slots[row, 1] = block, offset
                cos[row], sin[row] = rope_cos[position], rope_sin[position]
    return cos, sin, slots


def _pooled(states: Tensor, *, overlapping: bool) -> Tensor:
    """Pool states of [window, token, value or score, lane] by a softmax over each lane's tokens.

    Overlapping states are twice as wide. A window takes their second half from its own tokens,
    and their first half from the window before, so the first window given has no entry.
    """
    if overlapping:
        for_next, for_own = states.chunk(2, dim=-1)
        states = torch.cat([for_next[:-1], for_own[1:]], dim=1)
    values, scores = states.double().unbind(2)
    return (values * scores.softmax(dim=1)).sum(dim=1)


def _earlier_states(cache: Tensor, blocks: Tensor, first: int, end: int) -> Tensor:
    """The states of these positions. Those before the prompt get no weight."""
    positions = torch.arange(max(first, 0), end)
    stored = cache[blocks[positions // cache.shape[1]].long(), positions % cache.shape[1]]
    nothing = torch.tensor([0, -math.inf]).repeat_interleave(cache.shape[2] // 2)
    return torch.cat([nothing.expand(max(-first, 0), -1), stored])


@models("_C_ascend")
def compressor(
    x: Tensor,
    wkv: Tensor,
    wgate: Tensor,
    state_cache: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    state_block_table: Tensor,
    cu_seqlens: Tensor,
    seqused: Tensor | None,
    start_pos: Tensor,
    rope_head_dim: int,
    cmp_ratio: int,
    coff: int,
    norm_eps: float,
    rotary_mode: int,
    cache_mode: int,
) -> Tensor:
    """Store each token's state, and return an entry for each window that this step completes."""
    require("(rotary_mode, cache_mode)", (rotary_mode, cache_mode), (_INTERLEAVED, _PAGED))
    require("has seqused", seqused is not None, False)
    projected = (x.double() @ torch.cat([wkv, wgate]).double().T).float()
    entries = torch.full((len(rope_sin), len(norm_weight)), math.nan, dtype=torch.float64)
    filled, block_size = 0, state_cache.shape[1]
    for request, rows, start, end in _requests(cu_seqlens, start_pos):
        table, states = state_block_table[request], projected[rows]
        positions = torch.arange(start, end)
        states[:, len(wkv) :] += ape[positions % cmp_ratio]
        if completed := end // cmp_ratio - start // cmp_ratio:
            first = (start // cmp_ratio - (coff - 1)) * cmp_ratio
            known = torch.cat([_earlier_states(state_cache, table, first, start), states])
            windows = known[: len(known) - end % cmp_ratio].view(-1, cmp_ratio, 2, len(wkv))
            entries[filled : filled + completed] = _pooled(windows, overlapping=coff == 2)
            filled += completed
        blocks = table[positions // block_size].long()
        real = blocks != _NULL_BLOCK
        state_cache[blocks[real], positions[real] % block_size] = states[real]
    entries *= torch.rsqrt(entries.square().mean(dim=-1, keepdim=True) + norm_eps) * norm_weight
    rotary = entries[:, -rope_head_dim:]
    rotary.copy_(npu_rotary_mul(rotary, rope_cos, rope_sin, "interleave"))
    return entries.to(x.dtype)
