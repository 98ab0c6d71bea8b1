"""Attention in encoders such as BERT, where a token sees its whole text and nothing is cached."""

import itertools

import torch
from torch import Tensor

from ascend_sandbox.npu import recording
from ascend_sandbox.npu.operators.registry import check, models, require

# The kernel keeps each row's softmax statistics eight times over.
_STATISTICS_WIDTH = 8


@models("npu")
def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    scale: float,
    actual_seq_qlen: list[int] | None,
    actual_seq_kvlen: list[int] | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, int, int, int]:
    """Attend within each of the packed texts. The lengths are cumulative.

    Zeros at the end of them mark a padded batch, whose spare rows are left unset.
    """
    require("input_layout", input_layout, "TND")
    query_ends, key_ends = _unpadded(actual_seq_qlen), _unpadded(actual_seq_kvlen)
    check(query.shape[1] == head_num, f"has {query.shape[1]} heads, and was told {head_num}")
    check(0 < len(query_ends) == len(key_ends), "needs a query and a key length for each text")
    is_padded = len(query_ends) < len(actual_seq_qlen or ())
    for ends, count in ((query_ends, len(query)), (key_ends, len(key))):
        fits = ends[-1] <= count if is_padded else ends[-1] == count
        check(fits and ends == sorted(ends), f"has {count} rows, and texts that end at {ends}")
    output = query.new_empty(len(query), head_num, value.shape[2])
    maxima, sums = torch.empty(2, len(query), head_num, _STATISTICS_WIDTH, dtype=torch.float32)
    # Only training reads the statistics, which are not modelled.
    recording.spoil([output, maxima, sums])
    for rows, keys in zip(_texts(query_ends), _texts(key_ends), strict=True):
        parts = (part.float().transpose(0, 1) for part in (query[rows], key[keys], value[keys]))
        attended = torch.nn.functional.scaled_dot_product_attention(
            *parts, scale=scale, enable_gqa=True
        )
        output[rows] = attended.transpose(0, 1)
    return output, maxima.clone(), sums.clone(), query.new_empty(0), 0, 0, 0


def _unpadded(ends: list[int] | None) -> list[int]:
    return list(itertools.takewhile(bool, ends or ()))


def _texts(ends: list[int]) -> list[slice]:
    return [slice(start, end) for start, end in itertools.pairwise([0, *ends])]
