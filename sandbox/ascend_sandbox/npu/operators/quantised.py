"""W8A8 and W4A8: integer weights, and rows quantised by a stored scale or by their own."""

from typing import Final

import torch
from torch import Tensor

from ascend_sandbox.npu.operators.registry import check, models, require

# These schemas take a data type as torch's number for it.
INT8: Final = 1
INT32: Final = 3
_QINT8 = 12
FLOATS: Final = {5: torch.float16, 15: torch.bfloat16}
# The W4A8 kernels cut each int8 into two int4s, and shift the lower by this much to make it signed.
_LOW_HALF_SHIFT = 8


def _to_int8(values: Tensor) -> Tensor:
    return values.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def quantise_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Scale each row so that its largest magnitude becomes 127, and return the scales too."""
    scale = rows.float().abs().amax(dim=-1) / 127
    return _to_int8(rows.float() / scale.unsqueeze(-1)), scale


def int_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Multiply int8 matrices exactly."""
    require("input types", (rows.dtype, weight.dtype), (torch.int8, torch.int8))
    return (rows.double() @ weight.double()).int()


def scaled(sums: Tensor, by_column: Tensor, by_row: Tensor | None) -> Tensor:
    """Turn integer sums back into real numbers."""
    result = sums.float() * by_column.float()
    return result if by_row is None else result * by_row.view(-1, 1)


def unpack_scales(scales: Tensor) -> Tensor:
    """Read scales that come as the bits of a float32, in the lower half of an int64."""
    check(scales.dtype == torch.int64, f"takes no scales of {scales.dtype} for these weights")
    return scales.flatten().int().view(torch.float32)


def w4a8_product(
    rows: Tensor, packed: Tensor, by_column: Tensor, correction: Tensor, by_row: Tensor
) -> Tensor:
    """Multiply by weights that lie eight to an int32, the first in the lowest bits.

    The kernels do not undo their shift of the rows. The caller's correction has to.
    """
    require("input types", (rows.dtype, packed.dtype), (torch.int8, torch.int32))
    check(correction.dtype == torch.float32, f"takes no correction of {correction.dtype}")
    to_top = torch.arange(28, -1, -4, dtype=torch.int32)
    weight = (packed.unsqueeze(-1) << to_top >> 28).flatten(-2)
    sums = (rows.double() - _LOW_HALF_SHIFT) @ weight.double()
    return (sums * unpack_scales(by_column) + correction.flatten()).float() * by_row.view(-1, 1)


def swiglu(rows: Tensor, limit: float = 0, slope: float = 1, bias: float = 0) -> Tensor:
    """Gate the second half of each row by the first. A limit of 0 is none."""
    gate, up = rows.chunk(2, dim=-1)
    if limit > 0:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return torch.nn.functional.silu(slope * gate) / slope * (up + bias)


@models("npu")
def npu_quantize(
    input: Tensor, scales: Tensor, zero_points: Tensor | None, dtype: int, axis: int, div_mode: bool
) -> Tensor:
    """Quantise by stored scales, which vllm-ascend has inverted."""
    require("(dtype, axis, div_mode)", (dtype, axis, div_mode), (_QINT8, -1, False))
    return _to_int8(input.float() * scales.float() + (0 if zero_points is None else zero_points))


@models("npu")
def npu_dynamic_quant(input: Tensor, dst_type: int | None) -> tuple[Tensor, Tensor]:
    """Quantise each row by its own scale."""
    require("dst_type", dst_type, None, INT8)
    return quantise_rows(input)


@models("npu")
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    pertoken_scale: Tensor | None,
    bias: Tensor | None,
    output_dtype: int | None,
) -> Tensor:
    """Multiply int8 matrices. An int32 bias is added before the scales apply."""
    require("output_dtype", output_dtype, INT32, *FLOATS)
    require("the scale's type", scale.dtype, torch.float32, torch.bfloat16)
    sums = int_product(x1, x2)
    if bias is not None:
        require("the bias's type", bias.dtype, torch.int32)
        sums += bias
    if output_dtype in FLOATS:
        return scaled(sums, scale, pertoken_scale).to(FLOATS[output_dtype])
    return sums


@models("_C_ascend")
def npu_dequant_swiglu_quant(
    x: Tensor,
    weight_scale: Tensor,
    activation_scale: Tensor,
    group_index: Tensor | None,
    quant_mode: int,
    swiglu_mode: int,
    clamp_limit: float,
    glu_alpha: float,
    glu_bias: float,
) -> tuple[Tensor, Tensor]:
    """Scale integer sums, gate them and quantise them. Only mode 1 has a limit, slope and bias."""
    require("quant_mode", quant_mode, 1)
    require("swiglu_mode", swiglu_mode, 0, 1)
    if group_index is not None:
        # It counts each expert's rows. Those after the last expert's are left unset.
        by_expert = weight_scale.repeat_interleave(group_index, dim=0)
        weight_scale = torch.full(x.shape, torch.nan, dtype=torch.float32)
        weight_scale[: len(by_expert)] = by_expert
    shape = (clamp_limit, glu_alpha, glu_bias) if swiglu_mode else ()
    return quantise_rows(swiglu(scaled(x, weight_scale, activation_scale), *shape))
