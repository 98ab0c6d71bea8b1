"""Build each micro-batch's metadata for layers that keep a recurrent state.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: a hybrid model's state asks only the first micro-batch's builders, which keep their results in
buffers, so the second half would overwrite the first's. With prefix caching it also looks states up
from the batch's first row, and by each half's own lengths. A prompt that is cut in two would then
leave its state in one block and look for it in another.
Remove when: `AscendMambaHybridModelState.prepare_attn` takes a second micro-batch.
"""

import copy
from typing import Any

import torch
from vllm.v1.kv_cache_interface import MambaSpec


def without_states(groups: list[list[Any]]) -> list[list[Any]]:
    """Return only the attention groups that cache keys and values."""
    return [[g for g in each if not isinstance(g.kv_cache_spec, MambaSpec)] for each in groups]


def with_own_buffers(group: Any, state: Any) -> Any:
    """Copy an attention group, so that building with one leaves the other's metadata intact."""
    twin = copy.copy(group)
    if isinstance(group.kv_cache_spec, MambaSpec):
        twin.create_metadata_builders(state.vllm_config, state.device)
    elif group.kernel_block_table is not None:
        twin.kernel_block_table = torch.zeros_like(group.kernel_block_table)
    return twin


def _with_settled_drafts(config: Any) -> Any:
    """Each build asks how many tokens are drafted, and vLLM resolves a class by name to answer."""
    settled = copy.copy(config)
    known = {"num_scheduled_spec_tokens": config.num_scheduled_spec_tokens}
    settled.__class__ = type(type(config).__name__, (type(config),), known)
    return settled


class Halves:
    """Stands in for a hybrid model's state while the halves of a step are prepared."""

    def __init__(self, state: Any, groups: list[list[Any]]) -> None:
        self._state = state
        self._groups = groups, [[with_own_buffers(g, state) for g in each] for each in groups]
        self._indices: torch.Tensor | None = None
        state.vllm_config = _with_settled_drafts(state.vllm_config)

    def begin(self, whole: Any) -> None:
        """Find where the runner has put each request's state for this step."""
        if self._state.prefix_caching:
            find = self._state._mamba_ctx.compute_aligned_state_indices
            self._indices = find(whole.seq_lens, whole.num_reqs_after_padding)

    def prepare_attn(
        self,
        half: Any,
        mode: Any,
        block_tables: Any,
        slot_mappings: Any,
        _groups: Any,
        cache: Any,
        *,
        ubatch_idx: int,
        for_capture: bool,
    ) -> Any:
        """Build one half's metadata. Both have a row for a request that is cut in two."""
        state, groups = self._state, self._groups[ubatch_idx]
        if self._indices is not None:
            count = half.num_reqs_after_padding
            rows = self._indices[:, -count:] if ubatch_idx else self._indices[:, :count]
            for number, own in zip(state._mamba_ctx.mamba_group_ids, rows.unbind(), strict=True):
                for group in groups[number]:
                    group.metadata_builders[0].mamba_aligned_state_indices = own
        # Or it would look the states up again.
        caching, state.prefix_caching = state.prefix_caching, False
        try:
            return state.prepare_attn(
                half, mode, block_tables, slot_mappings, groups, cache, for_capture
            )
        finally:
            state.prefix_caching = caching
