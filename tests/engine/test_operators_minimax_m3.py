"""The models of MiniMax-M3's operators, against transformers' indexer and torch's attention."""

import pytest
import torch
import torch_npu
from cann_ops_transformer import ops
from transformers import MiniMaxM3VLTextConfig
from transformers.models.minimax_m3_vl import modeling_minimax_m3_vl as reference

HEADS, KV_HEADS, WIDTH, PICKED, KEYS = 4, 2, 16, 3, 700
CONFIG = MiniMaxM3VLTextConfig(
    hidden_size=8,
    num_attention_heads=HEADS,
    num_key_value_heads=KV_HEADS,
    index_n_heads=KV_HEADS,
    index_head_dim=WIDTH,
    index_topk_blocks=PICKED,
)
PAGES = torch.tensor([[4, 0, 6, 2, 5, 1]], dtype=torch.int32)
POSITIONS = torch.arange(KEYS).unsqueeze(0)


def paged(rows):
    cache = torch.full((7, 128, *rows.shape[1:]), torch.nan)
    cache[PAGES[0, POSITIONS[0] // 128].long(), POSITIONS[0] % 128] = rows
    return cache


@pytest.fixture(scope="module")
@torch.no_grad()
def indexed():
    """An indexer of transformers, its queries and keys, and the blocks that it picks."""
    torch.manual_seed(0)
    indexer, hidden = reference.MiniMaxM3VLIndexer(CONFIG, 0), torch.randn(1, KEYS, 8)
    unrotated = torch.ones(1, KEYS, WIDTH), torch.zeros(1, KEYS, WIDTH)
    query = indexer.q_norm(indexer.q_proj(hidden[0]).view(KEYS, KV_HEADS, WIDTH))
    key = indexer.k_norm(indexer.k_proj(hidden[0])).unsqueeze(1)
    return indexer, query, key, indexer(hidden, unrotated, None, POSITIONS)


def pick(indexed, start, end):
    _, query, key, _ = indexed
    return ops.msa_index_score(
        *(query[start:end], paged(key), torch.tensor([start // 128], dtype=torch.int32)),
        block_table=PAGES,
        atten_mask=torch.zeros(1, dtype=torch.int8),
        actual_seq_qlen=torch.tensor([0, end - start], dtype=torch.int32),
        actual_seq_klen=torch.tensor([end], dtype=torch.int32),
        return_choice=1,
        topk=PICKED,
    )


def test_the_indexer_picks_transformers_blocks_for_rows_within_one_block(indexed):
    found = torch.cat([pick(indexed, at, min(at + 128, KEYS)) for at in range(0, KEYS, 128)], dim=1)
    assert torch.equal(found.sort().values.long(), indexed[-1][0].sort().values)
    assert found[0, 130].tolist() == [0, 1, -1]


def test_for_a_longer_chunk_it_keeps_the_chunks_first_block_and_not_each_rows_own(indexed):
    found, own = pick(indexed, 128, KEYS), POSITIONS[0, 128:, None] // 128
    assert (found == 1).any(dim=-1).all()
    assert not (found == own).any(dim=-1).all()
    assert (indexed[-1][0, :, 128:] == own).any(dim=-1).all()


def test_attention_sees_only_the_picked_blocks(indexed):
    indexer, _, _, picked = indexed
    query, key, value = (torch.randn(KEYS, heads, WIDTH) for heads in (HEADS, KV_HEADS, KV_HEADS))
    mask = indexer.build_block_mask(picked, None, KEYS, torch.float32, "cpu", POSITIONS)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(each.transpose(0, 1)[None] for each in (query, key, value)), mask, enable_gqa=True
    )
    blocks = picked[0, :, 100:].int()
    given = blocks, (blocks >= 0).sum(dim=-1).int()
    lengths = {
        "cu_seqlens_q": torch.tensor([0, KEYS - 100]),
        "seqused_kv": torch.tensor([KEYS], dtype=torch.int32),
    }

    def attend(heads):
        schedule = ops.generic_block_sparse_attention_metadata(
            *given, heads, KV_HEADS, WIDTH, [1, 128], **lengths
        )
        return ops.generic_block_sparse_attention(
            *(query[100:], paged(key), paged(value), *given, [1, 128]),
            **{"metadata": schedule, "block_table": PAGES, "softmax_scale": 0.25, **lengths},
        )[0]

    torch.testing.assert_close(attend(HEADS), expected[0].transpose(0, 1)[100:])
    with pytest.raises(RuntimeError, match="got another call's metadata"):
        attend(2 * HEADS)


@torch.no_grad()
def test_clipped_swiglu_is_the_gate_of_transformers_mlp():
    mlp, rows = reference.MiniMaxM3VLDenseMLP(CONFIG, 6), 20 * torch.randn(5, 8)
    gated = torch_npu.npu_clipped_swiglu(mlp.gate_up_proj(rows), interleaved=False)
    torch.testing.assert_close(mlp.down_proj(gated), mlp(rows))
