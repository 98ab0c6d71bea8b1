"""The list-and-watch loops that fill the cache with all but the services, which kopf watches."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import NoReturn

from ascend_operator.api.base import OWNER_LABELS, Object
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.kinds import KINDS, MALFORMED
from ascend_operator.lifecycle import devices
from ascend_runtime.kube import ApiError, Kube, path_of

_ABSENT_KIND_RETRY_SECONDS = 10
# Helm may still be creating the operator's roles when it starts.
_GRANT_SECONDS = 60

log = logging.getLogger(__name__)


class CannotWatchError(Exception):
    """The cluster lacks a kind that the operator needs, or forbids reading it."""


def retrying(path: str, listed: asyncio.Event, *, optional: bool) -> Callable[[Exception], float]:
    """Handles a watch's errors. A kind that is optional and absent counts as listed."""
    give_up_at = time.monotonic() + _GRANT_SECONDS

    def seconds_to_wait(error: Exception) -> float:
        unavailable = isinstance(error, ApiError) and error.status in (403, 404)
        if unavailable and optional:
            if not listed.is_set():
                log.info("Going on without %s until it can be listed: %s", path, error)
            listed.set()
            return _ABSENT_KIND_RETRY_SECONDS
        if unavailable and not listed.is_set() and time.monotonic() > give_up_at:
            # Holding the Lease while doing nothing would look healthy.
            raise CannotWatchError(
                f"{path} cannot be listed: {error}. Apply crds/, and upgrade the chart."
            )
        log.warning("Watching %s failed, and will be retried: %r", path, error)
        return 1

    return seconds_to_wait


async def children(
    kube: Kube, cache: Cache, kind: str, namespace: str | None, listed: asyncio.Event
) -> NoReturn:
    """Follow one owned kind. `listed` is set once the cache has it, or the cluster has none."""

    def on_list(items: list[Object]) -> None:
        cache.see_children(kind, namespace, items)
        listed.set()

    path = KINDS[kind].path(namespace)
    on_error = retrying(path, listed, optional=bool(KINDS[kind].optional))
    on_event = partial(cache.see_child, kind)
    await kube.watch(
        path, on_list, on_event, on_error, labelSelector=OWNER_LABELS[cache.owner_kind]
    )


def start_children(
    tasks: asyncio.TaskGroup,
    kube: Kube,
    cache: Cache,
    kinds: Iterable[str],
    namespaces: list[str | None],
) -> list[asyncio.Event]:
    """Follow these kinds in these namespaces. All is in the cache once every event is set."""
    listed = {(kind, namespace): asyncio.Event() for kind in kinds for namespace in namespaces}
    for (kind, namespace), event in listed.items():
        tasks.create_task(children(kube, cache, kind, namespace, event))
    return list(listed.values())


async def device_reports(
    kube: Kube, cache: Cache, namespace: str, listed: asyncio.Event
) -> NoReturn:
    """Follow the ConfigMaps in which the device plugin reports each node's faults."""

    def on_event(raw: Object, deleted: bool) -> None:
        name = raw["metadata"]["name"]
        if name.startswith(devices.REPORT_PREFIX):
            try:
                faults = [] if deleted else devices.faults_in(raw)
            except MALFORMED as error:
                return log.warning("The device report %s cannot be read: %s", name, error)
            cache.see_faults(name.removeprefix(devices.REPORT_PREFIX), faults)

    def on_list(items: list[Object]) -> None:
        reported = {raw["metadata"]["name"].removeprefix(devices.REPORT_PREFIX) for raw in items}
        for node in cache.faults.keys() - reported:
            cache.see_faults(node, [])
        for raw in items:
            on_event(raw, False)
        listed.set()

    path = path_of("v1", "ConfigMap", namespace)
    await kube.watch(path, on_list, on_event, retrying(path, listed, optional=True))
