"""Classify each micro-batch by its own requests.

Holds for: vllm-ascend 0.35.0rc1.
Why: a slice keeps the whole batch's `attn_state`. Under `PrefillNoCache` attention
ignores the cache, so a prompt that straddles the split silently loses its first half.
Remove when: slicing an `AscendInputBatch` recomputes the state.
"""

from typing import Any

from vllm_ascend.worker.v2.attn_utils import build_attn_state


def recompute(batch: Any, config: Any, in_graph: bool) -> None:
    """Set the state of a micro-batch. In a graph it stays that of the decode that was cut."""
    if in_graph:  # A dummy batch would count as a prefill with no cache, and be captured as one.
        return
    scheduled = batch.num_scheduled_tokens
    lengths = batch.seq_lens_cpu_upper_bound.numpy()
    batch.attn_state = build_attn_state(config, lengths, batch.num_reqs, scheduled, scheduled)
