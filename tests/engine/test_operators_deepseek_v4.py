"""The models of DeepSeek-V4's operators, each against transformers' own module."""

import pytest
import torch
import torch_npu
import transformers
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as reference

from ascend_sandbox.npu.operators.registry import KernelRefusalError

ASCEND = torch.ops._C_ascend
WIDTH, HEAD, ROTARY, HEADS, WINDOW, CHOSEN, BLOCK = 16, 32, 8, 2, 5, 3, 4
CONFIG = transformers.DeepseekV4Config(
    vocab_size=20,
    hidden_size=WIDTH,
    head_dim=HEAD,
    qk_rope_head_dim=ROTARY,
    q_lora_rank=8,
    index_n_heads=8,
    index_head_dim=HEAD,
    index_topk=CHOSEN,
    n_routed_experts=8,
    num_experts_per_tok=2,
    compress_rate_hca=8,
)
# Block 0 is vLLM's null block.
TABLE = torch.tensor([[7, 2, 9, 4, 1, 8, 3, 6]], dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def halves(*shape):
    """Values that bfloat16 holds exactly, so that the reference gets the same ones."""
    return torch.randn(shape).bfloat16()


def randomised(module):
    for weight in module.parameters():
        weight.copy_(halves(*weight.shape) / 2)
    return module


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), rtol=0.01, atol=0.01)


def angles(count):
    """transformers' angles for the first positions, and the same with one for each lane."""
    rotary = reference.DeepseekV4RotaryEmbedding(CONFIG)
    by_pair = rotary(torch.zeros(1), torch.arange(count)[None], "compress")
    return by_pair, [each[0].repeat_interleave(2, dim=-1) for each in by_pair]


