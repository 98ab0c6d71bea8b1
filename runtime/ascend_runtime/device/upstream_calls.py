"""One call of each upstream operator that serving relies on, in the form that vllm-ascend uses.

Shapes are those of real models, since a chip's kernels accept few others.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

_BLOCK, _BLOCKS, _TOKENS, _HIDDEN, _EXPERTS = 128, 8, 37, 2048, 8
_HEAD, _LATENT, _ROPE = 128, 512, 64
_CAUSAL = 3
_NOT_310P = ("A2", "A3", "A5")
# A5 runs none of vllm-ascend's own kernels, and 310P has another set.
_WITH_CUSTOM_KERNELS = ("A2", "A3")


@dataclass(frozen=True)
class Call:
    """One operator, the arguments to try it with, and the chips that have it."""

    title: str
    # As under `torch.ops`.
    operator: str
    arguments: dict[str, Any]
    # What to compare: results by position, and arguments that are written to by name.
    compared: tuple[int | str, ...] = (0,)
    chips: tuple[str, ...] = _NOT_310P


class _Values:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype, self._generator = dtype, torch.Generator().manual_seed(0)

    def __call__(self, *shape: int, scale: float = 1) -> torch.Tensor:
        return (scale * torch.randn(shape, generator=self._generator)).to(self.dtype)

    def order(self, length: int) -> torch.Tensor:
        return torch.randperm(length, generator=self._generator)

    def turn(self, *shape: int) -> tuple[torch.Tensor, torch.Tensor]:
        angles = self(*shape, scale=3).float()
        return angles.cos().to(self.dtype), angles.sin().to(self.dtype)


def _attention(random: _Values) -> Iterator[Call]:
    v1 = "npu.npu_fused_infer_attention_score"
    table = random.order(_BLOCKS)[:6].view(2, 3).int()
    shared = {
        "atten_mask": torch.ones(2048, 2048).triu(1).to(torch.int8),
        "num_heads": 16,
        "num_key_value_heads": 2,
        "scale": _HEAD**-0.5,
        "input_layout": "TND",
        "sparse_mode": _CAUSAL,
        "block_size": _BLOCK,
    }
    packed = {name: random(150, 2, _HEAD) for name in ("key", "value")}
    packed |= {"actual_seq_lengths": [19, 150], "actual_seq_lengths_kv": [19, 150]}
    yield Call("attention v1, prefill", v1, shared | packed | {"query": random(150, 16, _HEAD)})
    paged = {name: random(_BLOCKS, _BLOCK, 2 * _HEAD) for name in ("key", "value")}
    paged |= {"block_table": table, "actual_seq_lengths_kv": [77, 300]}
    for title, ends in (("paged prefill", [40, 170]), ("paged decode", [1, 2])):
        query = {"query": random(ends[-1], 16, _HEAD), "actual_seq_lengths": ends}
        yield Call(f"attention v1, {title}", v1, shared | paged | query)
    latent = {name: random(150, 16, _HEAD) for name in ("query", "key", "value")}
    latent |= {name: random(150, 16, _ROPE) for name in ("query_rope", "key_rope")}
    latent |= {"num_key_value_heads": 16, "block_size": 0, "softmax_lse_flag": True}
    yield Call("attention v1, MLA prefill", v1, shared | packed | latent, (0, 1))
    cache = random(_BLOCKS, 1, _BLOCK, _LATENT)
    decode = {
        "query": random(2, 16, 1, _LATENT),
        "key": cache,
        "value": cache,
        "query_rope": random(2, 16, 1, _ROPE),
        "key_rope": random(_BLOCKS, 1, _BLOCK, _ROPE),
        "actual_seq_kvlen": [77, 300],
        "block_table": table,
        "num_query_heads": 16,
        "num_key_value_heads": 1,
        "softmax_scale": (_HEAD + _ROPE) ** -0.5,
        "input_layout": "BNSD_NBSD",
        "sparse_mode": 0,
        "block_size": _BLOCK,
    }
    yield Call("attention v2, paged MLA decode", f"{v1}_v2", decode)


def _kv_writes(random: _Values) -> Iterator[Call]:
    slots = random.order(_BLOCKS * _BLOCK)[:_TOKENS]
    write = {name: random(_TOKENS, 2, _HEAD) for name in ("key", "value")}
    write |= {name: random(_BLOCKS, _BLOCK, 2, _HEAD) for name in ("key_cache", "value_cache")}
    write |= {"slot_mapping": slots.int(), "cache_mode": "Norm"}
    yield Call("KV write", "npu.npu_scatter_pa_kv_cache", write, ("key_cache", "value_cache"))
    cos, sin = random.turn(_TOKENS, 1, 1, _ROPE)
    latent = {
        "kv": random(_TOKENS, 1, 1, _LATENT + _ROPE),
        "gamma": random(_LATENT),
        "cos": cos,
        "sin": sin,
        "index": slots,
        "k_cache": random(_BLOCKS, _BLOCK, 1, _ROPE),
        "ckv_cache": random(_BLOCKS, _BLOCK, 1, _LATENT),
        "epsilon": 1e-6,
        "cache_mode": "PA",
    }
    yield Call("KV write, MLA", "npu.npu_kv_rmsnorm_rope_cache", latent, ("k_cache", "ckv_cache"))


def _rotary(random: _Values) -> Iterator[Call]:
    cos, sin = random.turn(1, _TOKENS, 1, _HEAD)
    halves = {"input": random(1, _TOKENS, 16, _HEAD), "r1": cos, "r2": sin, "rotary_mode": "half"}
    yield Call("RoPE", "npu.npu_rotary_mul", halves)
    cos, sin = random.turn(_TOKENS, 1, 1, _ROPE)
    lanes = {"x": random(_TOKENS, 16, 1, _ROPE), "cos": cos, "sin": sin}
    yield Call("RoPE, interleaved", "npu.npu_interleave_rope", lanes)
    sections = {
        "positions": random.order(256)[: 3 * _TOKENS].view(3, _TOKENS),
        "query": random(_TOKENS, 16 * _HEAD),
        "key": random(_TOKENS, 2 * _HEAD),
        "cos_sin_cache": torch.cat(random.turn(256, _HEAD // 2), dim=-1),
        "head_size": _HEAD,
        "mrope_section": [16, 24, 24],
        "rotary_mode": "half",
    }
    yield Call("RoPE, multimodal", "npu.npu_mrope", sections, (0, 1))


def _dense(random: _Values) -> Iterator[Call]:
    rows, every = random(_TOKENS, _HIDDEN), (*_NOT_310P, "310P")
    norm = {"gamma": random(_HIDDEN), "epsilon": 1e-6}
    yield Call("RMS norm", "npu.npu_rms_norm", {"input": rows, **norm}, chips=every)
    added = {"x1": rows, "x2": random(_TOKENS, _HIDDEN), **norm}
    yield Call("add and RMS norm", "npu.npu_add_rms_norm", added, (0, 2), every)
    biased, name = added | {"beta": random(_HIDDEN)}, "_C_ascend.npu_add_rms_norm_bias"
    yield Call("add, RMS norm and bias", name, biased, (0, 2), _WITH_CUSTOM_KERNELS)
    yield Call("SwiGLU", "npu.npu_swiglu", {"input": rows, "dim": -1}, chips=every)
    linear = {"input": rows, "weight": random(256, _HIDDEN, scale=0.02)}
    yield Call("linear", "aten.linear", linear, chips=every)
    heads = {"input": random(16, _TOKENS, _LATENT), "perm_y": [1, 0, 2]}
    heads["weight"] = random(16, _LATENT, _HEAD, scale=0.05)
    yield Call("linear, per head", "npu.npu_transpose_batchmatmul", heads)


def _experts(random: _Values) -> Iterator[Call]:
    # Well apart, so that rounding cannot change which experts win.
    ranks = torch.stack([random.order(64) for _ in range(_TOKENS)])
    gate = {"x": ranks / 8, "k": 6, "k_group": 1, "group_count": 1, "group_select_mode": 1}
    gate |= {"renorm": 1, "norm_type": 0, "out_flag": False}
    gate |= {"routed_scaling_factor": 1.0, "eps": 1e-20}
    yield Call("MoE gating", "npu.npu_moe_gating_top_k", gate, (0, 1))
    chosen = torch.stack([random.order(_EXPERTS)[:2] for _ in range(_TOKENS)])
    routing = {
        "x": random(_TOKENS, _HIDDEN),
        "expert_idx": chosen.int(),
        "quant_mode": -1,
        "active_num": 2 * _TOKENS,
        "expert_num": _EXPERTS,
        "expert_tokens_num_type": 1,
        "expert_tokens_num_flag": True,
        "active_expert_range": [0, _EXPERTS],
    }
    yield Call("MoE routing", "npu.npu_moe_init_routing_v2", routing, (0, 1, 2))
    products = {
        "x": [random(2 * _TOKENS, _HIDDEN)],
        "weight": [random(_EXPERTS, _HIDDEN, 128, scale=0.02)],
        "group_list": torch.bincount(chosen.flatten(), minlength=_EXPERTS),
        "split_item": 2,
        "group_type": 0,
        "group_list_type": 1,
    }
    yield Call("MoE experts", "npu.npu_grouped_matmul", products)
    combine = {
        "permuted_tokens": random(2 * _TOKENS, _HIDDEN),
        "sorted_indices": random.order(2 * _TOKENS).int(),
        "probs": random(_TOKENS, 2).abs(),
    }
    yield Call("MoE combine", "npu.npu_moe_token_unpermute", combine)


def calls(dtype: torch.dtype) -> list[Call]:
    """Return every call, with seeded values of this type."""
    groups = (_attention, _kv_writes, _rotary, _dense, _experts)
    return [call for group in groups for call in group(_Values(dtype))]
