"""Keep a step whole if one request may read cache blocks that another is still writing.

Holds for: vLLM 0.35.0.
Why: the scheduler counts a block as cached once it is scheduled. If the reader lands in
the first micro-batch and the writer in the second, it silently reads an empty block.
Remove when: vLLM's runner keeps such a step whole.
"""

from typing import Any


def is_being_written(scheduled: Any, cache_config: Any) -> bool:
    """Tell whether a new request of this step may hit a block that the step completes."""
    readers = {r.req_id for r in scheduled.scheduled_new_reqs if r.num_computed_tokens > 0}
    if not readers or not cache_config.enable_prefix_caching:
        return False
    running = scheduled.scheduled_cached_reqs
    computed = dict(zip(running.req_ids, running.num_computed_tokens, strict=True))
    computed |= {r.req_id: r.num_computed_tokens for r in scheduled.scheduled_new_reqs}
    block = cache_config.block_size
    # Only full blocks are shared, so a writer is a request that completes one in this step.
    return any(
        computed[request] % block + tokens >= block and (len(readers) > 1 or request not in readers)
        for request, tokens in scheduled.num_scheduled_tokens.items()
    )
