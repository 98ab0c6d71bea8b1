"""What each operator must compute, in plain torch on the CPU."""

import math

import torch

_LARGEST = torch.finfo(torch.float32).max


def top_k_top_p(logits: torch.Tensor, k: torch.Tensor, p: torch.Tensor) -> torch.Tensor:
    """A copy with -inf for what is dropped: vLLM's filter, but keeping all ties at the boundary.

    `k` outside 1 to vocabulary - 1 is off, and so is `p` of 1 or more. A row with both off is
    unchanged. In any other, NaN counts as -inf, and +inf as the largest float when weighing.
    """
    logits, k, p = logits.cpu(), k.cpu().long()[:, None], p.cpu().double()[:, None]
    length = logits.shape[1]
    by_k, by_p = (k > 0) & (k < length), p < 1
    values = logits.double().masked_fill(logits.isnan(), -math.inf)
    ranked = values.sort(descending=True).values
    kth = ranked.gather(1, torch.where(by_k, k, length) - 1)

    finite = ranked.clamp(max=_LARGEST)
    mass = (finite - finite[:, :1].clamp(min=-_LARGEST)).exp() * (ranked >= kth)
    reached = mass.cumsum(1)
    last = (reached < p * reached[:, -1:]).sum(1, keepdim=True).clamp(max=length - 1)
    threshold = torch.where(by_p, ranked.gather(1, last), kth)

    dropped = (by_k | by_p) & (logits.isnan() | (values < threshold))
    return logits.masked_fill(dropped, -math.inf)


def wrong_top_k_top_p_rows(
    filtered: torch.Tensor,
    logits: torch.Tensor,
    k: torch.Tensor,
    p: torch.Tensor,
    tolerance: float = 2e-6,
) -> list[int]:
    """The rows that match the reference for no p within `tolerance`, the error of float32 sums."""
    filtered, logits, p = filtered.cpu(), logits.cpu(), p.cpu().double()
    least = top_k_top_p(logits, k, torch.where(p < 1, p - tolerance, p))
    most = top_k_top_p(logits, k, torch.where(p < 1, p + tolerance, p))
    same_as_least, same_as_most = (
        (filtered == bound) | (filtered.isnan() & bound.isnan()) for bound in (least, most)
    )
    lowest_kept = filtered.masked_fill(~(filtered > -math.inf), math.inf).amin(1, keepdim=True)
    has_gap = (logits >= lowest_kept) & (filtered != logits)
    wrong = ~(same_as_least | same_as_most) | has_gap
    return list(wrong.any(1).nonzero().flatten().tolist())


def attention_to_ffn(rows: list[torch.Tensor], counts: list[int]) -> torch.Tensor:
    """Each attention rank's rows, filled up with zeros to its count, joined in order."""
    return torch.cat(
        [
            torch.nn.functional.pad(given.cpu(), (0, 0, 0, count - len(given)))
            for given, count in zip(rows, counts, strict=True)
        ]
    )


def ffn_to_attention(rows: torch.Tensor, counts: list[int]) -> list[torch.Tensor]:
    """Each attention rank's part of the FFN's answer."""
    return list(rows.cpu().split(counts))
