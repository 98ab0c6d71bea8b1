"""DeepSeek-V4's choice of experts, which its first layers look up by the token's id."""

import torch
from torch import Tensor

from ascend_sandbox.npu import recording
from ascend_sandbox.npu.operators.registry import check, models, require

_ROOT_OF_SOFTPLUS = 2
_NO_TOKEN = -1


def _looked_up(table: Tensor, token_ids: Tensor) -> Tensor:
    token_ids = token_ids.where(token_ids != _NO_TOKEN, 0).long()
    if recording.current():  # The ids have not arrived yet, and only the shape matters.
        token_ids = torch.zeros_like(token_ids)
    check(bool(((token_ids >= 0) & (token_ids < len(table))).all()), "got an id outside its table")
    return table[token_ids].long()


@models("_C_ascend")
def moe_gating_top_k_hash(
    x: Tensor,
    k: int,
    bias: Tensor | None,
    input_ids: Tensor | None,
    tid2eid: Tensor | None,
    routed_scaling_factor: float,
    eps: float,
    group_select_mode: int,  # It matters only with several groups.
    norm_type: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Choose each token's experts from the table if there is one. The scores still weigh them."""
    require("norm_type", norm_type, _ROOT_OF_SOFTPLUS)
    check(bias is None or bias.dtype == x.dtype, "takes a bias only of its scores' type")
    scores = torch.nn.functional.softplus(x.double()).sqrt()
    if tid2eid is None or input_ids is None:
        experts = (scores if bias is None else scores + bias).topk(k).indices
    else:
        check(input_ids.shape == x.shape[:1], f"has {len(input_ids)} ids for {len(x)} rows")
        experts = _looked_up(tid2eid, input_ids)
    weights = scores.gather(1, experts)
    weights = weights / (weights.sum(dim=-1, keepdim=True) + eps) * routed_scaling_factor
    return weights.to(x.dtype), experts.int(), scores.float()
