"""Let our runner decide each step's shape, in place of vLLM's data-parallel vote.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: that vote never splits at one rank, lets an idle rank's dummy token veto a split,
and is skipped on some KV consumers. The runner has no method to override for it.
Remove when: it does, or the vote splits in those cases.
"""

from collections.abc import Callable
from typing import Any

from vllm.v1.worker.gpu import model_runner


def decide_with(decide: Callable[[int, int, bool, bool, bool], Any]) -> None:
    """Have every step call `decide(requests, tokens, may_split, only_decodes, need_eager)`."""

    def dispatch(
        _graphs: Any,
        num_reqs: int,
        num_tokens: int,
        *_args: Any,
        allow_ubatching: bool,
        uniform_decode: bool,
        need_eager: bool,
        **_kwargs: Any,
    ) -> Any:
        return decide(num_reqs, num_tokens, allow_ubatching, uniform_decode, need_eager)

    model_runner.dispatch_cg_and_sync_dp = dispatch
