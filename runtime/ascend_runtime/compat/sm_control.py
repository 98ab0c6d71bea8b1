"""Build a `UBatchRunner` without reserving CUDA multiprocessors for communication.

Holds for: vLLM 0.35.0.
Why: `create_sm_control_context` asserts a CUDA or ROCm platform.
Remove when: it returns an empty context on other platforms.
"""

import contextlib
from collections.abc import Iterator

from vllm.v1.worker.gpu import ubatch_utils


@contextlib.contextmanager
def absent() -> Iterator[None]:
    """Within this, a new runner reserves nothing."""
    upstream = ubatch_utils.create_sm_control_context
    ubatch_utils.create_sm_control_context = lambda _parallel_config: contextlib.nullcontext()
    try:
        yield
    finally:
        ubatch_utils.create_sm_control_context = upstream
