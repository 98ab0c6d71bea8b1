"""Update a split graph's attention tasks from the metadata of both its halves.

Holds for: vllm-ascend 0.35.0rc1.
Why: a replay reads `model_state.attn_metadata`, which holds only the half that was built last.
The graph expects an answer for each time that a layer was captured, and `ContextSource` gives one.
Remove when: Ascend's graph manager takes a list of micro-batches' metadata.
"""

from typing import Any

from vllm_ascend.worker.v2 import aclgraph_utils


class _EachHalf:
    def __init__(self, metadata: Any) -> None:
        self._halves = metadata if isinstance(metadata, list) else [metadata]

    def get(self, provider: Any) -> list[Any]:
        return [provider.resolve(half) for half in self._halves]


def install() -> None:
    """Have the graph manager of this process read split and unsplit metadata alike."""
    aclgraph_utils.ContextSource = _EachHalf  # type: ignore[misc, assignment, unused-ignore]


def publish(model_state: Any, halves: list[dict[str, Any]]) -> None:
    """Leave both halves where the next replay looks."""
    model_state.attn_metadata = halves
