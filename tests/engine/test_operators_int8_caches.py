"""The operators for int8 caches, against the 16-bit ones on the values that the bytes stand for."""

import pytest
import torch
import torch_npu
from vllm_ascend.attention.sfa_v1 import custom_kv_rmsnorm_rope

from tests.engine.test_operators_glm import BLOCK, ENDS, KEYS, PICKED, ROWS, TABLE

LATENT, ROTARY, SLOTS = 256, 16, 8 * BLOCK
BATCH = {"actual_seq_lengths_query": ENDS, "block_table": TABLE, "layout_query": "TND"}
LENGTHS = torch.tensor(KEYS).int()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pick(operator, *given):
    return operator(
        *given, actual_seq_lengths_key=LENGTHS, layout_key="PA_BSND", sparse_count=PICKED, **BATCH
    )


def upstreams_rows(kv, gamma, cos, sin):
    """The cache's rows, as vllm-ascend makes them without the fused operator."""
    rotary, latent, scales = custom_kv_rmsnorm_rope(
        kv.view(-1, 1, 1, LATENT + ROTARY), gamma, cos, sin, LATENT, ROTARY, dst_type=torch.int8
    )
    return torch.cat([latent, rotary, scales], dim=-1).view(len(kv), 1, -1)


def test_each_tile_of_a_row_has_its_own_scale():
    rows = (torch.randn(3, 1, LATENT) * torch.tensor([1, 50]).repeat_interleave(128)).bfloat16()
    integers, scales = torch_npu.npu_dynamic_block_quant(rows)
    assert integers.view(3, 2, 128).abs().amax(dim=-1).tolist() == [[127, 127]] * 3
    assert (rows / scales.repeat_interleave(128, dim=-1) - integers).abs().max() <= 0.5001


def test_the_indexer_applies_each_heads_scale_and_each_keys():
    query = torch.randint(-127, 128, (ROWS, 32, 128), dtype=torch.int8)
    cache = torch.randint(-127, 128, (8, BLOCK, 1, 128), dtype=torch.int8)
    # Powers of two, so that float16 rounds no weight.
    by_head, by_key = (2.0 ** -torch.randint(4, each.shape[:-1]) for each in (query, cache))
    weights = torch.randn(ROWS, 32).half()
    scales = by_head.half(), by_key.half()
    found = pick(torch_npu.npu_quant_lightning_indexer, query, cache, weights, *scales, 0, 0)
    real = query * by_head.unsqueeze(-1), cache * by_key.unsqueeze(-1)
    expected, _ = pick(torch_npu.npu_lightning_indexer, *real, weights.float())
    assert torch.equal(found.sort().values, expected.sort().values)


def test_attention_reads_the_rows_that_upstream_packs():
    kv = torch.randn(SLOTS, LATENT + ROTARY).bfloat16()
    gamma = torch.tensor([0.3, 2]).repeat_interleave(128).bfloat16()
    cos, sin = torch.rand(2, SLOTS, 1, 1, ROTARY).bfloat16()
    packed = upstreams_rows(kv, gamma, cos, sin).view(8, BLOCK, 1, -1)
    latent = torch_npu.npu_rms_norm(kv[:, :LATENT], gamma, 1e-5)[0].view(8, BLOCK, 1, -1)
    rotary = torch_npu.npu_interleave_rope(kv[:, None, None, LATENT:], cos, sin)
    query = torch.randn(ROWS, 2, LATENT + ROTARY).bfloat16()
    random = torch.randn(ROWS, 32, 8), torch.randn(8, BLOCK, 1, 8), torch.randn(ROWS, 32)
    picked, _ = pick(torch_npu.npu_lightning_indexer, *random)
    given = BATCH | {"actual_seq_lengths_kv": LENGTHS, "layout_kv": "PA_BSND", "attention_mode": 2}
    expected, *_ = torch.ops._C_ascend.npu_sparse_flash_attention(
        *(query[..., :LATENT], latent, latent, picked, 0.05),
        **{"query_rope": query[..., LATENT:], "key_rope": rotary.view(8, BLOCK, 1, -1), **given},
    )
    given |= {"key_quant_mode": 2, "value_quant_mode": 2, "rope_head_dim": ROTARY}
    inputs = query, packed, packed, picked, 0.05
    found = torch_npu.npu_kv_quant_sparse_flash_attention(*inputs, **given)
    assert (found - expected).norm() < 0.02 * expected.norm()
    for_glm, *_ = torch.ops._C_ascend.npu_kv_quant_sparse_flash_attention_vllm(*inputs, **given)
    assert torch.equal(for_glm, found)


def test_fused_preprocessing_writes_the_same_rows_and_returns_the_querys_latent():
    x, by_row = torch.randint(-127, 128, (3, 32), dtype=torch.int8), torch.rand(3, 1) / 100
    shapes = {"dq": (32, 24), "uq_qr": (24, 8 + ROTARY), "dkv_kr": (32, LATENT + ROTARY)}
    weights = {name: torch.randint(-9, 9, size, dtype=torch.int8) for name, size in shapes.items()}
    gamma, (cos, sin) = torch.rand(LATENT).bfloat16(), torch.rand(2, 3, ROTARY).bfloat16()
    cache = torch.zeros(2, BLOCK, 1, LATENT + 2 * ROTARY + 8, dtype=torch.int8)
    *_, latent, scale = torch_npu.npu_mla_prolog_v3(
        *(x, weights["dq"], weights["uq_qr"], torch.randn(1, 8, LATENT).bfloat16()),
        *(weights["dkv_kr"], torch.ones(24), gamma, sin, cos, cache, torch.empty(0)),
        **{f"dequant_scale_w_{name}": torch.ones(1, size[1]) for name, size in shapes.items()},
        cache_index=torch.tensor([BLOCK + 1, -1, 2]),
        dequant_scale_x=by_row,
        weight_quant_mode=2,
        kv_cache_quant_mode=3,
        query_norm_flag=True,
        ckvkr_repo_mode=1,
        quant_scale_repo_mode=1,
        k_nope_clip_alpha=torch.ones(1),
    )
    kv = (x.float() @ weights["dkv_kr"].float() * by_row).bfloat16()
    expected = torch.zeros_like(cache)
    rows = upstreams_rows(kv, gamma, cos.view(3, 1, 1, -1), sin.view(3, 1, 1, -1))
    expected[1, 1], expected[0, 2] = rows[0], rows[2]
    assert torch.equal(cache, expected)
    normed = torch.rms_norm(x.float() @ weights["dq"].float(), [24])
    torch.testing.assert_close(latent * scale, normed, atol=0.02, rtol=0)
