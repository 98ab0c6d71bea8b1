"""The sparse attention of GLM-5 and DeepSeek-V3.2: an indexer picks the keys that a token sees."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ascend_sandbox.npu.operators.kv_cache import read_rows
from ascend_sandbox.npu.operators.registry import check, models, require

_CAUSAL = 3
_ABSORBED_MLA = 2
_NO_KEY = -1
_MOST_PICKED = 2048


class Request(NamedTuple):
    """A request of a packed batch, with at least one row and one key."""

    number: int
    rows: slice
    keys: int
    # For each row, how many of the first keys it may see. It can be none, or less.
    visible: Tensor


def _requests(query_ends: Tensor, key_counts: Tensor, rows: int) -> Iterator[Request]:
    ends = query_ends.tolist()
    check(len(ends) == len(key_counts), "takes as many lengths of keys as of queries")
    check(ends[-1] <= rows, f"would read {ends[-1]} rows of a query that has {rows}")
    spans = zip(itertools.pairwise([0, *ends]), key_counts.tolist(), strict=True)
    for number, ((start, end), keys) in enumerate(spans):
        if end > start and keys > 0:
            visible = torch.arange(keys - (end - start), keys).unsqueeze(1) + 1
            yield Request(number, slice(start, end), keys, visible)


def pick_keys(
    score: Callable[[Request], Tensor],
    query_ends: Tensor,
    key_counts: Tensor,
    rows: int,
    count: int,
) -> Tensor:
    """The positions of each row's best keys, best first, and then -1 for those it lacks."""
    check(0 < count <= _MOST_PICKED, f"picks at most {_MOST_PICKED} keys")
    picked = torch.full((rows, 1, count), _NO_KEY, dtype=torch.int32)
    for request in _requests(query_ends, key_counts, rows):
        scores = score(request).masked_fill(
            torch.arange(request.keys) >= request.visible, -math.inf
        )
        best = scores.argsort(dim=1, descending=True, stable=True)[:, :count]
        picked[request.rows, 0, : best.shape[1]] = best.where(best < request.visible, _NO_KEY).int()
    return picked


@models("npu")
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_key: Tensor,
    block_table: Tensor,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
) -> tuple[Tensor, Tensor]:
    """Score a key by its positive products with a row's heads, each with that head's weight."""
    require("layouts", (layout_query, layout_key), ("TND", "PA_BSND"))
    require("sparse_mode", sparse_mode, _CAUSAL)
    check(key.dtype == query.dtype and key.shape[2] == 1, "takes one key head of the query's type")

    def score(request: Request) -> Tensor:
        keys = read_rows(key, block_table[request.number], 0, request.keys)[:, 0].float()
        by_head = (query[request.rows].float() @ keys.T).relu()
        return torch.einsum("qh,qhk->qk", weights[request.rows].float(), by_head)

    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    return pick_keys(score, *lengths, len(query), sparse_count), query.new_empty(0)


def attend_to_picked(
    query: Tensor,
    read: Callable[[Request], tuple[Tensor, Tensor]],
    picked: Tensor,
    query_ends: Tensor,
    key_counts: Tensor,
    scale: float,
    width: int,
) -> Tensor:
    """Attend each row to the keys picked for it. `read` gives a request's keys and values.

    A row that sees no key gives zeros, and a row of no request is left unset.
    """
    check(picked.shape[:2] == (len(query), 1), "takes one list of indices for each row")
    output = query.new_full((*query.shape[:2], width), math.nan)
    output[: int(query_ends[-1])] = 0
    for request in _requests(query_ends, key_counts, len(query)):
        keys, values = read(request)
        chosen = picked[request.rows, 0].long()
        # The kernel reads no more indices than the row can see keys, and none after a -1.
        is_read = (torch.arange(chosen.shape[1]) < request.visible) & (chosen >= 0).cumprod(
            1
        ).bool()
        counts = (is_read & (chosen < request.visible)).unsqueeze(1)
        chosen = chosen.where(counts[:, 0], 0)
        scores = query[request.rows].float() @ keys[chosen].float().transpose(1, 2) * scale
        shares = scores.masked_fill(~counts, -math.inf).softmax(dim=-1).where(counts, 0)
        output[request.rows] = (shares @ values[chosen].float()).to(query.dtype)
    return output


@models("_C_ascend")
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    block_table: Tensor,
    actual_seq_lengths_query: Tensor,
    actual_seq_lengths_kv: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    layout_query: str,
    layout_kv: str,
    sparse_mode: int,
    attention_mode: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """MLA over the picked rows of a paged cache, with the heads absorbed into the query."""
    require("layouts", (layout_query, layout_kv), ("TND", "PA_BSND"))
    require("modes", (sparse_mode, attention_mode), (_CAUSAL, _ABSORBED_MLA))
    require("rotary parts", query_rope is not None and key_rope is not None, True)
    assert query_rope is not None and key_rope is not None
    check(key.dtype == query.dtype and key.shape[2] == 1, "takes one key head of the query's type")

    def read(request: Request) -> tuple[Tensor, Tensor]:
        latent, rotary, values = (
            read_rows(cache, block_table[request.number], 0, request.keys)[:, 0]
            for cache in (key, key_rope, value)
        )
        return torch.cat([latent, rotary], dim=-1), values

    output = attend_to_picked(
        torch.cat([query, query_rope], dim=-1),
        read,
        sparse_indices,
        actual_seq_lengths_query,
        actual_seq_lengths_kv,
        scale_value,
        width=value.shape[-1],
    )
    return output, torch.empty(0), torch.empty(0)
