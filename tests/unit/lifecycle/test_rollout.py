"""Rollouts and scaling, as pure decisions against a model of a cluster."""

import random

import pytest

from ascend_operator.api.spec import Repair, Rollout, Scaling
from ascend_operator.api.status import Controls, Instance
from ascend_operator.lifecycle import rollout, scaling
from tests.unit.lifecycle.world import World

FIRST = "p1 d1 k1"
EDITS = ["p2 d1 k1", "p1 d2 k1", "p2 d2 k1", "p1 d1 k2"]
FAULTS = {
    "unready": lambda world, name: world.change(name, ready=False),
    "crashed": lambda world, name: world.change(name, ready=False, ending="crashed"),
    "evicted": lambda world, name: world.change(name, deadline=world.now + 300, evicted=True),
    "vanished": lambda world, name: world.pods.pop(name),
}


def edited_world(pick):
    """A random service just after a random edit, and the roles that the edit changes."""
    surge = pick.choice([0, 0, 1, 2])
    unavailable = pick.randint(0 if surge else 1, 3)
    world = World(
        pick.randint(1, 4), pick.randint(1, 4), max_surge=surge, max_unavailable=unavailable
    )
    world.revision = pick.choice(EDITS)
    hashes = world.goal.hashes
    return world, [role for role in hashes if hashes[role] != world.template(role, FIRST).hash]


def assert_within_limits(world):
    for role, replicas in world.replicas.items():
        assert world.serving(role) >= max(1, replicas - world.rollout.max_unavailable)


@pytest.mark.parametrize("seed", range(100))
def test_any_rollout_keeps_its_budgets_and_its_path_and_ends(seed):
    pick = random.Random(seed)
    world, changed = edited_world(pick)
    before = set(world.pods)
    for _ in range(200):
        world.tick(lambda: pick.random() < 0.4)
        for role, replicas in world.replicas.items():
            starts = {pod.epoch for pod in world.pods.values() if pod.role == role}
            assert len(starts) <= max(2, replicas + world.rollout.max_surge)
        assert_within_limits(world)
        if world.progress() == "Complete":
            break
    assert world.progress() == "Complete"
    assert {name.split("-")[0] for name in before - set(world.pods)} == set(changed)


@pytest.mark.parametrize("seed", range(100))
def test_no_fault_during_a_stalled_rollout_costs_an_instance(seed):
    pick = random.Random(seed)
    world, changed = edited_world(pick)
    bad = pick.sample(changed, pick.randint(1, len(changed)))
    world.broken = {world.goal.hashes[role] for role in bad}
    for _ in range(8):
        world.settle(pick.randrange(3))
        FAULTS[pick.choice(list(FAULTS))](world, pick.choice(sorted(world.pods)))
        world.reconcile()
    # Past every back-off.
    for _ in range(6):
        world.now += 300
        world.settle(5)
    assert world.progress() == "Stalled"
    assert_within_limits(world)
    world.revision = pick.choice([FIRST, "p3 d3 k1", "p3 d3 k3"])
    world.settle(40)
    assert world.progress() == "Complete"


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("instance", ["prefill-0", "decode-0"])
def test_last_old_instance_comes_back_on_the_revision_that_works(instance, fault):
    world = World(1, 1)
    world.revision, world.broken = "p1 d1 k2", {"p1k2", "d1k2"}
    world.settle()
    FAULTS[fault](world, world.pod_of(instance))
    world.reconcile()
    assert world.readiness().status == "False"
    world.settle()
    assert [r.name for r in world.records if (r.revision, r.phase) == (FIRST, "Ready")] == [
        "prefill-0",
        "decode-0",
    ]


@pytest.mark.parametrize("new_is_stuck", [True, False])
def test_stuck_surge_gives_back_the_devices_that_an_old_instance_needs(new_is_stuck):
    world = World(None, 1, max_surge=1, max_unavailable=0)
    world.revision, world.broken = "p1 d2 -", {"d2-"}
    FAULTS["evicted"](world, world.pod_of("decode-0"))
    while world.tick().instances[0].epoch == 1:
        pass
    full = {"node": "", "unschedulable": True, "trouble": "full", "trouble_reason": "Unschedulable"}
    for name, pod in world.pods.items():
        if pod.instance == "decode-0":
            world.change(name, **full)
        elif not new_is_stuck:
            world.change(name, trouble=None)
    phases = [record.phase for record in world.reconcile().instances]
    assert phases == ["Starting", "Restarting" if new_is_stuck else "Starting"]


def test_instance_recorded_by_an_earlier_release_is_known_to_work():
    world = World()
    world.revision, world.broken = "p1 d1 k2", {"p1k2", "d1k2"}
    world.settle()
    world.records = [record.model_copy(update={"has_served": None}) for record in world.records]
    FAULTS["crashed"](world, world.pod_of("decode-0"))
    world.reconcile()
    world.settle()
    assert world.record("decode-0").revision == FIRST


@pytest.mark.parametrize("options", [{}, {"max_surge": 1, "max_unavailable": 0}])
def test_revision_that_no_longer_works_gives_way_once_its_correction_is_ready(options):
    world = World(decode=4, **options)
    world.broken = {"d1k1"}
    for name in [name for name in world.pods if name.startswith("decode")]:
        FAULTS["crashed"](world, name)
    world.settle()
    world.revision = "p1 d2 k1"
    counts = []
    for _ in range(10):
        world.tick()
        counts.append(world.ready("decode"))
    assert counts[-1] == 4 and 1 in counts and 3 not in counts


