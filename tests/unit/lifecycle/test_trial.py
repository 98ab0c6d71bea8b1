"""No edit leaves a service down: untried revisions, canaries, and the way back."""

import os
import random

import pytest

from ascend_operator.api.spec import Canary, Rollout
from ascend_operator.api.status import Instance
from ascend_operator.lifecycle import conditions
from ascend_operator.lifecycle.room import lacks_room
from tests.unit.lifecycle.world import World

OLD, NEW, BAD = "p1 d1 -", "p1 d2 -", "p1 bad -"
# The default, and the default that 0.1.0 wrote into every stored service.
DEFAULTS = pytest.mark.parametrize("options", [{}, {"max_surge": 0}])


def with_bad_edit(replicas, **options):
    world = World(None, replicas, **options)
    world.revision, world.broken = BAD, {"bad-"}
    return world


def steer(world, **changes):
    world.rollout = world.rollout.model_copy(update=changes)


def message(world):
    return conditions.progressing(world.records, world.goal, world.template_of).message


@DEFAULTS
@pytest.mark.parametrize(("edit", "end"), [("p2 d2 k2", "Complete"), ("p1 bad k2", "Stalled")])
def test_only_instances_serve_until_new_ones_beside_them_do(options, edit, end):
    world = World(1, 1, **options)
    world.revision, world.broken = edit, {"badk2"}
    for _ in range(150):
        world.tick()
        assert world.serving("decode")
    assert world.progress() == end


@DEFAULTS
@pytest.mark.parametrize(("replicas", "room"), [(1, 2), (1, 3), (3, 6)])
@pytest.mark.parametrize("edit", ["p1 d2 k1", "p2 d2 k2"])
def test_without_free_devices_a_good_edit_rolls_out_in_place(options, replicas, room, edit):
    world = World(replicas, replicas, room=room, **options)
    world.revision = edit
    for _ in range(60):
        world.tick()
        assert world.progress() != "Stalled", message(world)
    assert (world.progress(), world.served) == ("Complete", edit)


@DEFAULTS
@pytest.mark.parametrize("fault", ["broken", "crashing"])
@pytest.mark.parametrize("replicas", [1, 3])
@pytest.mark.parametrize("edit", ["p1 bad k1", "p2 bad k2", "p1 bad -"])
def test_without_free_devices_the_old_revision_returns_once(options, fault, replicas, edit):
    world = World(replicas, replicas, room=2 * replicas, **options)
    world.revision = edit
    if edit.endswith("-"):
        del world.replicas["prefill"]
    setattr(world, fault, {world.goal.hashes["decode"]})
    world.settle(90)
    assert world.revisions() == world.revisions("Ready") == {"p1 d1 k1": 2 * replicas}
    assert world.progress() == "Stalled"
    assert f"{edit} failed, so p1 d1 k1 was brought back: decode-" in message(world)
    pods = set(world.pods)
    world.now += 1000
    world.settle()
    assert set(world.pods) == pods
    world.revision, world.replicas["prefill"] = "p3 d3 k3", replicas
    world.settle(60)
    assert world.progress() == "Complete"


def test_new_revision_gets_another_turn_if_the_old_one_no_longer_starts():
    world = with_bad_edit(1, room=1)
    world.broken.add("d1-")
    world.settle(100)
    assert world.revisions() == {OLD: 1}
    world.broken.remove("bad-")
    world.settle(300)
    assert world.revisions("Ready") == {BAD: 1}


@pytest.mark.parametrize(
    "options", [{"max_surge": 1}, {"max_unavailable": 0}, {"canary": Canary(instances=1)}]
)
def test_only_instance_is_kept_where_the_manifest_asks_for_that(options):
    world = World(None, 1, room=1, **options)
    world.revision = NEW
    world.settle(300)
    assert (world.revisions("Ready"), world.progress()) == ({OLD: 1}, "Stalled")
    world.room = 2
    world.settle()
    assert world.revisions("Ready")[NEW] == 1


@pytest.mark.parametrize(
    ("reason", "said", "helps"),
    [
        ("Unschedulable", "0/2 nodes are available: 2 Insufficient huawei.com/Ascend910.", True),
        ("Unschedulable", "0/2 nodes are available: 2 node(s) didn't have free ports", True),
        ("Unschedulable", "1/1 tasks in gang unschedulable: pod group is not ready", True),
        ("QuotaExceeded", "exceeded quota: npus", True),
        ("PodBlocked", "FailedAttachVolume: Multi-Attach error for volume", True),
        ("Unschedulable", '0/2 nodes are available: persistentvolumeclaim "x" not found.', False),
        ("Unschedulable", "0/2 nodes are available: 2 node(s) had untolerated taint", False),
        ("NoNodeFits", "no node could ever hold it", False),
    ],
)
def test_an_old_instance_stops_only_where_that_could_help(reason, said, helps):
    record = Instance(role="decode", index=0, epoch=1, revision="r", reason=reason, message=said)
    assert lacks_room(record) == helps


