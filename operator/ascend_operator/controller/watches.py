"""The list-and-watch loops that fill the cache with all but the services, which kopf watches."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial
from itertools import product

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


def _retrying(path: str, listed: asyncio.Event, *, optional: bool) -> Callable[[Exception], float]:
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


class Watches:
    """Runs watches as tasks of a group, in each of the operator's namespaces."""

    def __init__(self, kube: Kube, tasks: asyncio.TaskGroup, namespaces: list[str | None]) -> None:
        self.kube, self.tasks, self.namespaces = kube, tasks, namespaces
        self._listed: list[asyncio.Event] = []

    def follow(
        self,
        path: str,
        on_list: Callable[[list[Object]], None],
        on_event: Callable[[Object, bool], None],
        optional: bool,
        **query: str,
    ) -> None:
        self._listed.append(listed := asyncio.Event())

        def take_list(items: list[Object]) -> None:
            on_list(items)
            listed.set()

        on_error = _retrying(path, listed, optional=optional)
        self.tasks.create_task(self.kube.watch(path, take_list, on_event, on_error, **query))

    async def until_listed(self) -> None:
        """Wait until each watch has given its first list, or found that its kind is absent."""
        for listed in self._listed:
            await listed.wait()

    def children(self, cache: Cache, kinds: Iterable[str]) -> None:
        """Follow the objects of these kinds that have the label of the cache's owners."""
        label = OWNER_LABELS[cache.owner_kind]
        for kind, namespace in product(kinds, self.namespaces):
            row, on_list = KINDS[kind], partial(cache.see_children, kind, namespace)
            on_event, optional = partial(cache.see_child, kind), bool(row.optional)
            self.follow(row.path(namespace), on_list, on_event, optional, labelSelector=label)

    def device_reports(self, cache: Cache, namespace: str) -> None:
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
            nodes = {raw["metadata"]["name"].removeprefix(devices.REPORT_PREFIX) for raw in items}
            for node in cache.faults.keys() - nodes:
                cache.see_faults(node, [])
            for raw in items:
                on_event(raw, False)

        self.follow(path_of("v1", "ConfigMap", namespace), on_list, on_event, optional=True)
