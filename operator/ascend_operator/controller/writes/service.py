"""What is written about a service itself: its status and its events."""

import logging
import time
from collections.abc import Callable, Iterable
from datetime import UTC, datetime

from ascend_operator.api.base import API_VERSION, Object
from ascend_operator.controller.snapshot import S, Snapshot
from ascend_operator.controller.writes.api import FencedApi
from ascend_operator.lifecycle import conditions
from ascend_operator.lifecycle.events import Event
from ascend_operator.render.objects import Owner
from ascend_runtime.kube import TRANSIENT_ERRORS, ApiError, key_of, path_of

_LONGEST_EVENT = 1000

log = logging.getLogger(__name__)


class ServiceWriter:
    def __init__(self, api: FencedApi) -> None:
        self._api = api

    async def refresh(self, key: tuple[str, str], uid: str) -> Object | None:
        """kopf misses deletions that fall into a gap of its watch, so look for ourselves."""
        live = await self._api.kube.find(path_of(API_VERSION, self._api.cache.owner_kind, *key))
        if live is None:
            self._api.cache.forget_service(key, uid)
        else:
            self._api.cache.see_service(live, deleted=False)
        return live

    async def record(
        self,
        found: Snapshot[S],
        verdicts: dict[str, conditions.Verdict],
        changes: Object,
        events_between: Callable[[S, S], Iterable[Event]],
    ) -> bool:
        """Write status if it changed, and tell of what did. False if the service is gone."""
        before, generation = found.status, found.generation
        stamped = conditions.stamped(verdicts, before.conditions, generation, time.time())
        after = before.model_copy(
            update={**changes, "conditions": stamped, "observed_generation": generation}
        )
        if after == before:
            return True
        if not await self._write_status(found.raw, after.dump()):
            return False
        for event in events_between(before, after):
            await self.event(found.owner, event)
        return True

    async def _write_status(self, service: Object, status: Object) -> bool:
        """Write a service's status, and return False if the service is gone.

        It fails if there is a newer version, so nothing is ever done on stale memory.
        """
        key, kind = key_of(service), service["kind"]
        identifying = "name", "namespace", "uid", "resourceVersion"
        metadata = {field: service["metadata"][field] for field in identifying}
        body = {"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "status": status}
        try:
            path = f"{path_of(API_VERSION, kind, *key)}/status"
            written = await self._api.write("PUT", path, body)
        except ApiError as error:
            if error.status in (404, 409) and not await self.refresh(key, metadata["uid"]):
                return False
            raise
        if key in self._api.cache.services:
            self._api.cache.remember_service(written)
        return True

    async def event(self, owner: Owner, event: Event) -> None:
        """Log an event and post it on the service. One that the cluster does not take is lost."""
        log.info("%s/%s %s: %s", owner.namespace, owner.name, event.reason, event.message)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        service = {"name": owner.name, "namespace": owner.namespace, "uid": owner.uid}
        body = {
            "metadata": {"generateName": f"{owner.name}."},
            "involvedObject": {"apiVersion": API_VERSION, "kind": owner.kind, **service},
            "type": "Warning" if event.warning else "Normal",
            "reason": event.reason,
            "message": event.message[:_LONGEST_EVENT],
            "source": {"component": "ascend-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._api.write("POST", path_of("v1", "Event", owner.namespace), body)
        except TRANSIENT_ERRORS as error:
            log.warning("An event was lost: %r", error)
