"""Creates, changes and deletes what a service owns."""

from ascend_operator.api.base import Object
from ascend_operator.controller import managed_fields
from ascend_operator.controller.cache import Child
from ascend_operator.controller.kinds import KINDS, REVISION_KIND
from ascend_operator.controller.writes.api import FencedApi, address_of, path_at, unless_conflict
from ascend_operator.controller.writes.ownership import Ownership
from ascend_operator.render.objects import Owner
from ascend_runtime.kube import APPLY_PATCH, MERGE_PATCH, path_of

# An apply with a version that no object has creates one, and conflicts with any that exists.
_ONLY_IF_ABSENT = {"resourceVersion": "1"}


class ChildWriter:
    """A write that is on its way to the cache is not repeated. A refusal raises RefusedError."""

    def __init__(self, api: FencedApi, ownership: Ownership) -> None:
        self._api, self._ownership = api, ownership

    async def _apply(self, item: Object, precondition: Object) -> Object:
        body = item | {"metadata": item["metadata"] | precondition}
        path = path_at(address_of(item))
        return await self._api.write("PATCH", path, body, APPLY_PATCH, force="true")

    async def create(self, owner: Owner, item: Object) -> Object | None:
        """Create an object that never changes, or claim it if it exists. None if just done."""
        address = address_of(item)
        if not self._api.cache.begin_write(address, "create"):
            return None
        if item["kind"] == REVISION_KIND:
            # The server then spells the JSON in `data` itself, as every patch will.
            write = self._apply(item, _ONLY_IF_ABSENT)
        else:
            write = self._api.write("POST", KINDS[item["kind"]].path(owner.namespace), item)
        with self._api.attempt(address):
            return await unless_conflict(write) or await self._ownership.claim(owner, address)

    async def create_secret(self, item: Object) -> bool:
        """Create a Secret, or return False if it exists. The operator may do no more with one."""
        path = path_of("v1", "Secret", item["metadata"]["namespace"])
        with self._api.attempt(address_of(item)):
            return bool(await unless_conflict(self._api.write("POST", path, item)))

    async def apply(self, owner: Owner, item: Object, known: Child | None) -> None:
        """Make our fields of an object as rendered, by server-side apply. Others' are kept."""
        address, digest = address_of(item), managed_fields.digest(item)
        if not self._api.cache.begin_write(address, digest):
            return
        annotations = item["metadata"].get("annotations", {}) | {managed_fields.APPLIED: digest}
        item = item | {"metadata": item["metadata"] | {"annotations": annotations}}
        with self._api.attempt(address):
            if known is None and await unless_conflict(self._apply(item, _ONLY_IF_ABSENT)):
                return
            if known and known.fields:
                uid = known.uid
            else:
                live = await self._ownership.claim(owner, address)
                if entries := managed_fields.inherited(live["metadata"]):
                    await self._api.amend(live, {"managedFields": entries})
                uid = live["metadata"]["uid"]
            live = await self._apply(item, {"uid": uid})
            while entries := managed_fields.unshared(live["metadata"]):
                if await unless_conflict(self._api.amend(live, {"managedFields": entries})):
                    return
                # The apply has set its controller to work. No later apply would retry this.
                live = await self._api.read(address)

    async def renumber(self, owner: Owner, name: str, number: int, annotations: Object) -> None:
        """Make a stored revision the latest again."""
        address = REVISION_KIND, owner.namespace, name
        if self._api.cache.begin_write(address, f"number {number}"):
            with self._api.attempt(address):
                live = await self._api.read(address)
                merged = live["metadata"].get("annotations", {}) | annotations
                await self._api.amend(live, {"annotations": merged}, revision=number)

    async def patch(self, owner: Owner, kind: str, name: str, change: Object) -> bool:
        """Merge either a status or other fields into an object. False if that was just done."""
        address = kind, owner.namespace, name
        if is_new := self._api.cache.begin_write(address, managed_fields.digest(change)):
            path = path_at(address) + ("/status" if "status" in change else "")
            with self._api.attempt(address):
                await self._api.write("PATCH", path, change, MERGE_PATCH)
        return is_new

    async def delete(
        self, owner: Owner, kind: str, name: str, uid: str, grace: int | None = None
    ) -> bool:
        """Delete this very object, by default with its own grace period. False if just done."""
        address = kind, owner.namespace, name
        if is_new := self._api.cache.begin_write(address, f"delete {uid}"):
            with self._api.attempt(address):
                await self._api.delete(address, uid, grace)
        return is_new
