"""Let a micro-batch thread prepare for capture without cuBLAS.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: the thread calls `torch.cuda.current_blas_handle`, which Ascend does not redirect.
It dies before it reaches its barrier, and start-up hangs.
Remove when: that call is made on CUDA only, or Ascend redirects it.
"""

import torch


def install() -> None:
    """Make the call do nothing in this process, which has no CUDA device."""
    torch.cuda.current_blas_handle = lambda: None
