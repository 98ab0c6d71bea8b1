"""torch versions of the kernels that dominate an interpreted step.

Each takes the kernel's arguments and returns False for a case it leaves to
the interpreter. Tests hold each to the kernel that it replaces.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Final

from torch import Tensor


def _rotate(call: SimpleNamespace, heads: Tensor, cos: Tensor, sin: Tensor) -> None:
    rotary = heads[..., : call.rope_dim]
    if call.IS_NEOX_STYLE:
        first, second = rotary.chunk(2, dim=-1)
    else:
        first, second = rotary[..., 0::2], rotary[..., 1::2]
    rotated_first = first * cos - second * sin
    second.copy_(second * cos + first * sin)
    first.copy_(rotated_first)


def _rotary_embedding(call: SimpleNamespace) -> bool:
    if not call.USE_COS_SIN:
        return False
    cos, sin = call.cos_sin_ptr[call.pos_ptr].float().unsqueeze(1).chunk(2, dim=-1)
    for heads in (call.q_ptr, call.k_ptr):
        _rotate(call, heads, cos, sin)
    return True


def _rotary_embedding_of_one(call: SimpleNamespace) -> bool:
    if call.USE_COS_SIN:
        return False
    pairs = call.rope_dim // 2
    cos, sin = (angles[:, None, :pairs].float() for angles in (call.cos_ptr, call.sin_ptr))
    _rotate(call, call.qk_ptr, cos, sin)
    return True


def _all_greedy(call: SimpleNamespace) -> bool:
    return not call.temp_ptr[call.expanded_idx_mapping_ptr.long()].any()


def _skip_greedy_masses(call: SimpleNamespace) -> bool:
    return call.logits_cache_ptr is None and _all_greedy(call)


def _sample_greedily(call: SimpleNamespace) -> bool:
    if not _all_greedy(call):
        return False
    call.sampled_ptr.copy_(call.logits_ptr.argmax(dim=-1))
    return True


def _log_probabilities(call: SimpleNamespace) -> bool:
    call.output_ptr.copy_(call.logits_ptr.float().log_softmax(-1).gather(-1, call.topk_ids_ptr))
    return True


def _ranks(call: SimpleNamespace) -> bool:
    chosen = call.logits_ptr.gather(-1, call.token_ids_ptr.long().view(-1, 1))
    call.output_ptr.copy_((call.logits_ptr >= chosen).sum(-1))
    return True


SHORTCUTS: Final[dict[str, Callable[[SimpleNamespace], bool]]] = {
    "_triton_rope": _rotary_embedding,
    "_triton_rope_siso": _rotary_embedding_of_one,
    "_categorical_prepare_mass_kernel": _skip_greedy_masses,
    "_categorical_sample_kernel": _sample_greedily,
    "_topk_log_softmax_kernel": _log_probabilities,
    "_ranks_kernel": _ranks,
}
