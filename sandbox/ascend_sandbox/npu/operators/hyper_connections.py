"""DeepSeek-V4's hyper-connections: several residual streams, mixed around each block."""

import torch
from torch import Tensor

from ascend_sandbox.npu.operators.registry import models


@models("_C_ascend")
def npu_hc_pre_v2(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Merge the streams into a block's input, and give the weights that `npu_hc_post` takes."""
    # In float64 a row's result does not depend on how many rows the host multiplies at once.
    streams = x.double()
    joined = streams.flatten(-2)
    joined = joined * torch.rsqrt(joined.square().mean(dim=-1, keepdim=True) + norm_eps)
    sizes = [hc_mult, hc_mult, hc_mult**2]
    scales = torch.cat([hc_scale[part].expand(size) for part, size in enumerate(sizes)])
    merging, spreading, mixing = (joined @ hc_fn.double().T * scales + hc_base).split(sizes, dim=-1)
    merged = ((merging.sigmoid() + hc_eps).unsqueeze(-1) * streams).sum(dim=-2)
    mixing = mixing.unflatten(-1, (hc_mult, hc_mult)).softmax(dim=-1) + hc_eps
    # The softmax stands for the first of Sinkhorn's passes over the rows.
    for axis in [-2, *[-1, -2] * (hc_sinkhorn_iters - 1)]:
        mixing = mixing / (mixing.sum(dim=axis, keepdim=True) + hc_eps)
    return merged.to(x.dtype), 2 * spreading.sigmoid().float(), mixing.float()


@models("_C_ascend")
def npu_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Spread a block's output over the streams, and add a mix of the streams from before it."""
    spread = post.double().unsqueeze(-1) * x.double().unsqueeze(-2)
    return (spread + comb.double().mT @ residual.double()).to(residual.dtype)
