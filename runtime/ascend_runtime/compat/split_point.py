"""Cut a step between two requests' drafts, and never through one's.

Holds for: vLLM 0.35.0.
Why: vLLM cuts an eager step at its middle token. A recurrent layer has to see all of a request's
drafts in one call, or it cannot go back to the last one that is accepted.
Remove when: `UBatchRunner.prepare` takes the place of the cut.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from vllm.v1.worker import ubatch_utils
from vllm.v1.worker.gpu import ubatch_utils as runners_utils
from vllm.v1.worker.gpu.model_runner import sort_batch_req_ids


def beside_drafts(scheduled: Any, decode_length: int) -> int | None:
    """Return the allowed cut that is nearest to the middle, or None if there is none."""
    tokens, total = scheduled.num_scheduled_tokens, scheduled.total_num_scheduled_tokens
    if set(tokens.values()) == {decode_length}:
        return len(tokens) // 2 * decode_length or None
    order = sort_batch_req_ids(tokens, scheduled.scheduled_spec_decode_tokens, decode_length)
    ends, middle = np.cumsum([tokens[request] for request in order]), total // 2
    index = int(ends.searchsorted(middle, side="right"))
    end, length = int(ends[index]), tokens[order[index]]
    if length > decode_length:  # Only a prompt is this long.
        return int(middle)
    inside = [cut for cut in (end - length, end) if 0 < cut < total]
    return min(inside, key=lambda cut: abs(cut - middle), default=None)


def choose_with(first_half: Callable[[], int]) -> None:
    """Have vLLM give the first micro-batch as many tokens as this function says."""

    def create(*args: Any, split_point: Any) -> Any:
        return ubatch_utils.maybe_create_ubatch_slices(*args, split_point=first_half())  # type: ignore[misc, unused-ignore]

    runners_utils.maybe_create_ubatch_slices = create  # type: ignore[attr-defined, assignment, unused-ignore]
