"""Every change that the operator makes to a cluster."""

import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from ascend_operator.api.base import API_VERSION, ROLE_KIND, SERVICE_KIND, Object
from ascend_operator.controller.cache import API_OF, APPLIED, Cache, Child
from ascend_operator.plan import names
from ascend_operator.render.objects import Owner
from ascend_runtime import contract
from ascend_runtime.kube import MERGE_PATCH, TRANSIENT_ERRORS, ApiError, Kube, key_of, path_of

# The annotations that are ours on an object, so that one taken out of a manifest is removed.
_OUR_ANNOTATIONS = f"{contract.GROUP}/annotations"
_TRUST_SECONDS = 20
_LONGEST_EVENT = 1000

log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The cluster will not take an object. A person must act, so the text goes into status."""


class Writer:
    def __init__(self, kube: Kube, cache: Cache, before_writing: Callable[[], None]) -> None:
        self._kube, self._cache, self._before_writing = kube, cache, before_writing
        self.writes = 0

    async def _write(self, method: str, path: str, body: Object, *content_type: str) -> Object:
        self._before_writing()
        self.writes += 1
        return await self._kube.call(method, path, body, *content_type)

    def _is_in_flight(self, kind: str, namespace: str, name: str, applied: str | None) -> bool:
        written = self._cache.in_flight.get((kind, namespace, name))
        return written is not None and written[0] == applied and time.monotonic() < written[1]

    async def _send(self, method: str, item: Object, applied: str | None) -> None:
        kind, (namespace, name) = item["kind"], key_of(item)
        path = path_of(item["apiVersion"], kind, namespace, name if method == "PUT" else "")
        self._cache.in_flight[kind, namespace, name] = applied, time.monotonic() + _TRUST_SECONDS
        try:
            await self._write(method, path, item)
        except TRANSIENT_ERRORS as error:
            self._cache.in_flight.pop((kind, namespace, name), None)
            if isinstance(error, ApiError) and error.status in (400, 403, 404, 413, 422):
                raise RefusedError(f"{kind} {name} was refused: {error}") from error
            raise

    async def create(self, item: Object, known: Child | None = None) -> None:
        """For objects that never change. One that exists already is left as it is."""
        if known or self._is_in_flight(item["kind"], *key_of(item), None):
            return
        try:
            await self._send("POST", item, None)
        except ApiError as error:
            if error.status != 409:
                raise
            await self._ours(item)

    async def _ours(self, item: Object) -> Object:
        kind, (namespace, name) = item["kind"], key_of(item)
        live = await self._kube.find(path_of(item["apiVersion"], kind, namespace, name))
        if live is None:
            raise ApiError(409, f"{kind} {name} has just been deleted")
        owners = {owner["uid"] for owner in live["metadata"].get("ownerReferences", ())}
        if item["metadata"]["ownerReferences"][0]["uid"] not in owners:
            raise RefusedError(
                f"{kind} {name} exists and belongs to something else. Remove it, or rename "
                "the service."
            )
        return live

    async def apply(self, item: Object, known: Child | None, version: object) -> None:
        """Create the object, or update it if it was last written for another `version`."""
        applied, metadata = names.digest(version), item["metadata"]
        if self._is_in_flight(item["kind"], *key_of(item), applied) or (
            known and known.applied == applied
        ):
            return None
        given = metadata.get("annotations", {})
        metadata["annotations"] = {**given, APPLIED: applied}
        if given:
            metadata["annotations"][_OUR_ANNOTATIONS] = ",".join(sorted(given))
        if known is None:
            try:
                return await self._send("POST", item, applied)
            except ApiError as error:
                if error.status != 409:
                    raise
        live = (await self._ours(item))["metadata"]
        theirs = live.get("annotations", {})
        former = {_OUR_ANNOTATIONS, *theirs.get(_OUR_ANNOTATIONS, "").split(",")}
        kept = {key: value for key, value in theirs.items() if key not in former}
        item["metadata"] = live | {
            "labels": live.get("labels", {}) | metadata["labels"],
            "annotations": kept | metadata["annotations"],
        }
        await self._send("PUT", item, applied)

    async def delete(
        self, kind: str, namespace: str, name: str, uid: str, grace: int | None = None
    ) -> None:
        self._before_writing()
        self.writes += 1
        options = {} if grace is None else {"gracePeriodSeconds": grace}
        await self._kube.delete(path_of(API_OF[kind], kind, namespace, name), uid, **options)

    async def status(self, service: Object, status: Object) -> bool:
        """Fails on a newer version, so nothing is ever done on stale memory. False if it is
        gone."""
        key = key_of(service)
        metadata = {
            field: service["metadata"][field]
            for field in ("name", "namespace", "uid", "resourceVersion")
        }
        body = {
            "apiVersion": API_VERSION,
            "kind": SERVICE_KIND,
            "metadata": metadata,
            "status": status,
        }
        try:
            written = await self._write(
                "PUT", f"{path_of(API_VERSION, SERVICE_KIND, *key)}/status", body
            )
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            # kopf misses deletions that fall into a gap of its watch, so look for ourselves.
            live = await self._kube.find(path_of(API_VERSION, SERVICE_KIND, *key))
            if live is None:
                self._cache.forget_service(key, metadata["uid"])
                return False
            self._cache.remember_service(live)
            raise
        if key in self._cache.services:
            self._cache.remember_service(written)
        return True

    async def patch_role(self, namespace: str, name: str, part: str, values: Object) -> None:
        path = path_of(API_VERSION, ROLE_KIND, namespace, name)
        await self._write(
            "PATCH", f"{path}/status" if part == "status" else path, {part: values}, MERGE_PATCH
        )

    async def event(
        self, owner: Owner, reason: str, message: str, *, warning: bool = False
    ) -> None:
        log.info("%s/%s %s: %s", owner.namespace, owner.name, reason, message)
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"generateName": f"{owner.name}."},
            "involvedObject": {"apiVersion": API_VERSION, "kind": SERVICE_KIND, **vars(owner)},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message[:_LONGEST_EVENT],
            "source": {"component": "ascend-operator"},
            "firstTimestamp": now,
            "lastTimestamp": now,
            "count": 1,
        }
        try:
            await self._write("POST", path_of("v1", "Event", owner.namespace), event)
        except TRANSIENT_ERRORS as error:
            log.warning("An event was lost: %r", error)
