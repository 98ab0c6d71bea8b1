"""Give the drafter the whole batch's attention metadata after a split step.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: it reuses the step's metadata, and a split step leaves None. MLA takes that for a
profiling run, answers zeros and writes no KV, so drafts silently change.
Remove when: the runner builds it for the drafter.
"""

from typing import Any

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu.attn_utils import build_slot_mappings_by_layer


def restore(runner: Any, mode: CUDAGraphMode, block_tables: Any, slot_mappings: Any) -> None:
    """Build what an unsplit step would have left, from the split step's unsliced inputs."""
    state, cache = runner.execute_model_state, runner.kv_cache_config
    groups = runner.ubatch_runner.drafters_groups
    with torch.inference_mode():  # Builders write to buffers that they made in this mode.
        metadata = runner.model_state.prepare_attn(
            state.input_batch, mode, block_tables, slot_mappings, groups, cache
        )
    runner.execute_model_state = state._replace(
        attn_metadata=metadata,
        slot_mappings_by_layer=build_slot_mappings_by_layer(slot_mappings, cache),
    )
