"""Build a second micro-batch's attention metadata as if it were the first.

Holds for: vllm-ascend 0.35.0rc1.
Why: `AscendModelState.prepare_attn` asserts index 0. The index only selects a metadata
builder, and the GQA and MLA builders keep nothing between builds.
Remove when: the assertion is gone.
"""

from typing import Any


def prepare_attn(state: Any, *args: Any, ubatch_idx: int, **kwargs: Any) -> Any:
    """Call the model state's method of this name, whatever the index."""
    return state.prepare_attn(*args, ubatch_idx=0, **kwargs)
