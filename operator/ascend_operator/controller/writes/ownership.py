"""Takes objects into a service's ownership, and lets them go."""

from ascend_operator.api.base import Object
from ascend_operator.controller.cache import Address, controller_of
from ascend_operator.controller.refusals import NameTakenError
from ascend_operator.controller.writes.api import FencedApi
from ascend_operator.controller.writes.service import ServiceWriter
from ascend_operator.render.objects import Owner
from ascend_runtime.kube import ApiError


class Ownership:
    def __init__(self, api: FencedApi, service: ServiceWriter) -> None:
        self._api, self._service = api, service

    async def claim(self, owner: Owner, address: Address) -> Object:
        """The object, once it has the service's label and owner reference."""
        live = await self._api.read(address)
        metadata = live["metadata"]
        controller, labels = controller_of(metadata), metadata.get("labels", {})
        is_labelled = labels.get(owner.label) == owner.name
        if controller.get("uid") == owner.uid:
            labelled = {"labels": labels | {owner.label: owner.name}}
            return live if is_labelled else await self._api.amend(live, labelled)
        if controller or not is_labelled:
            raise NameTakenError.by(controller, address[0], address[2], owner)
        # A deletion that orphans the children can reach their watches before the service's.
        service = await self._service.refresh((owner.namespace, owner.name), owner.uid)
        found = service["metadata"] if service else {}
        if found.get("uid") != owner.uid or "deletionTimestamp" in found:
            raise ApiError(409, f"{owner.name} is being deleted")
        references = [*metadata.get("ownerReferences", ()), owner.reference]
        return await self._api.amend(live, {"ownerReferences": references})

    async def adopt(self, owner: Owner, kind: str, name: str) -> None:
        """Become the controller of a labelled object that has none."""
        address = kind, owner.namespace, name
        if self._api.cache.begin_write(address, "adopt"):
            with self._api.attempt(address):
                await self.claim(owner, address)

    async def orphan(self, owner: Owner, kind: str, name: str) -> None:
        """Take the service's owner reference off an object."""
        address = kind, owner.namespace, name
        with self._api.attempt(address):
            live = await self._api.read(address)
            references = live["metadata"].get("ownerReferences", [])
            others = [reference for reference in references if reference["uid"] != owner.uid]
            if others != references:
                await self._api.amend(live, {"ownerReferences": others})
