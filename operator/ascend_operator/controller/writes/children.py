"""Creates, changes and deletes what a service owns."""

import hashlib

import orjson

from ascend_operator.api.base import ROLE_KIND, Object
from ascend_operator.controller import managed_fields
from ascend_operator.controller.cache import Child
from ascend_operator.controller.kinds import KINDS, REVISION_KIND
from ascend_operator.controller.writes.api import FencedApi, address_of, path_at
from ascend_operator.controller.writes.ownership import Ownership
from ascend_operator.render.objects import Owner
from ascend_runtime.kube import APPLY_PATCH, MERGE_PATCH, ApiError, path_of

# An apply with a version that no object has creates one, and conflicts with any that exists.
_ONLY_IF_ABSENT = {"resourceVersion": "1"}


def _digest(item: Object) -> str:
    """Every reconciliation takes this of every object, for which `names.digest` is too slow."""
    return hashlib.sha256(orjson.dumps(item, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]


def is_as_applied(item: Object, known: Child | None) -> bool:
    """Whether this very object was the last to be applied, and nobody has changed its fields."""
    if known is None or known.fields is None or known.applied != _digest(item):
        return False
    return managed_fields.cover(orjson.loads(known.fields), item)


class ChildWriter:
    """A write that is on its way to the cache is not repeated. A refusal raises RefusedError."""

    def __init__(self, api: FencedApi, ownership: Ownership) -> None:
        self._api, self._ownership = api, ownership

    async def _apply(self, item: Object, precondition: Object) -> Object:
        body = item | {"metadata": item["metadata"] | precondition}
        return await self._api.write(
            "PATCH", path_at(address_of(item)), body, APPLY_PATCH, force="true"
        )

    async def create(self, owner: Owner, item: Object) -> bool:
        """Create an object that never changes, or claim it if it exists. False if just done."""
        address = address_of(item)
        if not self._api.cache.begin_write(address, "create"):
            return False
        with self._api.attempt(address):
            try:
                if item["kind"] == REVISION_KIND:
                    # The server then spells the JSON in `data` itself, as every patch will.
                    await self._apply(item, _ONLY_IF_ABSENT)
                else:
                    await self._api.write("POST", KINDS[item["kind"]].path(owner.namespace), item)
            except ApiError as error:
                if error.status != 409:
                    raise
                await self._ownership.claim(owner, address)
        return True

    async def create_secret(self, item: Object) -> bool:
        """Create a Secret, or return False if it exists. The operator may do no more with one."""
        with self._api.attempt(address_of(item)):
            try:
                path = path_of("v1", "Secret", item["metadata"]["namespace"])
                await self._api.write("POST", path, item)
            except ApiError as error:
                if error.status != 409:
                    raise
                return False
        return True

    async def apply(self, owner: Owner, item: Object, known: Child | None) -> None:
        """Make our fields of an object as rendered, by server-side apply. Others' are kept."""
        address, digest = address_of(item), _digest(item)
        if not self._api.cache.begin_write(address, digest):
            return
        annotations = item["metadata"].get("annotations", {}) | {managed_fields.APPLIED: digest}
        item = item | {"metadata": item["metadata"] | {"annotations": annotations}}
        with self._api.attempt(address):
            if known is None:
                try:
                    await self._apply(item, _ONLY_IF_ABSENT)
                    return
                except ApiError as error:
                    if error.status != 409:
                        raise
            if known and known.fields:
                uid = known.uid
            else:
                live = await self._ownership.claim(owner, address)
                if entries := managed_fields.inherited(live["metadata"]):
                    await self._api.amend(live, {"managedFields": entries})
                uid = live["metadata"]["uid"]
            live = await self._apply(item, {"uid": uid})
            while entries := managed_fields.unshared(live["metadata"]):
                try:
                    await self._api.amend(live, {"managedFields": entries})
                    return
                except ApiError as error:
                    # The apply has set its controller to work. No later apply would retry this.
                    if error.status != 409:
                        raise
                    live = await self._api.read(address)

    async def renumber(self, owner: Owner, name: str, number: int, annotations: Object) -> None:
        """Make a stored revision the latest again."""
        address = REVISION_KIND, owner.namespace, name
        if self._api.cache.begin_write(address, f"number {number}"):
            with self._api.attempt(address):
                live = await self._api.read(address)
                merged = live["metadata"].get("annotations", {}) | annotations
                await self._api.amend(live, {"annotations": merged}, revision=number)

    async def annotate(self, owner: Owner, pod: str, annotations: Object) -> None:
        """Set annotations of a pod, which does not restart it."""
        address = "Pod", owner.namespace, pod
        if self._api.cache.begin_write(address, _digest(annotations)):
            with self._api.attempt(address):
                change = {"metadata": {"annotations": annotations}}
                await self._api.write("PATCH", path_at(address), change, MERGE_PATCH)

    async def delete(
        self, owner: Owner, kind: str, name: str, uid: str, grace: int | None = None
    ) -> bool:
        """Delete this very object, with its own grace period unless one is given.

        Returns False if that was just done.
        """
        address = kind, owner.namespace, name
        if is_new := self._api.cache.begin_write(address, f"delete {uid}"):
            with self._api.attempt(address):
                await self._api.delete(address, uid, grace)
        return is_new

    async def patch_role(self, owner: Owner, name: str, part: str, values: Object) -> bool:
        """Set the spec or the status of an AscendInferenceRole. False if that was just done."""
        address = ROLE_KIND, owner.namespace, name
        if is_new := self._api.cache.begin_write(address, _digest(values)):
            path = path_at(address) + ("/status" if part == "status" else "")
            with self._api.attempt(address):
                await self._api.write("PATCH", path, {part: values}, MERGE_PATCH)
        return is_new
