"""A forward context for one stage, with the fields that Ascend's layers read.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: `UBatchRunner` builds contexts without the platform's additions, so MLA finds no
token count. Ascend's `mc2_mask` is a view of one buffer, which the next stage rewrites.
Remove when: micro-batch contexts go through `set_additional_forward_context`.
"""

from typing import Any

import torch
from vllm.forward_context import get_forward_context, set_forward_context


def for_stage(
    config: Any, tokens: int, tokens_across_dp: torch.Tensor, metadata: Any = None, **fields: Any
) -> Any:
    """Return a context that stays valid while other stages' contexts are made."""
    with set_forward_context(
        metadata, config, num_tokens=tokens, num_tokens_across_dp=tokens_across_dp, **fields
    ):
        context = get_forward_context()
    if (mask := context.additional_kwargs.get("mc2_mask")) is not None:
        context.additional_kwargs["mc2_mask"] = mask.clone()
    return context
