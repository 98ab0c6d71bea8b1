"""What waits for a download, and when one runs again."""

import pytest

from ascend_operator.api.status import Download
from ascend_operator.lifecycle import downloads, repair
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.lifecycle.step import next_step
from tests.unit.lifecycle.world import World

OLD, NEW = "d1-", "d2-"


def advance(world, records, per_node=False, pods=()):
    weights = {OLD: downloads.Weights("old", per_node), NEW: downloads.Weights("new", per_node)}
    weights = {
        key: each for key, each in weights.items() if key in (OLD, *world.goal.hashes.values())
    }
    engines = [pod._replace(template=OLD) for pod in world.pods.values()]
    seen = downloads.Observed("chat", world.now, [*engines, *pods], weights, {}, {})
    records, goal = downloads.advance(records, world.records, world.goal, world.template_of, seen)
    context = repair.RepairContext(world.now, world.repair, {}, "chat")
    step = next_step(world.records, world.epoch, engines, goal, world.template_of, {}, context)
    return records, step


def complete(key, node=None):
    return Download(key=key, node=node, phase="Complete", since=1000)


@pytest.mark.parametrize("node", [None, "node"])
def test_during_a_download_the_old_revision_stays_and_scales(node):
    world = World(prefill=None)
    world.revision, world.replicas = "p1 d2 -", {"decode": 3}
    records, step = advance(world, [complete("old", node)], per_node=bool(node))
    assert [(r.key, r.node, r.phase) for r in records][1:] == [("new", node, "Pending")]
    assert (step.to_delete, [record.revision for record in step.to_start]) == ([], ["p1 d1 -"])
    _, step = advance(world, [complete("old", node), complete("new", node)], per_node=bool(node))
    assert [record.revision for record in step.to_start] == ["p1 d1 -", "p1 d2 -"]


def test_an_instance_that_finds_its_claim_empty_waits_without_devices():
    world = World(prefill=None, decode=1, decode_size=1)
    world.change(world.pod_of("decode-0"), ending="gone", ready=False, missed_model_at=world.now)
    records, step = advance(world, [complete("old")])
    assert (records[0].phase, records[0].attempt) == ("Pending", 1)
    world.records, world.pods, world.now = step.instances, {}, world.now + 10
    for _ in range(3):
        world.records, world.now = advance(world, records)[1].instances, world.now + 10
    assert world.record("decode-0").phase == "Waiting"
    done = Pod(
        downloads.pod_name("chat", records[0]), "uid", succeeded=True, message="7 of 7 bytes"
    )
    (record,), step = advance(world, records, pods=[done])
    assert (record.phase, record.bytes_done, len(step.to_start)) == ("Complete", 7, 1)


def test_a_failure_stays_in_view_through_the_next_attempt():
    world, first = World(prefill=None), Download(key="old")
    failed = Pod(downloads.pod_name("chat", first), "uid", ending="It is full.", ended_at=world.now)
    records, _ = advance(world, [first], pods=[failed])
    assert (records[0].phase, records[0].attempt) == ("Failed", 0)
    world.now += downloads.RETRY_SECONDS
    for _ in range(2):
        records, _ = advance(world, records, pods=[failed])
        assert (records[0].message, records[0].attempt) == ("It is full.", 1)


def test_a_claims_download_leaves_a_silent_node():
    world, first = World(prefill=None), Download(key="old", phase="Downloading")
    stranded = Pod(downloads.pod_name("chat", first), "uid", unready_reason="NodeLost")
    (record,), _ = advance(world, [first], pods=[stranded])
    assert record.attempt == 1
