"""Times our top-k/top-p kernel beside the vendor's fused one, on the same logits."""

import statistics
import time
from collections.abc import Callable
from typing import Any, Final

import torch
import torch_npu

from ascend_runtime.ops import sampler

# DeepSeek's vocabulary, and Qwen's usual sampling settings.
_ROWS, _VOCABULARY, _K, _P = 16, 129_280, 20, 0.95
_MOST_ROUNDS: Final = 51
_ENOUGH_SECONDS: Final = 2


def _seconds(apply: Callable[..., Any], logits: torch.Tensor, **limits: torch.Tensor) -> float:
    # Ours filters in place, so each call gets a copy.
    fresh = logits.clone()
    torch.npu.synchronize()
    start = time.perf_counter()
    apply(fresh, **limits)
    torch.npu.synchronize()
    return time.perf_counter() - start


def compare(device: torch.device) -> str:
    """Report the median time of each, from alternating calls after one to warm up."""
    generator = torch.Generator().manual_seed(0)
    logits = (3 * torch.randn(_ROWS, _VOCABULARY, generator=generator)).to(device)
    k = torch.full((_ROWS,), _K, dtype=torch.int32, device=device)
    p = torch.full((_ROWS,), _P, dtype=torch.float32, device=device)
    filters = sampler.Filter(), torch_npu.npu_top_k_top_p

    def one_round() -> list[float]:
        return [_seconds(apply, logits, k=k, p=p) for apply in filters]

    one_round()
    rounds = [one_round()]
    while len(rounds) < _MOST_ROUNDS and sum(map(sum, rounds)) < _ENOUGH_SECONDS:
        rounds.append(one_round())
    ours, vendors = map(statistics.median, zip(*rounds, strict=True))
    return (
        f"ours {ours * 1e6:.0f} µs, npu_top_k_top_p {vendors * 1e6:.0f} µs, for {_ROWS} rows of "
        f"{_VOCABULARY} with k={_K} and p={_P}; medians of {len(rounds)}"
    )