@DEFAULTS
@pytest.mark.parametrize("room", [3, 9])
@pytest.mark.parametrize("after", [3, 16, 100])
def test_scaling_down_a_bad_rollout_keeps_an_instance_that_serves(options, room, after):
    world = with_bad_edit(3, room=room, **options)
    world.settle(after)
    world.replicas["decode"] = 1
    for _ in range(100):
        world.tick()
        assert world.ready("decode")


@DEFAULTS
@pytest.mark.parametrize("paused", [True, False])
@pytest.mark.parametrize("room", [2, 9])
def test_resuming_starts_the_revision_that_served(options, paused, room):
    world = with_bad_edit(2, room=room, **options)
    steer(world, paused=paused)
    world.replicas["decode"] = 0
    world.settle()
    assert not world.pods
    world.replicas["decode"] = 2
    world.settle(3)
    assert world.revisions("Ready")[OLD]
    world.settle(90)
    assert world.revisions("Ready") == {OLD: 2}


@DEFAULTS
def test_scaling_up_a_stalled_rollout_adds_instances_that_serve(options):
    world = with_bad_edit(2, **options)
    world.settle(5)
    world.replicas["decode"] = 4
    world.settle(5)
    steer(world, paused=True)
    world.replicas["decode"] = 6
    world.settle(5)
    assert world.revisions()[BAD] == 1
    world.settle(60)
    assert world.revisions("Ready") == {OLD: 6}


def test_pausing_keeps_the_instance_that_is_starting():
    world = World(None, 1, max_surge=1)
    world.revision = NEW
    world.reconcile()
    steer(world, paused=True)
    world.settle()
    assert (world.revisions("Ready"), world.progress()) == ({OLD: 1, NEW: 1}, "Paused")


@DEFAULTS
@pytest.mark.parametrize(("replicas", "size", "old"), [(1, 1, 1), (10, 1, 9), (5, 3, 2), (2, 2, 1)])
@pytest.mark.parametrize("goes_on", [True, False])
def test_canary_holds_through_scaling_and_suspension(options, replicas, size, old, goes_on):
    first, edit = "p1 d1 k1", "p2 d2 k2"
    world = World(replicas, replicas, canary=Canary(instances=size), **options)
    world.revision = edit
    for count, expected in ((replicas, old), (12, 12 - size), (0, 0), (replicas, old)):
        world.replicas = {"prefill": count, "decode": count}
        world.settle(40)
        if count:
            assert world.revisions() == {first: 2 * expected, edit: 2 * size}
            assert world.progress() == "Canary"
    if goes_on:
        steer(world, canary=None)
    else:
        world.revision = first
    world.settle(60)
    assert (world.revisions(), world.progress()) == ({world.revision: 2 * replicas}, "Complete")


def test_next_canary_replaces_the_last_one():
    world = World(None, 1, canary=Canary(instances=1))
    for edit in (NEW, "p1 d3 -"):
        world.revision = edit
        world.settle()
        assert world.revisions() == {OLD: 1, edit: 1}


@pytest.mark.parametrize("seed", [*range(int(os.environ.get("AIS_ROLLOUT_SEEDS", "25"))), 141])
def test_no_history_gives_up_a_working_instance_for_an_untried_one(seed):
    pick = random.Random(seed)
    has_room = pick.random() < 0.5
    world = World(1, 1, max_surge=pick.choice([None, None, 0]))
    world.crashing = {f"crash{pairing}" for pairing in ("k1", "k2")}
    world.broken = {f"bad{pairing}" for pairing in ("k1", "k2")}
    count = 1

    def scale(to):
        world.replicas = {"prefill": to, "decode": to}
        world.room = 1000 if has_room else 2 * to

    for _ in range(12):
        action = pick.choice(["edit", "edit", "scale", "suspend", "pause", "canary", "back"])
        if action == "edit":
            decode = pick.choice(["d1", "d2", "bad", "crash"])
            world.revision = f"{pick.choice(['p1', 'p2'])} {decode} {pick.choice(['k1', 'k2'])}"
        elif action == "pause":
            steer(world, paused=not world.rollout.paused)
        elif action == "canary":
            steer(world, canary=pick.choice([None, Canary(instances=pick.randint(1, 2))]))
        elif action == "back":
            world.revision = world.served
        count = pick.randint(1, 4) if action == "scale" else count
        scale(0 if action == "suspend" else count)
        for _ in range(pick.choice([1, 4, 15, 50])):
            before = world.serving("decode")
            world.tick(lambda: pick.random() < 0.7)
            if has_room and action != "suspend" and before:
                assert world.serving("decode")
    scale(count)
    world.settle(150)
    assert world.serving("decode") >= max(1, count - 1), message(world)
    epoch = max(record.epoch for record in world.records if record.phase == "Ready")
    world.settle(30)
    assert max(record.epoch for record in world.records if record.phase == "Ready") == epoch
    world.revision, world.rollout = "p9 d9 k9", Rollout()
    world.settle(60)
    assert world.progress() == "Complete", message(world)


def test_an_instance_that_never_served_is_not_waited_for():
    world = World(None, 1, decode_size=1)
    world.replicas["decode"] = 2
    world.reconcile()
    world.replicas["decode"] = 0
    world.reconcile()
    assert world.graces == [None, 15]
