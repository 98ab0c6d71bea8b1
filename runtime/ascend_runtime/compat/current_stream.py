"""Have vLLM's `current_stream()` name the stream that is current.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: it remembers its first answer, and learns of changes only through `torch.cuda.set_stream`,
which Ascend replaces. Building a `UBatchRunner` asks, so every later capture, the drafter's too,
would be on the default stream, which cannot be captured.
Remove when: Ascend's `set_stream` updates that memory.
"""

from typing import Any

import torch
from vllm.utils import torch_utils


class _NoMemory:
    @property
    def value(self) -> Any:
        return torch.npu.current_stream()


def install() -> None:
    """Make every later call in this process ask the device."""
    torch_utils._current_stream_tls = _NoMemory()  # type: ignore[assignment, unused-ignore]