def test_failed_instance_is_replaced_at_once():
    world = World(decode=3, repair=Repair(max_restarts=0), max_surge=0, max_unavailable=2)
    for instance in ("decode-0", "decode-1"):
        FAULTS["crashed"](world, world.pod_of(instance))
    world.settle()
    world.revision = "p1 d2 k1"
    world.reconcile()
    assert [r.name for r in world.records if r.phase == "Draining"] == ["decode-0", "decode-1"]


@pytest.mark.parametrize("works", [True, False])
def test_prefill_role_is_removed_only_for_a_decode_that_works(works):
    world = World(3, 3)
    world.revision, world.broken = "p1 d1 -", set() if works else {"d1-"}
    del world.replicas["prefill"]
    for _ in range(30):
        world.tick()
        assert world.serving("decode") >= 2
    assert (world.ready("prefill"), world.progress()) == (
        (0, "Complete") if works else (3, "Stalled")
    )


def test_prefill_role_is_added_within_the_limits():
    world = World(None, 3)
    world.revision, world.replicas = FIRST, {"prefill": 1, "decode": 3}
    for _ in range(30):
        world.tick()
        assert world.serving("decode") >= 2
    assert world.progress() == "Complete"


@pytest.mark.parametrize("revision", ["p1 d2 k1", "p1 d1 k2"])
def test_rollout_ends_while_the_other_role_is_scaled_to_zero(revision):
    world = World(0, 3)
    world.revision = revision
    world.settle()
    assert world.progress() == "Complete"


def test_instances_of_a_deleted_revision_serve_until_they_are_replaced_or_fail():
    world = World(None, 3, max_surge=0)
    world.deleted, world.revision, world.broken = {world.revision}, "p1 bad -", {"bad-"}
    world.settle()
    assert world.ready("decode") == 2
    FAULTS["crashed"](world, world.pod_of("decode-0"))
    world.settle()
    assert world.record("decode-0").revision == "p1 bad -"


def test_serves_needs_a_ready_pair():
    world = World(1, 1)
    assert rollout.serves(world.records, world.template_of)
    assert not rollout.serves(world.records[1:], world.template_of)


def test_revision_that_never_becomes_ready_stops_and_its_correction_rolls_at_once():
    world = World(decode=3)
    world.revision, world.broken = "p1 bad k1", {"badk1"}
    world.settle(600)
    assert (world.ready("decode"), world.progress()) == (3, "Stalled")
    world.revision = "p1 d2 k1"
    world.reconcile()
    assert [r.revision for r in world.records if r.phase == "Draining"] == ["p1 bad k1"]
    world.settle()
    assert world.progress() == "Complete"


def test_paused_rollout_replaces_nothing_but_repairs_and_scales_on_the_old_revision():
    world = World()
    world.revision, world.rollout = "p1 d2 k1", Rollout(paused=True)
    world.change(world.pod_of("decode-0"), ending="crashed")
    world.replicas["decode"] = 3
    world.settle()
    assert {record.revision for record in world.records} == {"p1 d1 k1"}
    assert (world.ready("decode"), world.progress()) == (3, "Paused")


def test_scale_down_takes_an_unready_instance_before_a_ready_one():
    world = World(decode=3)
    world.change(world.pod_of("decode-0"), ready=False, trouble="stuck")
    world.replicas["decode"] = 2
    world.settle()
    assert [record.name for record in world.records if record.role == "decode"] == [
        "decode-1",
        "decode-2",
    ]


@pytest.mark.parametrize(
    ("asked", "fixed", "expected"),
    [
        ((2, 3), {}, (2, 3)),
        ((1, 6), {}, (3, 6)),
        ((9, 1), {}, (9, 5)),
        ((1, 6), {"prefill_replicas": 1}, (1, 2)),
        ((9, 1), {"decode_replicas": 1}, (2, 1)),
        ((0, 0), {}, (0, 0)),
        ((2, 3), {"suspend": True}, (0, 0)),
    ],
)
def test_ratio_bounds(asked, fixed, expected):
    controls = Controls(
        scaling=Scaling(min_prefill_per_decode=0.5, max_prefill_per_decode=2), **fixed
    )
    assert (
        tuple(scaling.wanted(controls, dict(zip(rollout.ROLES, asked, strict=True))).values())
        == expected
    )


@pytest.mark.parametrize(
    ("pinned", "scaled", "phases", "expected"),
    [
        (0, {"decode": 5}, ["Ready"], 0),
        (None, {"decode": 0}, ["Ready"], 0),
        (None, {}, ["Ready", "Starting", "Draining"], 2),
        (None, {}, [], 1),
    ],
)
def test_count_comes_from_the_manifest_the_role_or_what_runs(pinned, scaled, phases, expected):
    records = [Instance(role="decode", index=0, epoch=1, revision="r", phase=p) for p in phases]
    asked = scaling.asked(Controls(decode_replicas=pinned), ["decode"], scaled, records)
    assert asked == {"decode": expected}
