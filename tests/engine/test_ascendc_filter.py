"""The top-k/top-p kernel, on the CPU model, against its reference; and that against vLLM."""

import ctypes
import math
import random

import pytest
import torch

from ascend_runtime.ops import library, references, sampler

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
INF, NAN = math.inf, math.nan


def spread(length, generator):
    return torch.randn(length, generator=generator)


def with_holes(length, generator):
    row, dice = spread(length, generator) * 3, torch.rand(length, generator=generator)
    return row.masked_fill(dice < 0.4, -INF).masked_fill(dice > 0.9, NAN)


def any_bits(length, generator):
    bits = torch.randint(-(2**31), 2**31, (length,), generator=generator)
    return bits.int().view(torch.float32)


def neighbours(length, generator):
    """Adjacent floats, which only the last bits of a search tell apart."""
    return (0x3F800000 + torch.randint(3, (length,), generator=generator)).int().view(torch.float32)


ROWS = {
    "peaked": lambda n, g: spread(n, g) * 6,
    "flat": lambda n, g: spread(n, g) * 0.5,
    "far from zero": lambda n, g: spread(n, g) - 3000,
    "ascending": lambda n, g: spread(n, g).sort().values,
    "descending": lambda n, g: spread(n, g).sort(descending=True).values,
    "few values and both zeros": lambda n, g: spread(n, g).round(),
    "all equal": lambda n, g: torch.full((n,), 2.5),
    "all -inf": lambda n, g: torch.full((n,), -INF),
    "all NaN": lambda n, g: torch.full((n,), NAN),
    "mostly -inf": lambda n, g: (row := spread(n, g)).masked_fill(row < 2.5, -INF),
    "some +inf": lambda n, g: (row := spread(n, g)).masked_fill(row > 2, INF),
    "holes": with_holes,
    "any bits": any_bits,
    "neighbours": neighbours,
}


def per_row(k, p):
    return torch.tensor(k, dtype=torch.int32), torch.tensor(p, dtype=torch.float32)


def filtered(logits, k, p):
    return sampler.Filter()(logits.clone(), k, p)


def reads_of(logits):
    counter = ctypes.CDLL(library.path()).ascendc_model_bytes_read
    counter.restype = ctypes.c_uint64
    return counter(ctypes.c_size_t(0)) / logits.nbytes


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("length", [1, 2, 7, 63, 65, 1025, 4096, 4097, 8193, 20_001])
def test_random_rows_match_the_reference(dtype, length):
    pick, generator = random.Random(f"{dtype}{length}"), torch.Generator().manual_seed(length)
    kinds = [*ROWS] * 3
    logits = torch.stack([ROWS[kind](length, generator) for kind in kinds]).to(dtype)
    k, p = per_row(
        [
            pick.choice([0, 0, length, 1, 50, 1024, 1025, length - 1, pick.randint(1, length)])
            for _ in kinds
        ],
        [pick.choice([0, 1, 1, 0.5, 0.95, 0.9999, pick.random()]) for _ in kinds],
    )
    wrong = references.wrong_top_k_top_p_rows(filtered(logits, k, p), logits, k, p)
    assert [(kinds[row], int(k[row]), float(p[row])) for row in wrong] == []


@pytest.mark.parametrize(
    ("kind", "dtype", "k", "p", "reads"),
    [
        ("peaked", torch.float32, 0, 1, 0),
        ("peaked", torch.float32, 1, 1, 2),
        ("peaked", torch.bfloat16, 50, 0.9, 2),
        ("ascending", torch.float32, 1024, 0.9, 2),
        ("all equal", torch.float16, 1024, 0.9, 2),
        ("neighbours", torch.float32, 1024, 0.5, 2),
        ("peaked", torch.float32, 0, 0.95, 2),
        ("flat", torch.float32, 0, 0.9, 5),
        ("neighbours", torch.float32, 0, 0.5, 6),
        ("peaked", torch.float16, 1025, 0.9, 6),
        ("flat", torch.bfloat16, 200_000, 0.9, 8),
        ("neighbours", torch.float32, 200_000, 0.5, 10),
    ],
)
def test_reads_of_the_longest_row(kind, dtype, k, p, reads):
    logits = ROWS[kind](sampler.LARGEST_VOCABULARY, torch.Generator().manual_seed(0))
    logits, (k, p) = logits[None].to(dtype), per_row([k], [p])
    result = filtered(logits, k, p)
    assert reads_of(logits) == reads <= (3 if 0 < k <= 1024 else 10)
    assert references.wrong_top_k_top_p_rows(result, logits, k, p) == []


