"""Give each micro-batch its own top-k indices.

Holds for: vllm-ascend 0.35.0rc1.
Why: a layer with no indexer reads what an earlier layer left in one buffer, and by then the other
micro-batch has silently written its own indices there.
Remove when: sparse attention keeps a buffer for each micro-batch.
"""

from typing import Any

import torch
from vllm.v1.worker.ubatching import dbo_current_ubatch_id
from vllm_ascend.models.deepseek_v4.indexer import DeepseekV4Indexer
from vllm_ascend.ops.mla import AscendMultiHeadLatentAttention


def _select(layer: Any, buffers: tuple[torch.Tensor, torch.Tensor]) -> None:
    layer.topk_indices_buffer = buffers[dbo_current_ubatch_id()]


def _shares_indices(module: torch.nn.Module) -> bool:
    if isinstance(module, AscendMultiHeadLatentAttention):
        return getattr(module.mla_attn.impl, "use_index_cache", False)
    return isinstance(module, DeepseekV4Indexer) and module.use_index_cache


def unshare(model: torch.nn.Module) -> None:
    """Point each layer at its half's buffer when called. Halves never take turns inside one."""
    layers = list(filter(_shares_indices, model.modules()))
    if layers:
        first: Any = layers[0].topk_indices_buffer
        buffers = first, torch.empty_like(first)
        for layer in layers:
            layer.register_forward_pre_hook(lambda called, _inputs: _select(called, buffers))
