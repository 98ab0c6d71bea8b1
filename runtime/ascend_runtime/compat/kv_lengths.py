"""Give each micro-batch its own KV lengths.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: vLLM's slicing does not know Ascend's `seq_lens_np`, so the second micro-batch
silently reads the first one's lengths.
Remove when: slicing an `AscendInputBatch` slices that field.
"""

from typing import Any


def reslice(batch: Any) -> None:
    """Take the lengths from vLLM's upper bound, which Ascend keeps exact under speculation too."""
    batch.seq_lens_np = batch.seq_lens_cpu_upper_bound.numpy()
