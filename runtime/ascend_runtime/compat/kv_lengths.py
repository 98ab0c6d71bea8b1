"""Give each micro-batch its own KV lengths.

Holds for: vLLM 0.30.0 with vllm-ascend 0.30.0rc2.
Why: vLLM's slicing does not know Ascend's `seq_lens_np`, so the second micro-batch
silently reads the first one's lengths.
Remove when: slicing an `AscendInputBatch` slices that field.
"""

from typing import Any


def reslice(batch: Any) -> None:
    # The bound is exact without speculation, which an FFN role refuses.
    batch.seq_lens_np = batch.seq_lens_cpu_upper_bound.numpy()
