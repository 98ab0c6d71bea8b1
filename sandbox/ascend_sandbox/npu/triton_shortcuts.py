"""torch versions of the kernels that dominate an interpreted step.

Each takes the kernel's arguments and returns False for a case it leaves to
the interpreter. Tests hold each to the kernel that it replaces.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Final

import torch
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


def _split_gated_heads(call: SimpleNamespace) -> bool:
    """Qwen3.5's full attention: split the projection, then normalise and rotate by M-RoPE."""
    others = call.HAS_INDEXER or call.HAS_BIAS or call.GATHER_CACHE or call.WEIGHT_OFFSET
    if others or not (call.GATE_SIZE and call.IS_INTERLEAVED):
        return False
    gated, key, value = call.in_qkv_ptr.split([2 * call.Q_SIZE, call.KV_SIZE, call.KV_SIZE], dim=1)
    query, gate = gated.unflatten(1, (-1, 2, call.HEAD_SIZE)).unbind(2)
    call.out_gate_ptr.copy_(gate.flatten(1))
    call.out_v_ptr.copy_(value)
    # Frequencies take turns among time, height and width, until the last two have had their share.
    by_axis = call.cos_sin_ptr.float().unflatten(-1, (2, -1))
    angles = by_axis[0].clone()
    for axis, share in ((1, call.mrope_section_h), (2, call.mrope_section_w)):
        angles[..., axis : 3 * share : 3] = by_axis[axis, ..., axis : 3 * share : 3]
    cos, sin = angles.chunk(2, dim=1)
    for heads, weight, out in (
        (query, call.q_weight_ptr, call.out_q_ptr),
        (key.unflatten(1, (-1, call.HEAD_SIZE)), call.k_weight_ptr, call.out_k_ptr),
    ):
        normed = torch.rms_norm(heads.float(), [call.HEAD_SIZE], weight.float(), call.EPS)
        first, second = normed[..., : call.ROPE_DIM].chunk(2, dim=-1)
        turned = first * cos - second * sin, second * cos + first * sin
        out.copy_(torch.cat([*turned, normed[..., call.ROPE_DIM :]], dim=-1).flatten(1))
    return True


def _split_delta_net_inputs(call: SimpleNamespace) -> bool:
    call.mixed_qkv_ptr.copy_(call.mixed_qkvz_ptr[:, : call.QKV_WIDTH])
    call.b_ptr.copy_(call.mixed_ba_ptr[:, : call.BA_WIDTH])
    call.a_ptr.copy_(call.mixed_ba_ptr[:, call.BA_WIDTH :])
    call.core_attn_out_ptr.zero_()
    return True


def _gather_states(call: SimpleNamespace) -> bool:
    wanted = call.has_initial_state_ptr
    call.output_ptr.zero_()
    call.output_ptr[wanted] = call.state_ptr[call.indices_ptr[wanted]].to(call.output_ptr.dtype)
    return True


def _scatter_states(call: SimpleNamespace) -> bool:
    call.state_ptr[call.indices_ptr] = call.source_ptr.to(call.state_ptr.dtype)
    return True


SHORTCUTS: Final[dict[str, Callable[[SimpleNamespace], bool]]] = {
    "_triton_rope": _rotary_embedding,
    "_triton_rope_siso": _rotary_embedding_of_one,
    "split_qkv_rmsnorm_mrope_kernel": _split_gated_heads,
    "fused_gdn_prepare_kernel": _split_delta_net_inputs,
    "_gather_ssm_states_kernel": _gather_states,
    "_scatter_ssm_states_kernel": _scatter_states,
    "_categorical_prepare_mass_kernel": _skip_greedy_masses,
    "_categorical_sample_kernel": _sample_greedily,
    "_topk_log_softmax_kernel": _log_probabilities,
    "_ranks_kernel": _ranks,
}