def paged(rows):
    cache = torch.zeros(10, BLOCK, 1, *rows.shape[1:], dtype=rows.dtype)
    for position, row in enumerate(rows):
        cache[TABLE[0, position // BLOCK], position % BLOCK, 0] = row
    return cache


def test_hyper_connections():
    module = randomised(reference.DeepseekV4HyperConnection(CONFIG))
    streams, output = halves(5, 4, WIDTH), halves(5, WIDTH)
    post, comb, merged = (each[0] for each in module(streams[None].float()))
    found = ASCEND.npu_hc_pre_v2(streams, module.fn, module.scale, module.base, 4, 20, 1e-6, 1e-6)
    for ours, theirs in zip(found, (merged, post, comb), strict=True):
        assert_close(ours, theirs)
    mixed = torch.einsum("tjk,tjd->tkd", comb, streams.float())
    expected = mixed + torch.einsum("tk,td->tkd", post, output.float())
    assert_close(ASCEND.npu_hc_post(output, streams, post, comb), expected)


@pytest.mark.parametrize("by_id", [False, True])
def test_routing(by_id):
    rows, ids = torch.randn(6, WIDTH), ints(3, 19, 0, 7, 7, 0)
    if by_id:
        router = randomised(reference.DeepseekV4HashRouter(CONFIG))
        router.tid2eid.copy_(torch.rand(20, 8).argsort()[:, :2])
        logits, weights, experts = router(rows, ids)
        ids[-1] = -1  # The kernel reads this as token 0.
        inputs = {"input_ids": ids, "tid2eid": router.tid2eid.int()}
    else:
        router = randomised(reference.DeepseekV4TopKRouter(CONFIG))
        inputs = {"bias": router.e_score_correction_bias.normal_()}
        logits, weights, experts = router(rows)
    found, chosen, _ = ASCEND.moe_gating_top_k_hash(
        logits, 2, routed_scaling_factor=1.5, norm_type=2, **inputs
    )
    nothing = torch.zeros(6, 8)
    assert_close(nothing.scatter(1, chosen.long(), found), nothing.scatter(1, experts, weights))


@pytest.mark.parametrize("norm_type", [0, 1, 2])
def test_routing_to_replicas_is_upstreams_map_of_the_choice(norm_type):
    from vllm_ascend.distributed.eplb.tensor_ops import EXPERT_REPLICA_ROUTING_TABLE_NUM_ROWS
    from vllm_ascend.ops.fused_moe.eplb import map_to_physical

    table = torch.randint(12, (EXPERT_REPLICA_ROUTING_TABLE_NUM_ROWS, 8), dtype=torch.int32)
    logits = torch.randn(len(table) + 5, 8)
    weights, logical, _ = ASCEND.moe_gating_top_k_hash(logits, 2, norm_type=norm_type)
    assert logical.equal(logits.topk(2).indices.int())
    found, physical, _ = ASCEND.moe_gating_top_k_hash(
        logits, 2, norm_type=norm_type, expert_replica_routing_table=table
    )
    assert physical.equal(map_to_physical(logical, table)) and found.equal(weights)


@pytest.mark.parametrize("back", [False, True])
def test_partial_rotation(back):
    (cos, sin), by_lane = angles(6)
    heads = halves(6, 1, HEADS, HEAD)
    expected = reference.apply_rotary_pos_emb(
        heads.permute(1, 2, 0, 3), cos, -sin if back else sin
    ).permute(2, 0, 1, 3)
    by_lane = [each.view(6, 1, 1, ROTARY) for each in by_lane]
    ASCEND.inplace_partial_rotary_mul(heads, *by_lane, "interleave", [HEAD - ROTARY, HEAD], back)
    assert_close(heads, expected)


def test_a_norm_that_quantises():
    norm, rows = randomised(reference.DeepseekV4RMSNorm(WIDTH)), halves(3, WIDTH)
    integers, scales = ASCEND.npu_rms_norm_dynamic_quant(rows, norm.weight.bfloat16())
    assert integers.abs().amax(dim=1).tolist() == [127] * 3
    assert ((integers * scales[:, None] - norm(rows.float())).abs() < 0.501 * scales[:, None]).all()


@pytest.mark.parametrize(
    ("kind", "ratio", "coff"),
    [(reference.DeepseekV4CSACompressor, 4, 2), (reference.DeepseekV4HCACompressor, 8, 1)],
)
def test_a_prompt_is_compressed_into_its_cache_however_it_is_cut(kind, ratio, coff):
    module, rows = randomised(kind(CONFIG)), halves(27, WIDTH)
    expected, _ = module(rows[None].float(), torch.ones(1, 27, 8), torch.arange(27)[None], None, 0)
    states = torch.full((10, BLOCK, 2 * coff * HEAD), torch.nan)
    cache = torch.zeros(10, BLOCK, 1, HEAD, dtype=torch.bfloat16)
    # A second request is a graph's padding, with the null block in its table.
    tables, by_lane = torch.cat([TABLE, 0 * TABLE]), angles(27)[1]
    for start, end in ((0, 3), (3, 4), (4, 5), (5, 22), (22, 27)):
        step = torch.cat([rows[start:end], halves(ratio, WIDTH)])
        bounds, starts = ints(0, end - start, len(step)), ints(start, 0)
        room = min(len(step), len(step) // ratio + 2)
        cos, sin, slots = ASCEND.compressor_metadata(
            *by_lane, bounds, starts, tables, BLOCK, 2, ratio, room, 2
        )
        entries = ASCEND.compressor(
            *(step, module.kv_proj.weight.bfloat16(), module.gate_proj.weight.bfloat16(), states),
            *(module.position_bias, module.kv_norm.weight, sin.flatten(1), cos.flatten(1)),
            *(tables, bounds, None, starts, ROTARY, ratio, coff, 1e-6, 2, 1),
        )
        ASCEND.npu_scatter_nd_update_sk(cache, slots, entries)
    assert_close(cache, paged(expected[0, 0]))
    assert states[0].isnan().all()


def choose(queries, keys, weights, length, planned_length):
    def lengths(count):
        return {"seqused_k": ints(count // 4), "cmp_residual_k": ints(count % 4)}

    step = {"cu_seqlens_q": ints(0, len(queries[0])), "cmp_ratio": 4}
    plan = ASCEND.npu_quant_lightning_indexer_v2_metadata(
        8, 1, HEAD, CHOSEN, 2, **step, **lengths(planned_length)
    )
    return ASCEND.npu_quant_lightning_indexer_v2(
        *(queries[0], paged(keys[0]), weights, queries[1].half(), paged(keys[1].half()), CHOSEN, 2),
        block_table=TABLE,
        metadata=plan,
        **step,
        **lengths(length),
    )[0]


def test_the_indexer_chooses_the_best_of_the_completed_entries():
    scorer, rows = randomised(reference.DeepseekV4IndexerScorer(CONFIG)), torch.randn(30, WIDTH)
    queries, keys = map(torch_npu.npu_dynamic_quant, (halves(30, 8, HEAD), halves(8, HEAD)))
    real = [(integers * scales.half()[..., None])[None] for integers, scales in (queries, keys)]
    scores, weights = scorer(*real, rows[None])[0], scorer.weights_proj(rows).half()
    # The step begins at position 5.
    for position, chosen in enumerate(choose(queries, keys, weights, 35, 35), start=5):
        best = scores[position - 5, : (position + 1) // 4].argsort(descending=True).tolist()
        assert chosen[0].tolist() == [*best, -1, -1][:CHOSEN]
    with pytest.raises(KernelRefusalError, match="a plan for other lengths"):
        choose(queries, keys, weights, 35, 34)


def attend(queries, tokens, sinks, planned_length, *, ratio=1, window=WINDOW, **more):
    step = {"cu_seqlens_q": ints(0, len(queries)), "cmp_ratio": ratio, "layout_q": "TND"}
    plan = ASCEND.npu_sparse_attn_sharedkv_metadata(
        HEADS, 1, HEAD, seqused_kv=ints(planned_length), **step
    )
    return ASCEND.npu_sparse_attn_sharedkv(
        queries,
        ori_kv=paged(tokens),
        ori_block_table=TABLE,
        cmp_block_table=TABLE,
        seqused_kv=ints(len(tokens)),
        sinks=sinks,
        metadata=plan,
        softmax_scale=0.2,
        ori_win_left=window - 1,
        **step,
        **more,
    )[0]


def expected_attention(query, keys, sinks):
    module = torch.nn.Module()
    module.sinks, module.num_key_value_groups = sinks, HEADS
    keys = keys[None, None].float()
    output, _ = reference.eager_attention_forward(
        module, query[None, :, None].float(), keys, keys, None, 0.2
    )
    return output[0, 0]


@pytest.mark.parametrize("seen", ["no entries", "every entry", "chosen entries"])
def test_attention_over_a_window_and(seen):
    queries, tokens, entries = halves(20, HEADS, HEAD), halves(22, HEAD), halves(5, HEAD)
    sinks, more = torch.randn(HEADS), {}
    lists = [list(range((position + 1) // 4)) for position in range(2, 22)]
    if seen == "no entries":
        lists = [[]] * 20
    else:
        more = {"ratio": 4, "cmp_kv": paged(entries)}
    if seen == "chosen entries":
        lists = [each[::-2] for each in lists]
        more["cmp_sparse_indices"] = ints(*([[*each, -1, -1, -1][:CHOSEN]] for each in lists))
    for row, found in enumerate(attend(queries, tokens, sinks, 22, **more)):
        keys = torch.cat([tokens[: row + 3][-WINDOW:], entries[lists[row]]])
        assert_close(found, expected_attention(queries[row], keys, sinks))
    with pytest.raises(KernelRefusalError, match="a plan for other lengths"):
        attend(queries, tokens, sinks, 21, **more)


def test_every_draft_of_a_block_sees_the_window_and_the_whole_block():
    queries, tokens, sinks = halves(3, HEADS, HEAD), halves(14, HEAD), torch.randn(HEADS)
    slots = [
        int(TABLE[0, position // BLOCK]) * BLOCK + position % BLOCK for position in range(6, 14)
    ]
    listed = ints(*[[[*slots, -1]]] * 3)
    found = attend(queries, tokens, sinks, 8, window=8, ori_sparse_indices=listed)
    for query, row in zip(queries, found, strict=True):
        assert_close(row, expected_attention(query, tokens[6:], sinks))
