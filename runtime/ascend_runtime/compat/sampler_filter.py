"""Put another top-k/top-p filter in vLLM's sampler.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: two modules import the filter by name, and the only hook replaces the whole sampler, per model.
Remove when: the sampler takes its filter from the platform.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu.sample import sampler, states


def replace_with(apply_top_k_top_p: Callable[..., Any]) -> None:
    """Make the sampler call this filter."""
    # Speculative decoding filters through `states`.
    sampler.apply_top_k_top_p = states.apply_top_k_top_p = apply_top_k_top_p
