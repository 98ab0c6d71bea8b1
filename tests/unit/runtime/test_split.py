"""The decision to split a step."""

import random

import pytest

from ascend_runtime.afd import split
from ascend_runtime.afd.messages import Stage
from ascend_runtime.afd.split import Thresholds, Vote

LIMITS = Thresholds(decode=32, prefill=512)
IDLE = Vote(1, idle=True, may_split=True, only_decodes=True)


def busy(tokens, only_decodes=True, may_split=True):
    return Vote(tokens, False, may_split, only_decodes)


def plan(votes, rank, thresholds):
    return split.eager(votes, rank, split.stage_count(votes, thresholds))


@pytest.mark.parametrize(
    ("votes", "stages"),
    [
        ([busy(32)], 2),
        ([busy(31)], 1),
        ([busy(511, only_decodes=False)], 1),
        ([busy(512, only_decodes=False), IDLE], 2),
        ([busy(600, only_decodes=False), busy(40)], 1),
        ([busy(40), busy(40, may_split=False)], 1),
        ([IDLE, IDLE], 1),
    ],
)
def test_thresholds(votes, stages):
    assert len(plan(votes, 0, LIMITS)) == stages
    assert len(plan(votes, 0, None)) == 1


def test_each_rank_cuts_at_its_own_middle():
    assert plan([busy(33), busy(101)], 0, LIMITS) == (
        Stage(16, 16, (16, 50)),
        Stage(17, 17, (17, 51)),
    )


def test_a_graph_pads_its_last_stage():
    assert split.of_graph(8, 2, 5, 2) == (Stage(4, 4, (4, 4)), Stage(1, 4, (4, 4)))


@pytest.mark.parametrize(
    ("votes", "stages", "fits"),
    [([busy(5), IDLE], 2, True), ([busy(8), busy(4)], 2, False), ([busy(8), busy(1)], 1, True)],
)
def test_no_graph_is_split_into_a_half_of_padding(votes, stages, fits):
    assert split.reaches_last_stage(votes, 8, stages) == fits


def test_a_ranks_first_step_of_each_kind_and_the_next_are_one_off():
    uses = split.FirstUses()
    steps = [([busy(4), IDLE], 1)] * 3 + [([IDLE, busy(4)], 1)] * 3 + [([IDLE, busy(40)], 2)] * 3
    assert [uses.note(*step, replayed=False) for step in steps] == [True, True, False] * 3


@pytest.mark.parametrize("seed", range(50))
def test_ranks_agree_and_lose_no_token(seed):
    pick = random.Random(seed)
    votes = [pick.choice([IDLE, busy(pick.randint(20, 90))]) for _ in range(pick.randint(1, 5))]
    plans = [plan(votes, rank, LIMITS) for rank in range(len(votes))]
    assert len({tuple(stage.tokens_across_dp for stage in stages) for stages in plans}) == 1
    for vote, stages in zip(votes, plans, strict=True):
        assert sum(stage.real_tokens for stage in stages) == (0 if vote.idle else vote.tokens)
        assert all(stage.padded_tokens > 0 for stage in stages)
        assert vote.idle or all(stage.real_tokens == stage.padded_tokens for stage in stages)


def test_a_rank_may_name_another_cut_than_its_middle():
    votes = [Vote(12, False, True, True, first_half=4), Vote(9, False, True, False), IDLE]
    first, second = split.eager(votes, 0, 2)
    assert (first.tokens_across_dp, second.tokens_across_dp) == ((4, 4, 1), (8, 5, 1))
