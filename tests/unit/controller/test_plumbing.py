"""The queue, the cache and the watches."""

import asyncio

import pytest

from ascend_operator.controller import watches
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.queue import Queue
from ascend_runtime import contract
from ascend_runtime.kube import ApiError

KEY = "default", "chat"


@pytest.mark.asyncio
async def test_queue_merges_events_never_overlaps_and_retries_an_error():
    queue, active, done = Queue(), [], asyncio.Event()

    async def handle(key):
        assert not active
        active.append(key)
        for _ in range(3 * (queue.runs == 1)):
            queue.add(key)
            await asyncio.sleep(0)
        active.clear()
        if queue.runs == 2:
            raise ApiError(503, "busy")
        if queue.runs == 3:
            done.set()

    queue.add(KEY)
    queue.add(KEY)
    workers = [asyncio.create_task(queue.work(handle)) for _ in range(2)]
    await done.wait()
    assert (queue.runs, queue.errors, len(queue)) == (3, 1, 0)
    for worker in workers:
        worker.cancel()


def account(namespace):
    labels = {contract.SERVICE_LABEL: "chat"}
    return {"metadata": {"name": "a", "namespace": namespace, "uid": "u", "labels": labels}}


def test_a_list_shows_what_went_during_a_gap_in_its_own_namespace():
    changed = []
    cache = Cache(changed.append)
    cache.see_children("ServiceAccount", None, [account("default"), account("other")])
    cache.see_children("ServiceAccount", "other", [account("other")])
    cache.see_children("ServiceAccount", "default", [])
    assert list(cache.children) == [("other", "chat")]
    assert changed == [KEY, ("other", "chat"), KEY]


def test_a_late_event_does_not_undo_a_newer_service():
    def service(version):
        return {"metadata": {"name": "chat", "namespace": "default", "resourceVersion": version}}

    cache = Cache(lambda _key: None)
    assert [cache.remember_service(service(v)) for v in ("9", "10", "9")] == [True, True, False]


class Failing:
    def __init__(self, status):
        self.error = ApiError(status, "no")

    async def watch(self, _path, _on_list, _on_event, on_error, **_query):
        on_error(self.error)


async def is_listed_after(status, kind):
    async with asyncio.TaskGroup() as tasks:
        found = watches.Watches(Failing(status), tasks, [None])
        found.children(Cache(lambda _key: None), [kind])
    waiting = asyncio.create_task(found.until_listed())
    await asyncio.sleep(0)
    return not waiting.cancel()


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("kind", "status", "goes_on"),
    [
        ("PodGroup", 404, True),
        ("PodGroup", 403, True),
        ("PodGroup", 503, False),
        ("Pod", 404, False),
    ],
)
async def test_only_an_optional_kind_that_is_absent_is_not_waited_for(kind, status, goes_on):
    assert await is_listed_after(status, kind) == goes_on


@pytest.mark.asyncio
async def test_operator_that_may_not_list_a_kind_stops_and_says_so(monkeypatch):
    monkeypatch.setattr(watches, "_GRANT_SECONDS", -1)
    expected = pytest.RaisesExc(watches.CannotWatchError, match="/api/v1/pods cannot be listed")
    with pytest.RaisesGroup(expected):
        await is_listed_after(403, "Pod")
