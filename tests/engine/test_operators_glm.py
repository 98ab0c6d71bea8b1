"""The sparse attention operators, on a paged batch, against plain formulas for one row."""

import pytest
import torch
import torch_npu

BLOCK, PICKED = 16, 8
# A prompt's second chunk, a short prompt, a decode, and a graph's padding, which has no keys.
QUERIES, KEYS = [9, 5, 1, 1], [40, 5, 23, 0]
TABLE = torch.tensor([[7, 2, 5], [3, 0, 0], [6, 1, 0], [0, 0, 0]], dtype=torch.int32)
ENDS = torch.tensor(QUERIES).cumsum(0).int()
ROWS = sum(QUERIES)


def real_rows():
    """Each real row, with its request and the number of keys that it may see."""
    seen = [
        (request, keys - queries + 1 + row)
        for request, (queries, keys) in enumerate(zip(QUERIES[:3], KEYS, strict=False))
        for row in range(queries)
    ]
    return [(row, *pair) for row, pair in enumerate(seen)]


def stored(cache, request, position):
    return cache[TABLE[request, position // BLOCK], position % BLOCK, 0]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_the_indexer_ranks_the_keys_that_a_row_may_see():
    query, weights = torch.randn(ROWS, 32, 8), torch.randn(ROWS, 32)
    cache = torch.randn(8, BLOCK, 1, 8)
    picked, _ = torch_npu.npu_lightning_indexer(
        *(query, cache, weights),
        actual_seq_lengths_query=ENDS,
        actual_seq_lengths_key=torch.tensor(KEYS).int(),
        block_table=TABLE,
        layout_query="TND",
        layout_key="PA_BSND",
        sparse_count=PICKED,
    )
    for row, request, visible in real_rows():
        keys = [stored(cache, request, position) for position in range(visible)]
        scores = [float(weights[row] @ (query[row] @ key).clamp(min=0)) for key in keys]
        best = sorted(range(visible), key=scores.__getitem__, reverse=True)
        assert picked[row, 0].tolist() == (best + [-1] * PICKED)[:PICKED]
    assert picked[-1].tolist() == [[-1] * PICKED]


def attend(query, latent, rotary, picked):
    return torch.ops._C_ascend.npu_sparse_flash_attention(
        *(query[..., :8], latent, latent, picked, 0.3),
        block_table=TABLE,
        actual_seq_lengths_query=ENDS,
        actual_seq_lengths_kv=torch.tensor(KEYS).int(),
        query_rope=query[..., 8:],
        key_rope=rotary,
        layout_query="TND",
        layout_kv="PA_BSND",
    )[0]


def test_attention_sees_only_the_picked_keys():
    query = torch.randn(ROWS + 1, 4, 12)
    latent, rotary = torch.randn(8, BLOCK, 1, 12).split([8, 4], dim=-1)
    picked = torch.full((ROWS + 1, 1, PICKED), -1, dtype=torch.int32)
    for row, _, visible in real_rows():
        picked[row, 0, :visible] = torch.randperm(visible)[:PICKED]
    # A key from the future is left out.
    picked[0, 0, 3] = 39
    output = attend(query, latent, rotary, picked)
    for row, request, visible in real_rows():
        positions = [position for position in picked[row, 0].tolist() if 0 <= position < visible]
        values, rotated = (
            torch.stack([stored(cache, request, position) for position in positions])
            for cache in (latent, rotary)
        )
        expected = torch.nn.functional.scaled_dot_product_attention(
            query[row], torch.cat([values, rotated], dim=1), values, scale=0.3
        )
        torch.testing.assert_close(output[row], expected)
    assert not output[ROWS - 1].any() and output[ROWS].isnan().all()
    with pytest.raises(RuntimeError, match=r"no sparse_indices of torch\.int64"):
        attend(query, latent, rotary, picked.long())


@pytest.mark.parametrize(
    "scatter", [torch.ops._C_ascend.npu_scatter_nd_update_sk, torch_npu.npu_scatter_nd_update_]
)
def test_a_scatter_to_a_cache_skips_padding(scatter):
    rows, by_slot, by_block = (
        torch.tensor([[1.0], [2], [3]]),
        torch.zeros(4, 1),
        torch.zeros(2, 2, 1),
    )
    scatter(by_slot, torch.tensor([[2], [-1], [0]]), rows)
    scatter(by_block, torch.tensor([[1, 0], [-1, 1], [0, 0]]), rows)
    assert by_slot.flatten().tolist() == by_block.flatten().tolist() == [3, 0, 1, 0]
