"""MC2: rows travel to their experts' ranks and back, here by Gloo's all-to-all.

A capture only needs the shapes of the results, so nothing travels then.
"""

import math
import os

import torch
import torch.distributed as dist
from torch import Tensor

from ascend_sandbox.npu import hccl, recording, settings
from ascend_sandbox.npu.operators.quantised import quantise_rows
from ascend_sandbox.npu.operators.registry import check, models, require

_MOST_ROWS = {"A2": 256, "A3": 512}
_MOST_CHOICES = 16
_DEFAULT_BUFFER_MIB = 200
_ASSIST_WORDS_PER_ROW = 128
_UNQUANTISED, _DYNAMIC = 0, 2


def _rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _buffer_bytes(rows: int, width: int, experts: int, choices: int, ranks: int) -> int:
    """What the kernel reserves, by ops-transformer's `moe_distribute_dispatch_v2`."""
    if settings.chip().name == "A2":
        # Every rank may send each of its rows to as many of the experts here as a row chooses.
        return rows * ranks * min(experts // ranks, choices) * width * 4 + (4 << 20)
    # An A3 keeps two places for each row at each expert, and two for each of its answers.
    # A dispatched row carries its scale and three indices. Rows count as 16-bit even if int8.
    dispatched = _rounded_up(_rounded_up(2 * width, 32) + 44, 512)
    combined = _rounded_up(2 * width, 512)
    return 2 * rows * (experts * dispatched + choices * combined)


def check_buffer(needed: int) -> None:
    """Refuse a call that needs more bytes than its group's buffer has."""
    mebibytes = int(os.environ.get("HCCL_BUFFSIZE", _DEFAULT_BUFFER_MIB))
    check(
        needed <= mebibytes << 20,
        f"needs an HCCL_BUFFSIZE of {math.ceil(needed / 2**20)}, and has {mebibytes}",
    )


def _check_limits(
    ids: Tensor, width: int, experts: int, ranks: int, global_bs: int, *, masked: bool
) -> None:
    rows, choices = ids.shape
    most = _MOST_ROWS[settings.chip().name]
    check(1 <= rows <= most, f"takes 1 to {most} rows, not {rows}")
    check(choices <= _MOST_CHOICES, f"takes at most {_MOST_CHOICES} experts for a row")
    check(ranks >= 2 and experts % ranks == 0, f"cannot spread {experts} experts on {ranks} ranks")
    check(
        not global_bs or (global_bs >= rows * ranks and global_bs % ranks == 0),
        f"has {rows} rows on one of {ranks} ranks, which global_bs={global_bs} does not hold",
    )
    check(not masked or global_bs <= rows * ranks, "takes a mask only with equal batches")
    needed = _buffer_bytes(global_bs // ranks or rows, width, experts, choices, ranks)
    check_buffer(needed)


def exchange(rows: Tensor, sent: Tensor, expected: Tensor, group: str) -> Tensor:
    """Send each rank its run of rows, and return the runs that come here."""
    received = rows.new_empty(int(expected.sum()), *rows.shape[1:])
    dist.all_to_all_single(
        received, rows.contiguous(), expected.tolist(), sent.tolist(), group=hccl.named(group)
    )
    return received


def _outgoing(ids: Tensor, mask: Tensor | None, experts: int, ranks: int) -> tuple[Tensor, Tensor]:
    """The active choices in order of expert, and their counts as [rank, its expert]."""
    if mask is not None:
        require("the mask's axes", mask.dim(), 1)
        # The kernel only counts the mask, and takes that many rows from the start.
        ids = ids[: int(mask.sum())]
    choices = ids.flatten().long()
    check(bool(((choices >= 0) & (choices < experts)).all()), "got an expert that does not exist")
    return choices.argsort(stable=True), torch.bincount(choices, minlength=experts).view(ranks, -1)


def _incoming(sent: Tensor, rows: int, global_bs: int, group: str) -> Tensor:
    """The counts that come here, as [rank, local expert]."""
    one_each = torch.ones(len(sent), dtype=torch.long)
    # Each rank lays out its peers' windows by this figure, so a device would hang or overrun.
    layout = global_bs // len(sent) or rows
    header = torch.cat([sent, layout * one_each.unsqueeze(1)], dim=1)
    received = exchange(header, one_each, one_each, group)
    layouts = received[:, -1].tolist()
    check(set(layouts) == {layout}, f"needs equal batches or one global_bs, and got {layouts} rows")
    return received[:, :-1]


def by_expert(counts: Tensor) -> Tensor:
    """Rows arrive rank by rank, and experts want theirs together."""
    ranks, local = counts.shape
    experts = torch.arange(local).repeat(ranks).repeat_interleave(counts.flatten())
    return experts.argsort(stable=True)


@models("npu")
def npu_moe_distribute_dispatch_v2(
    x: Tensor,
    expert_ids: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    x_active_mask: Tensor | None,
    group_tp: str,
    tp_world_size: int,
    quant_mode: int,
    global_bs: int,
    expert_token_nums_type: int,
    comm_alg: str,
) -> tuple[Tensor, ...]:
    """Return the rows for this rank's experts, in outputs that have room for the worst case."""
    require("tp_world_size", tp_world_size, 0, 1)
    require("quant_mode", quant_mode, _UNQUANTISED, _DYNAMIC)
    require("comm_alg", comm_alg, "", "fullmesh", "fullmesh_v1")
    ranks, masked = ep_world_size, x_active_mask is not None
    _check_limits(expert_ids, x.shape[1], moe_expert_num, ranks, global_bs, masked=masked)
    local, choices = moe_expert_num // ranks, expert_ids.shape[1]
    room = (global_bs or len(x) * ranks) * min(local, choices)
    parts = quantise_rows(x) if quant_mode else (x,)
    rows, scales = parts[0].new_empty(room, x.shape[1]), torch.empty(room)
    recording.spoil([rows, scales])
    counts = torch.zeros(ranks, local, dtype=torch.long)
    if not recording.current():
        order, sent = _outgoing(expert_ids, x_active_mask, moe_expert_num, ranks)
        counts = _incoming(sent, len(x), global_bs, group_ep)
        for part, output in zip(parts, (rows, scales), strict=False):
            arrived = exchange(part[order // choices], sent.sum(1), counts.sum(1), group_ep)
            output[: len(arrived)] = arrived[by_expert(counts)]
    per_expert = counts.sum(0)
    return (
        rows,
        scales,
        torch.zeros(room * _ASSIST_WORDS_PER_ROW, dtype=torch.int32),
        per_expert if expert_token_nums_type else per_expert.cumsum(0),
        counts.T.flatten().cumsum(0).int(),
        torch.zeros(tp_world_size, dtype=torch.int32),
        torch.empty(0),
    )


@models("npu")
def npu_moe_distribute_combine_v2(
    expand_x: Tensor,
    expert_ids: Tensor,
    assist_info_for_combine: Tensor,
    ep_send_counts: Tensor,
    expert_scales: Tensor,
    group_ep: str,
    ep_world_size: int,
    ep_rank_id: int,
    moe_expert_num: int,
    tp_send_counts: Tensor | None,
    x_active_mask: Tensor | None,
    expand_scales: Tensor | None,
    group_tp: str,
    tp_world_size: int,
    global_bs: int,
    comm_alg: str,
) -> Tensor:
    """Return each token's weighted sum of its experts' answers. Masked tokens are left unset."""
    require("tp_world_size", tp_world_size, 0, 1)
    ranks, width, masked = ep_world_size, expand_x.shape[1], x_active_mask is not None
    _check_limits(expert_ids, width, moe_expert_num, ranks, global_bs, masked=masked)
    answers = torch.full((expert_ids.numel(), width), math.nan, dtype=torch.float32)
    if not recording.current():
        order, sent = _outgoing(expert_ids, x_active_mask, moe_expert_num, ranks)
        counts = ep_send_counts.long().diff(prepend=sent.new_zeros(1)).view(-1, ranks).T
        as_arrived = expand_x[by_expert(counts).argsort()]
        answers[order] = exchange(as_arrived, counts.sum(1), sent.sum(1), group_ep).float()
    weighted = answers.unflatten(0, expert_ids.shape) * expert_scales.unsqueeze(-1)
    return weighted.sum(dim=1).to(expand_x.dtype)
