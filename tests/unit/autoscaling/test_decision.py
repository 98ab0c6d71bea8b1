"""The scaler's decision, on made-up reports and through part of a simulated day."""

import random
from dataclasses import replace

import pytest

from ascend_operator.api.spec import Autoscale, Scaling, Targets
from ascend_operator.autoscaling import decision
from ascend_operator.autoscaling.decision import Report, Role, State
from ascend_operator.autoscaling.load import Load
from benchmarks import autoscaling, autoscaling_world

ROLE = Role(Autoscale(min=0, max=50), ranks_per_instance=1, slots=256, start_seconds=600)
QUIET = Report(Load(seconds=15))


def traffic(requests, *, prompt=1000, step=0.02, cache=10**9):
    """15 seconds on engines that compute 1,000 prompt tokens a second. Answers have 100 tokens."""
    count = round(15 * requests)
    load = Load(
        seconds=15,
        arrivals=count,
        prompts=count,
        prompt_tokens=count * prompt,
        busy_rank_seconds=count * prompt / 1000,
        answers=count,
        tokens=count * 100,
        token_seconds=count * 100 * step,
        held_token_steps=count * 100 * prompt,
        held_token_seconds=count * 100 * step * prompt,
        decode_rank_seconds=15,
    )
    return Report(load, in_flight=1, prompt_sizes=(prompt,) * count, cache_tokens=cache)


class Service:
    def __init__(self, scaling=None, role=ROLE, **replicas):
        self.roles = dict.fromkeys(("prefill", "decode"), role)
        self.state = State(dict.fromkeys(self.roles, 1) | replicas, active_at=0, first_headroom=1)
        self.scaling, self.now = scaling or Scaling(), 0

    def run(self, report, minutes=0.25, **options):
        for _ in range(int(minutes * 4)):
            self.now += 15
            self.state, self.sizing = decision.decide(
                self.state, report, self.roles, self.scaling, self.now, **options
            )
        return self.state.replicas["prefill"], self.state.replicas["decode"]


def test_prefill_follows_uncached_tokens_and_decode_its_cache_or_its_slots():
    assert Service().run(traffic(4), 2) == (5, 1)
    assert Service().run(traffic(4, prompt=2000), 2) == (10, 1)
    assert Service().run(traffic(4, cache=4000), 2)[1] == 3
    assert Service(role=replace(ROLE, slots=4)).run(traffic(4), 2)[1] == 3
    assert Service(role=replace(ROLE, ranks_per_instance=4)).run(traffic(4), 2) == (2, 1)


def test_it_grows_at_once_and_shrinks_only_after_a_start_time():
    service = Service()
    assert service.run(traffic(8))[0] == 10
    assert service.run(traffic(1), 9)[0] == 10
    assert service.run(traffic(1), 15)[0] == 2


def test_a_slow_start_makes_it_grow_before_rising_traffic_comes():
    def at_the_end(start_seconds):
        service = Service(role=replace(ROLE, start_seconds=start_seconds))
        return [service.run(traffic(4 + minute / 10), 1)[0] for minute in range(60)][-1]

    assert (at_the_end(120), at_the_end(2400)) == (12, 17)


def test_a_tight_target_adds_instances_and_an_unreachable_one_is_not_chased():
    def sized(**targets):
        service = Service(Scaling(targets=Targets(**targets)))
        return service.run(traffic(4), 5), service.sizing.unreachable

    assert sized(first_token_seconds=1.2, token_seconds=0.015) == ((9, 3), ())
    assert sized(first_token_seconds=0.5) == ((5, 1), ("firstTokenSeconds",))
    assert sized(token_seconds=0.005) == ((5, 1), ("tokenSeconds",))


def test_it_sleeps_when_idle_and_a_request_wakes_both_roles():
    service = Service(Scaling(idle_seconds=120))
    service.run(traffic(4), 2)
    assert service.run(QUIET, 1.75) == (5, 1)
    assert service.run(QUIET) == service.run(QUIET, 30) == (0, 0)
    assert service.run(Report(Load(seconds=1, arrivals=1))) == (1, 1)
    # The client has left, and the waking goes on.
    service.roles["decode"] = replace(ROLE, is_starting=True)
    assert service.run(QUIET, 10) == (1, 1)


def test_a_restarted_scaler_a_rollout_and_a_lack_of_devices_hold_the_count():
    assert Service(prefill=9).run(traffic(1), 9)[0] == 9
    assert Service(prefill=9).run(traffic(1), 60, may_shrink=False)[0] == 9
    assert Service(role=replace(ROLE, lacks_devices=True), prefill=3).run(traffic(8), 5)[0] == 3
    assert Service(role=replace(ROLE, bounds=Autoscale(min=2, max=4))).run(traffic(8)) == (4, 2)


@pytest.mark.parametrize(("part", "after"), [(QUIET, (0, 3)), (traffic(50), (1, 3))])
def test_a_report_that_lacks_a_router_can_only_wake(part, after):
    state = decision.without_full_report(Service(prefill=0, decode=3).state, part, 10**6)
    assert tuple(state.replicas.values()) == after


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_a_scaler_that_has_just_begun_adds_nothing_to_a_role_that_is_within_its_target(seed):
    pick = random.Random(seed)
    requests = autoscaling_world.day(autoscaling_world.seeded_lengths(pick), pick, 6, hours=1)
    outcome = autoscaling_world.World(requests, 600, autoscaling.FIRST).run(autoscaling.ours(600))
    assert max(outcome.instances["decode"]) == autoscaling.FIRST["decode"]


def test_a_simulated_morning_meets_the_targets_on_less_than_fixed_sizing():
    pick = random.Random(3)
    requests = autoscaling_world.day(autoscaling_world.seeded_lengths(pick), pick, 12, hours=11)
    outcome = autoscaling_world.World(requests, 600, autoscaling.FIRST).run(autoscaling.ours(600))
    fixed_hours = 11 * sum(map(max, outcome.instances.values()))
    assert outcome.share_met >= autoscaling.GOAL_SHARE
    assert outcome.total_hours < 0.7 * fixed_hours
