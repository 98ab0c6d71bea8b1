"""Gated delta nets: a short causal convolution, then a recurrence over a matrix for each head.

These come in the package `fla_npu`, whose Python functions allocate a result and launch a kernel.
It is published only inside vllm-ascend's image, so there is no schema to read. Each function here
takes the options that vllm-ascend passes, and any other raises a TypeError.
"""

import itertools
from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor
from torch.nn import functional

from ascend_sandbox.npu.modules import NotEmulatedError, provide, refusing
from ascend_sandbox.npu.operators import registry
from ascend_sandbox.npu.operators.registry import check

NAMESPACE: Final = "fla_npu"
_UNMODELLED: Final = ("chunk_gated_delta_rule_fwd_h", "chunk_kda_fwd", "recurrent_kda")
_CHUNK: Final = 64
_LONGEST_RECURRENT_QUERY: Final = 8
_NORM_EPSILON: Final = 1e-6


def _require_types(dtypes: tuple[torch.dtype, ...], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check(tensor.dtype in dtypes, f"takes no {name} of {tensor.dtype}")


def convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    states: Tensor,
    starts: Tensor,
    slots: Tensor,
    has_state: Tensor | None,
    accepted: Tensor | None,
    skipped_slots: list[int],
    silu: bool,
    out: Tensor,
) -> None:
    """Convolve each request's rows, after the last rows that its slot of `states` remembers.

    With speculation a slot keeps every row of the step, and the next step reads on from the last
    that was accepted. Rows of `out` that belong to no request are left as they were.
    """
    _require_types((torch.bfloat16, torch.float16), x=x, weight=weight, conv_states=states)
    history = len(weight) - 1
    check(1 <= history <= 3, f"takes no width of {len(weight)}")
    for request, (start, end) in enumerate(itertools.pairwise(starts.tolist())):
        if start == end or (slot := int(slots[request])) in skipped_slots:
            continue
        check(0 <= slot < len(states) and start < end <= len(x), f"overruns in request {request}")
        state, rows = states[slot], x[start:end]
        first = 0 if accepted is None else int(accepted[request]) - 1
        check(0 <= first <= len(state) - history, f"cannot have accepted {first + 1} tokens")
        before = state[first : first + history]
        if has_state is not None and not has_state[request]:
            before = torch.zeros_like(before)
        joined = torch.cat([before, rows])
        result = (joined.float().unfold(0, len(weight), 1) * weight.float().T).sum(-1)
        if bias is not None:
            result += bias.float()
        result = functional.silu(result) if silu else result
        out[start:end] = result.view(len(rows), *out.shape[1:])
        kept = joined[-history:] if accepted is None else joined[1:]
        check(len(kept) <= len(state), f"has no room to remember {len(rows)} tokens")
        state[: len(kept)] = kept


