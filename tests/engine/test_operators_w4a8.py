"""The models of the W4A8 and fused MC2 kernels, against plain arithmetic on real numbers."""

import os

import pytest
import torch
import torch_npu
from torch.nn.functional import silu

from tests.engine.stars import run_members
from tests.engine.test_emulator_hccl import members

ASCEND = torch.ops._C_ascend
WIDTH = 16
COUNTS, EXPERT_OF_ROW = torch.tensor([2, 0, 3, 1]), [0, 0, 2, 2, 2, 3]
GROUPS = {"group_list": COUNTS, "group_list_type": 1}


class Weights:
    """Four experts' matrices: as real numbers, and as vllm-ascend hands them to a kernel."""

    def __init__(self, outputs, bits):
        most = 8 if bits == 4 else 128
        self.integers = torch.randint(-most, most, (4, WIDTH, outputs), dtype=torch.int8)
        self.steps = (torch.rand(4, outputs) + 0.5) / most / 2
        self.real = self.integers * self.steps.unsqueeze(1)
        self.scales = self.steps.view(torch.int32).long()
        self.corrections = 8 * self.real.sum(1)
        self.stored = self.integers if bits == 8 else self.real.bfloat16()
        if bits == 4:
            pairs = self.integers[..., 0::2] & 15 | self.integers[..., 1::2] << 4
            self.stored = pairs.view(torch.int32)


def quantised_rows():
    """Six rows for the experts, and one of padding."""
    torch.manual_seed(0)
    rows, steps = torch.randint(-128, 128, (7, WIDTH), dtype=torch.int8), torch.rand(7) / 40
    return rows, steps, (rows * steps.unsqueeze(1))[:6]


def products(rows, matrices):
    return torch.einsum("ri,rio->ro", rows, matrices)


def gated(rows, limit):
    gate, up = rows.chunk(2, dim=-1)
    return silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def assert_rounds_to(expected, integers, steps):
    torch.testing.assert_close(steps[:6], expected.abs().amax(1) / 127, rtol=1e-3, atol=0)
    assert (expected / steps[:6, None] - integers[:6]).abs().max() < 0.51


def test_a_grouped_product_unpacks_4_bit_weights_and_overwrites_its_rows():
    (rows, steps, real), weights = quantised_rows(), Weights(8, bits=4)

    def multiply(rows, scales, corrections):
        return torch_npu.npu_grouped_matmul(
            *([rows], [weights.stored]),
            **{"scale": [scales], "bias": [corrections], "per_token_scale": [steps], **GROUPS},
            split_item=2,
            group_type=0,
            output_dtype=torch.float16,
        )[0][:6].float()

    expected, scales = products(real, weights.real[EXPERT_OF_ROW]), weights.scales.unsqueeze(1)
    found = multiply(given := rows.clone(), scales, weights.corrections)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert not torch.equal(given, rows)
    uncorrected = multiply(rows.clone(), scales, 0 * weights.corrections)
    assert not torch.allclose(uncorrected, expected, atol=0.05)
    with pytest.raises(RuntimeError, match="takes per-channel scales as"):
        multiply(rows, weights.scales, weights.corrections)


@pytest.mark.parametrize("listed", [False, True], ids=["stacked", "as for EPLB"])
@pytest.mark.parametrize("limit", [0.0, 1.0])
def test_the_first_half_of_a_w4a8_expert(limit, listed):
    (rows, steps, real), weights = quantised_rows(), Weights(2 * WIDTH, bits=4)
    parts = (weights.stored, weights.scales, weights.corrections)
    stored, scales, corrections = (list(part) if listed else [part] for part in parts)
    found = ASCEND.grouped_matmul_swiglu_quant_v2(
        rows, stored, scales, steps, weight_assist_matrix=corrections, swiglu_limit=limit, **GROUPS
    )
    assert_rounds_to(gated(products(real, weights.real[EXPERT_OF_ROW]), limit or 1e9), *found)


def test_the_first_half_of_a_w8a8_expert_with_a_limit_a_slope_and_a_bias():
    (rows, steps, real), weights = quantised_rows(), Weights(2 * WIDTH, bits=8)
    gate_up = products(real, weights.real[EXPERT_OF_ROW])
    fused = ASCEND.grouped_matmul_swiglu_quant_weight_nz(
        rows, weights.stored, weights.steps, steps, COUNTS.cumsum(0), swiglu_limit=1.0
    )
    assert_rounds_to(gated(gate_up, 1.0), *fused[:2])

    (sums,) = torch_npu.npu_grouped_matmul(
        [rows], [weights.stored], split_item=3, group_type=0, output_dtype=torch.int32, **GROUPS
    )
    found = ASCEND.npu_dequant_swiglu_quant(
        sums,
        weight_scale=weights.steps,
        activation_scale=steps,
        group_index=COUNTS,
        quant_mode=1,
        swiglu_mode=1,
        clamp_limit=1,
        glu_alpha=1.7,
        glu_bias=1,
    )
    gate, up = gate_up[:, :WIDTH].clamp(max=1), gate_up[:, WIDTH:].clamp(-1, 1)
    assert_rounds_to(gate * (1.7 * gate).sigmoid() * (up + 1), *found)


def check_fused_mc2(rank, group, bits):
    torch.manual_seed(0)
    first, second = Weights(2 * WIDTH, bits), Weights(WIDTH, bits)
    torch.manual_seed(rank)
    count, own = 5 + rank, slice(2 * rank, 2 * rank + 2)
    x, shares = torch.randn(count, WIDTH).bfloat16(), torch.rand(count, 2)
    ids, mask = torch.rand(count, 4).topk(2).indices, torch.arange(count) != 1
    out, load = torch.empty_like(x), torch.zeros(2, dtype=torch.int32)
    ASCEND.dispatch_ffn_combine(
        *(x, [first.stored[own]], [second.stored[own]], ids.int()),
        *([part[own]] for part in (first.scales, second.scales)),
        *([part[own]] for part in (first.corrections, second.corrections)),
        *(shares, group._get_backend(torch.device("npu")).get_hccl_comm_name(rank), 64, out, load),
        x_active_mask=mask,
        swiglu_limit=1.0,
        world_size=2,
    )
    # The kernel for 16 bits is given neither the mask nor the limit.
    active, limit = (mask | True, 1e9) if bits == 16 else (mask, 1.0)
    expected = sum(
        products(gated(products(x.float(), first.real[e]), limit), second.real[e]) * share[:, None]
        for e, share in zip(ids.T, shares.T, strict=True)
    )
    assert (out - expected)[active].norm() < 0.03 * expected[active].norm()
    assert out[~active].isnan().all()
    loads = torch.bincount(ids[active].flatten(), minlength=4)
    torch.distributed.all_reduce(loads, group=group)
    assert load.tolist() == loads[own].tolist()


def test_fused_mc2_answers_each_active_row_whatever_the_weights_width():
    def work(rank, group):
        for bits in (4, 8, 16):
            check_fused_mc2(rank, group, bits)
        os.environ["HCCL_BUFFSIZE"] = "10"
        with pytest.raises(RuntimeError, match="needs an HCCL_BUFFSIZE of 11, and has 10"):
            check_fused_mc2(rank, group, 8)

    assert run_members(*members(work)) == [None, None]
