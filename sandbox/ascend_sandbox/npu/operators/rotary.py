"""Rotary position embeddings."""

import torch
from torch import Tensor

from ascend_sandbox.npu.operators.registry import models, require


@models("npu")
def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    """Rotate each lane of the first half with its partner in the second, or with its neighbour."""
    require("rotary_mode", rotary_mode, "half", "interleave")
    if rotary_mode == "interleave":
        partners = torch.stack([-input[..., 1::2], input[..., 0::2]], dim=-1).flatten(-2)
        return (input * r1 + partners * r2).to(input.dtype)
    first, second = input.chunk(2, dim=-1)
    return input * r1 + torch.cat([-second, first], dim=-1) * r2


@models("_C_ascend")
def inplace_partial_rotary_mul(
    x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str, partial_slice: list[int], negate_sin: bool
) -> None:
    """Rotate a part of each head, or rotate it back."""
    require("rotary_mode", rotary_mode, "interleave")
    lanes = x[..., slice(*partial_slice)]
    lanes.copy_(npu_rotary_mul(lanes.float(), r1, -r2 if negate_sin else r2, rotary_mode))


@models("npu")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Even lanes, then odd lanes, rotated; the result stays in that order."""
    return npu_rotary_mul(torch.cat([x[..., 0::2], x[..., 1::2]], dim=-1), cos, sin, "half")


@models("npu")
def npu_mrope(
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    cos_sin_cache: Tensor,
    head_size: int,
    mrope_section: list[int] | None,
    rotary_mode: str,
) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys by positions that may have several axes, as an image's do."""

    def per_lane(angles: Tensor) -> Tensor:
        if positions.dim() == 2:
            # Each section of the frequencies follows its own row of positions.
            sections = angles.split(mrope_section, dim=-1)
            angles = torch.cat([section[row] for row, section in enumerate(sections)], dim=-1)
        return angles.repeat(1, 2).unsqueeze(1)

    cos, sin = map(per_lane, cos_sin_cache[positions].chunk(2, dim=-1))

    def rotate(flat: Tensor) -> Tensor:
        heads = flat.unflatten(-1, (-1, head_size))
        return npu_rotary_mul(heads, cos, sin, rotary_mode).reshape(flat.shape)

    return rotate(query), rotate(key)