def _for_value_heads(rows: Tensor, heads: int, normalise: bool) -> Tensor:
    """Queries or keys in float32, each repeated for the value heads that share it."""
    wide = rows.float()
    if normalise:
        wide = wide * torch.rsqrt(wide.square().sum(-1, keepdim=True) + _NORM_EPSILON)
    return wide.repeat_interleave(heads // rows.shape[1], dim=1)


def _advance(state: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> None:
    """Take one token into a state of [heads, value width, key width]."""
    state *= decay[:, None, None]
    surprise = value[:, :, None] - state @ key[:, :, None]
    state.addcmul_(beta[:, None, None] * surprise, key[:, None, :])


def recur(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    states: Tensor,
    lengths: Tensor,
    slots: Tensor,
    accepted: Tensor | None,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    scale: float,
    normalise: bool,
    beta_is_raw: bool,
    out: Tensor,
) -> None:
    """Decode: store the state after every token, and start from that of the last accepted one.

    `lengths` begins with the first request's offset. `slots` has an entry for each token, or a row
    for each request.
    """
    _require_types((torch.bfloat16,), query=query, key=key, value=value, beta=beta)
    _require_types((torch.bfloat16, torch.float32), state=states)
    _require_types((torch.int32,), lengths=lengths, indices=slots, num_accepted_tokens=accepted)
    _require_types((torch.float32,), A_log=a_log, dt_bias=dt_bias, g=g if a_log is None else None)
    check(slots.dim() == 2 or len(slots) == len(value), "needs a state index for each token")
    if a_log is not None:
        g = -a_log.exp() * functional.softplus(g.float() + dt_bias)
    decay, beta = g.exp(), beta.float().sigmoid() if beta_is_raw else beta.float()
    query, key = (_for_value_heads(each, value.shape[1], normalise) for each in (query, key))
    for request, (start, end) in enumerate(itertools.pairwise(lengths.cumsum(0).tolist())):
        if start == end:
            continue
        own = (slots[request] if slots.dim() == 2 else slots[start:end]).tolist()
        last = 0 if accepted is None else int(accepted[request]) - 1
        fits = end - start <= min(len(own), _LONGEST_RECURRENT_QUERY) and end <= len(value)
        check(fits and 0 <= last < len(own) and min(own) >= 0, f"overruns in request {request}")
        state = states[own[last]].to(torch.float32, copy=True)
        for slot, token in zip(own, range(start, end), strict=False):
            _advance(state, key[token], value[token].float(), decay[token], beta[token])
            out[token] = (state @ query[token, :, :, None]).squeeze(-1) * scale
            states[slot] = state


def recur_over_prompts(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial: Tensor,
    starts: list[int],
    scale: float,
    normalise: bool,
    out: Tensor,
    final: Tensor,
) -> None:
    """Prefill. The kernel works in chunks, which changes only its rounding."""
    _require_types((torch.bfloat16,), q=query, k=key, v=value)
    _require_types((torch.float32,), g=g)
    check(starts[-1] == len(value) and len(starts) == len(initial) + 1, "has the wrong cu_seqlens")
    query, key = (_for_value_heads(each, value.shape[1], normalise) for each in (query, key))
    value, decay, beta = value.float(), g.exp(), beta.float()
    for request, (start, end) in enumerate(itertools.pairwise(starts)):
        check(start < end, "takes no empty sequence")
        state = initial[request].to(torch.float32, copy=True)
        for token in range(start, end):
            _advance(state, key[token], value[token], decay[token], beta[token])
            out[token] = (state @ query[token, :, :, None]).squeeze(-1) * scale
        final[request] = state


# Each kernel, and the arguments that it writes.
_KERNELS: Final[dict[Callable[..., None], tuple[str, ...]]] = {
    convolve: ("states", "out"),
    recur: ("states", "out"),
    recur_over_prompts: ("out", "final"),
}
_launch: Any = getattr(torch.ops, NAMESPACE)


def _only(function: str, **options: tuple[Any, Any]) -> None:
    """Raise unless each option, given as (its value, the modelled value), is modelled."""
    for name, (value, modelled) in options.items():
        if value != modelled:
            raise NotEmulatedError(f"{NAMESPACE} {function} with {name}={value!r}")


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor,
    activation: str | None,
    pad_slot_id: int,
    null_block_id: int,
    head_num: int,
) -> Tensor:
    """Convolve prompts. With `head_num`, the result is [heads, tokens, width]."""
    tokens, width = x.shape
    out = x.new_empty((head_num, tokens, width // head_num) if head_num else (tokens, width))
    requests = query_start_loc, cache_indices, has_initial_state, None
    skipped, by_token = [pad_slot_id, null_block_id], out.transpose(0, 1) if head_num else out
    _launch.convolve(x, weight, bias, conv_states, *requests, skipped, bool(activation), by_token)
    return out


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None,
    activation: str | None,
    conv_state_indices: Tensor,
    query_start_loc: Tensor,
    max_query_len: int,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: Tensor | None = None,
) -> Tensor:
    """Convolve the tokens of a decode step."""
    requests = query_start_loc, conv_state_indices, None, num_accepted_tokens
    _launch.convolve(x, weight, bias, conv_state, *requests, [null_block_id], bool(activation), out)
    return out


def recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    g: Tensor,
    beta: Tensor,
    scale: float,
    actual_seq_lengths: Tensor,
    ssm_state_indices: Tensor,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    A_log: Tensor | None = None,  # noqa: N803
    dt_bias: Tensor | None = None,
) -> Tensor:
    """Run a decode step. vllm-ascend reads this signature to learn what the kernel can fuse."""
    out = value.new_empty(value.shape)
    requests = actual_seq_lengths, ssm_state_indices, num_accepted_tokens
    gate = (A_log, dt_bias) if use_gate_in_kernel else (None, None)
    fused = use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel
    _launch.recur(query, key, value, g, beta, state, *requests, *gate, scale, *fused, out)
    return out


def chunk_gated_delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor,
    output_final_state: bool,
    chunk_size: int,
    cu_seqlens: tuple[int, ...],
    chunk_indices: tuple[int, ...],
    scale: float,
    layout: str,
    use_exp2: bool,
    use_qk_l2norm_in_kernel: bool,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    disable_recompute: bool,
    state_v_first: bool,
) -> tuple[Tensor, Tensor]:
    """Run packed prompts. Whatever the layout of q, k and v, tokens come first in the result."""
    _only(
        "chunk_gated_delta_rule_fwd",
        output_final_state=(output_final_state, True),
        chunk_size=(chunk_size, _CHUNK),
        use_exp2=(use_exp2, False),
        use_beta_sigmoid_in_kernel=(use_beta_sigmoid_in_kernel, False),
        allow_neg_eigval=(allow_neg_eigval, False),
        state_v_first=(state_v_first, True),
    )
    chunks = [
        number
        for request, (start, end) in enumerate(itertools.pairwise(cu_seqlens))
        for chunk in range(-((start - end) // chunk_size))
        for number in (request, chunk)
    ]
    check(list(chunk_indices) == chunks, "chunk_gated_delta_rule_fwd has the wrong chunk_indices")
    q, k, v = ({"BSND": x[0], "BNSD": x[0].transpose(0, 1)}[layout] for x in (q, k, v))
    out, final = v.new_empty(v.shape), torch.empty_like(initial_state)
    options = list(cu_seqlens), scale, use_qk_l2norm_in_kernel
    _launch.recur_over_prompts(q, k, v, g[0], beta[0], initial_state, *options, out, final)
    return out[None], final


def install() -> None:
    """Make the kernels operators of torch, so that graphs capture them, and provide the package."""
    for kernel, written in _KERNELS.items():
        registry.define(NAMESPACE, kernel, written)
    provide("fla_npu")
    provide("fla_npu.ops")
    provide(
        "fla_npu.ops.ascendc",
        causal_conv1d_fn=causal_conv1d_fn,
        causal_conv1d_update=causal_conv1d_update,
        chunk_gated_delta_rule_fwd=chunk_gated_delta_rule_fwd,
        recurrent_gated_delta_rule=recurrent_gated_delta_rule,
        **{name: refusing(f"{NAMESPACE} {name}") for name in _UNMODELLED},
    )
