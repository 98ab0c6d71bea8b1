"""The choice of experts with tables: DeepSeek-V4's by a token's id, and EPLB's of replicas."""

import torch
from torch import Tensor

from ascend_sandbox.npu import recording
from ascend_sandbox.npu.operators.experts import npu_moe_gating_top_k
from ascend_sandbox.npu.operators.registry import check, models, require

_ROOT_OF_SOFTPLUS = 2
_NO_TOKEN = -1


def _looked_up(table: Tensor, token_ids: Tensor) -> Tensor:
    token_ids = token_ids.where(token_ids != _NO_TOKEN, 0).long()
    if recording.current():  # The ids have not arrived yet, and only the shape matters.
        token_ids = torch.zeros_like(token_ids)
    check(bool(((token_ids >= 0) & (token_ids < len(table))).all()), "got an id outside its table")
    return table[token_ids].long()


def _by_root_of_softplus(
    x: Tensor, k: int, bias: Tensor | None, looked_up: Tensor | None, factor: float, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    check(bias is None or bias.dtype == x.dtype, "takes a bias only of its scores' type")
    scores = torch.nn.functional.softplus(x.double()).sqrt()
    ranking = scores if bias is None else scores + bias
    experts = ranking.topk(k).indices if looked_up is None else looked_up
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(dim=-1, keepdim=True) + eps) * factor
    return weights.to(x.dtype), experts.int(), scores.float()


@models("_C_ascend")
def moe_gating_top_k_hash(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    k_group: int,
    group_count: int,
    routed_scaling_factor: float,
    eps: float,
    group_select_mode: int,
    renorm: int,
    norm_type: int,
    expert_replica_routing_table: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose each token's experts from `tid2eid` if it is given. The scores still weigh them."""
    looked_up = None
    if tid2eid is not None and input_ids is not None:
        require("norm_type", norm_type, _ROOT_OF_SOFTPLUS)
        check(input_ids.shape == x.shape[:1], f"has {len(input_ids)} ids for {len(x)} rows")
        looked_up = _looked_up(tid2eid, input_ids)
    if norm_type == _ROOT_OF_SOFTPLUS:
        require("(k_group, group_count, renorm)", (k_group, group_count, renorm), (1, 1, 0))
        chosen = _by_root_of_softplus(x, k, bias, looked_up, routed_scaling_factor, eps)
    else:
        grouping = k_group, group_count, group_select_mode
        chosen = npu_moe_gating_top_k(
            x, k, *grouping, renorm, norm_type, False, routed_scaling_factor, eps, bias
        )
    weights, experts, scores = chosen
    if (replicas := expert_replica_routing_table) is not None:
        # Tokens take the table's rows in turn, which spreads them over an expert's replicas.
        rows = torch.arange(len(x)).unsqueeze(1) % len(replicas)
        experts = replicas[rows, experts.long()].int()
    return weights, experts, scores
