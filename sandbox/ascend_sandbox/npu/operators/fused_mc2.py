"""Fused MC2 (`enable_fused_mc2=1`): dispatch, both expert products and combine in one operator."""

import math

import torch
from torch import Tensor

from ascend_sandbox.npu.operators import experts, mc2, quantised
from ascend_sandbox.npu.operators.registry import check, models

# The W8A8 kernel's tiling wants room for three copies of the rows that it sends, and this much.
_SPARE_BUFFER_BYTES = 10 << 20


def _quantised_products(
    rows: Tensor, weights: list[Tensor], ends: Tensor, scales: list[Tensor], bias: list[Tensor]
) -> Tensor:
    rows, by_row = quantised.quantise_rows(rows)
    if weights[0].dtype == torch.int32:
        return experts.w4a8_products(rows, weights, ends, scales, by_row, bias)
    by_column = quantised.unpack_scales(torch.cat(scales)).view(len(ends), -1)
    return experts.w8a8_products(rows, weights, ends, [by_column], by_row)


@models("_C_ascend")
def dispatch_ffn_combine(
    x: Tensor,
    weight1: list[Tensor],
    weight2: list[Tensor],
    expert_idx: Tensor,
    scale1: list[Tensor],
    scale2: list[Tensor],
    bias1: list[Tensor],
    bias2: list[Tensor],
    probs: Tensor,
    group: str,
    max_output_size: int,
    out: Tensor,
    expert_token_nums: Tensor,
    x_active_mask: Tensor | None,
    swiglu_limit: float,
    world_size: int,
) -> None:
    """Write each token's weighted sum of its experts' answers, and each local expert's load.

    The weights' type chooses among three kernels. The one for 16 bits takes no mask and no limit.
    """
    plain, local = weight1[0].is_floating_point(), len(experts.each_expert(weight1, 2))
    if weight1[0].dtype == torch.int8:
        mc2.check_buffer(3 * expert_idx.numel() * x.shape[1] + _SPARE_BUFFER_BYTES)
    choices, per_token = expert_idx.flatten().long(), expert_idx.shape[1]
    order = choices.argsort(stable=True)
    if x_active_mask is not None and not plain:
        check(x_active_mask.shape == (len(x),), "takes a mask only with one entry for each row")
        order = order[x_active_mask[order // per_token]]
    sent = torch.bincount(choices[order], minlength=world_size * local).view(world_size, local)
    one_each = torch.ones(world_size, dtype=torch.long)
    counts = mc2.exchange(sent, one_each, one_each, group)
    check(int(counts.sum()) <= max_output_size, f"would drop all rows after {max_output_size}")
    by_expert, ends = mc2.by_expert(counts), counts.sum(0).cumsum(0)
    rows = mc2.exchange(x[order // per_token], sent.sum(1), counts.sum(1), group)[by_expert]
    if plain:
        gated = quantised.swiglu(experts.plain_products(rows, weight1, ends))
        rows = experts.plain_products(gated, weight2, ends)
    else:
        gate_up = _quantised_products(rows, weight1, ends, scale1, bias1)
        gated = quantised.swiglu(gate_up, swiglu_limit)
        rows = _quantised_products(gated, weight2, ends, scale2, bias2).to(x.dtype)
    answers = torch.full((len(choices), x.shape[1]), math.nan, dtype=x.dtype)
    answers[order] = mc2.exchange(rows[by_expert.argsort()], counts.sum(1), sent.sum(1), group)
    out.copy_((answers.unflatten(0, expert_idx.shape) * probs.unsqueeze(-1)).sum(dim=1))
    expert_token_nums.copy_(counts.sum(0))