@pytest.mark.parametrize(
    ("row", "k", "p", "kept"),
    [
        ([0.4, 0.3, 0.2, 0.1], 2, 0.5, [0]),  # two tokens, without renormalising
        ([0.4, 0.3, 0.2, 0.1], 0, 0.5, [0, 1]),
        ([0.2, 0.4, 0.2, 0.2], 2, 1, [0, 1, 2, 3]),
        ([0.2, 0.4, 0.2, 0.2], 0, 0.41, [0, 1, 2, 3]),
        ([0.2, 0.4, 0.2, 0.2], 2, 0.5, [0, 1, 2, 3]),  # ties at k count in the mass
        ([0.4, 0.1, 0.4, 0.1], 0, 0, [0, 2]),
        ([0.1, NAN, 0.6, 0.3], 1, 1, [2]),
        ([0.0, 0.7, 0.0, 0.3], 3, 1, [1, 3]),
        ([INF, 0.7, INF, 0.3], 0, 0.9, [0, 2]),
    ],
)
def test_cases_worked_by_hand(row, k, p, kept):
    logits, (k, p) = torch.tensor([row]).log(), per_row([k], [p])
    due = torch.full_like(logits, -INF)
    due[0, kept] = logits[0, kept]
    assert torch.equal(filtered(logits, k, p), due)
    assert torch.equal(references.top_k_top_p(logits, k, p), due)


def test_reference_is_vllms_filter_where_nothing_ties():
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(200, 300, generator=generator, dtype=torch.float64) * 3
    k = torch.randint(1, 301, (200,), generator=generator).int()
    p = torch.rand(200, generator=generator, dtype=torch.float64)
    theirs = apply_top_k_top_p_pytorch(logits.clone(), k, p)
    assert torch.equal(references.top_k_top_p(logits, k, p), theirs)


@pytest.mark.parametrize(
    "row", [[2, -INF, -INF, -INF], [2, 1, -INF, -INF], [2.0, 1, 1, 0], [2, 1.5, 1, -INF]]
)
def test_comparison_rejects_too_few_a_split_tie_too_many_and_a_changed_value(row):
    logits, (k, p) = torch.tensor([[2.0, 1, 1, 0]]), per_row([0], [0.6])
    assert references.wrong_top_k_top_p_rows(torch.tensor([row]), logits, k, p) == [0]


def test_a_row_does_not_depend_on_its_batch_or_touch_its_padding():
    generator = torch.Generator().manual_seed(0)
    # More rows than cores, so that a core's state carries from one row to another.
    padded = torch.randn(90, 5003 + 5, generator=generator)
    logits, (k, p) = padded[:, :5003], per_row([0, 7, 2000] * 30, [0.9, 1] * 45)
    before = padded.clone()
    alone = [filtered(logits[i : i + 1], k[i : i + 1], p[i : i + 1]) for i in range(90)]
    sampler.Filter()(logits, k, p)
    assert torch.equal(logits, torch.cat(alone))
    assert torch.equal(padded[:, 5003:], before[:, 5003:])


def test_none_turns_one_filter_off():
    logits, (k, p) = torch.tensor([[0.4, 0.3, 0.2, 0.1]]).log(), per_row([3], [0.5])
    results = [filtered(logits, *given) for given in ((k, None), (None, p), (None, None))]
    assert [int(result.isfinite().sum()) for result in results] == [3, 2, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits": torch.zeros(2, 8).double()}, "logits must be float32, float16 or bfloat16"),
        ({"logits": torch.zeros(2, 262_145)}, r"logits must have shape \[rows, 1 to 262144\]"),
        ({"logits": torch.zeros(8, 2).T}, "logits must have dense rows"),
        ({"logits": torch.zeros(8).expand(2, 8)}, "logits must have dense rows"),
        ({"k": torch.ones(2).long()}, "k must be a contiguous Int tensor"),
        ({"p": torch.ones(3)}, r"p must be a contiguous Float tensor of shape \[2\]"),
        ({"p": torch.ones(2, device="meta")}, "p is on meta"),
    ],
)
def test_bad_arguments_are_named(change, message):
    good = {"logits": torch.zeros(2, 8), "k": torch.ones(2).int(), "p": torch.ones(2)}
    with pytest.raises(ValueError, match=message):
        sampler.Filter()(**good | change)


def test_no_rows_are_no_work():
    nothing = torch.empty(0, 8)
    assert sampler.Filter()(nothing, torch.empty(0).int(), None) is nothing
