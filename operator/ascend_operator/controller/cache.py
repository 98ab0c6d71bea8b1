"""What the watches have shown, reduced to what decisions need."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple, Self

import orjson

from ascend_operator.api.base import OWNER_LABELS, SERVICE_KIND, Object
from ascend_operator.controller import managed_fields
from ascend_operator.controller.kinds import KINDS, MALFORMED
from ascend_operator.controller.queue import Key
from ascend_operator.lifecycle.causes import one_line
from ascend_operator.lifecycle.devices import Fault, Faults
from ascend_runtime.kube import key_of

CHANGE_CAUSE: Final = "kubernetes.io/change-cause"
# How long a write is believed in before a watch has shown it.
_TRUST_SECONDS = 20

# A kind, a namespace and a name.
Address = tuple[str, str, str]


def controller_of(metadata: Object) -> Object:
    """The owner reference of the object's controller. It is empty if there is none."""
    return next((ref for ref in metadata.get("ownerReferences", ()) if ref.get("controller")), {})


class Child(NamedTuple):
    """An object that has a service's label."""

    uid: str
    # Its controller's UID, or nothing.
    owner: str
    adoptable: bool
    # The hash of what was last applied, and the JSON of the fields that are still ours.
    applied: str | None
    fields: bytes | None
    # What its kind's row reduces it to.
    detail: Any
    # Why it cannot be reduced. Anyone may put a service's label on anything.
    problem: str | None = None

    @classmethod
    def of(cls, kind: str, raw: Object) -> Self:
        """Reduce an object, as the API server gives it."""
        metadata, row = raw["metadata"], KINDS[kind]
        owner = controller_of(metadata).get("uid", "")
        applied = metadata.get("annotations", {}).get(managed_fields.APPLIED)
        fields = applied and managed_fields.ours(metadata)
        # orjson leaves spare room after what it writes, which a cache should not keep.
        compact = bytes(memoryview(orjson.dumps(fields))) if fields else None
        try:
            adoptable, detail = not owner and row.is_adoptable(raw), row.detail(raw)
        except MALFORMED as error:
            return cls(metadata["uid"], owner, False, None, None, None, one_line(repr(error)))
        return cls(metadata["uid"], owner, adoptable, applied, compact, detail)

    def is_as_applied(self, item: Object) -> bool:
        """Whether this very object was the last to be applied, and nobody has changed it."""
        if self.fields is None or self.applied != managed_fields.digest(item):
            return False
        return managed_fields.cover(orjson.loads(self.fields), item)


def _is_older(one: Object, other: Object) -> bool:
    return int(one["metadata"]["resourceVersion"]) < int(other["metadata"]["resourceVersion"])


@dataclass
class Cache:
    """Services and their children. `on_change` is told of each service that a change concerns.

    Gateways have a cache of their own, in which they take the services' place.
    """

    on_change: Callable[[Key], None]
    owner_kind: str = SERVICE_KIND
    services: dict[Key, Object] = field(default_factory=dict)
    # By service, then by kind and name.
    children: dict[Key, dict[tuple[str, str], Child]] = field(default_factory=dict)
    faults: Faults = field(default_factory=dict)
    # The public keys of each gateway, for the routers of the services that it may use.
    gateway_keys: dict[Key, list[str]] = field(default_factory=dict)
    # Our writes that no watch has shown yet, each with the time until which it is believed in.
    _in_flight: dict[Address, dict[str, float]] = field(default_factory=dict)

    def remember_service(self, raw: Object) -> bool:
        """Keep a service unless a later version is known, and say whether it was kept.

        The answer to our own write can overtake the watch.
        """
        known, metadata = self.services.get(key_of(raw)), raw["metadata"]
        if known is not None and not _is_older(known, raw):
            return False
        metadata.pop("managedFields", None)
        if cause := metadata.pop("annotations", {}).get(CHANGE_CAUSE):
            metadata["annotations"] = {CHANGE_CAUSE: cause}
        self.services[key_of(raw)] = raw
        return True

    def forget_service(self, key: Key, uid: str) -> None:
        """Drop a deleted service, unless a namesake has taken its place."""
        if key in self.services and self.services[key]["metadata"]["uid"] == uid:
            del self.services[key]
            self.on_change(key)

    def see_service(self, raw: Object, *, deleted: bool) -> None:
        """Take in one event of the services' watch."""
        if deleted:
            self.forget_service(key_of(raw), raw["metadata"]["uid"])
        elif self.remember_service(raw):
            self.on_change(key_of(raw))

    def begin_write(self, address: Address, change: str) -> bool:
        """Note a write, or return False if the same one is already on its way to the cache."""
        changes, now = self._in_flight.setdefault(address, {}), time.monotonic()
        if now < changes.get(change, 0):
            return False
        changes[change] = now + _TRUST_SECONDS
        return True

    def forget_writes(self, address: Address) -> None:
        """Stop believing in writes to an object, as one has failed or the watch has caught up."""
        self._in_flight.pop(address, None)

    def _place(self, raw: Object) -> tuple[Key, str]:
        metadata, label = raw["metadata"], OWNER_LABELS[self.owner_kind]
        return (metadata["namespace"], metadata["labels"][label]), metadata["name"]

    def _set(self, key: Key, kind: str, name: str, child: Child | None) -> None:
        children = self.children.setdefault(key, {})
        before = children.pop((kind, name), None)
        if child is not None:
            children[kind, name] = child
        elif not children:
            del self.children[key]
        if before != child or child is None:
            self.forget_writes((kind, key[0], name))
            self.on_change(key)

    def see_child(self, kind: str, raw: Object, deleted: bool) -> None:
        """Take in one event of a watch."""
        key, name = self._place(raw)
        self._set(key, kind, name, None if deleted else Child.of(kind, raw))

    def see_children(self, kind: str, namespace: str | None, items: list[Object]) -> None:
        """Take in a whole list of one kind, which also shows what has gone."""
        present = set(map(self._place, items))
        gone = [
            (key, name)
            for key, children in self.children.items()
            for found, name in children
            if found == kind and namespace in (None, key[0]) and (key, name) not in present
        ]
        for key, name in gone:
            self._set(key, kind, name, None)
        for raw in items:
            self.see_child(kind, raw, deleted=False)

    def see_faults(self, node: str, faults: list[Fault]) -> None:
        """Take in a node's device report."""
        if faults == self.faults.get(node, []):
            return
        self.faults[node] = faults
        for key, children in self.children.items():
            # A pod that has no node yet may be keeping off this one.
            pods = (child.detail for (kind, _), child in children.items() if kind == "Pod")
            nodes = (pod.node for pod in pods if pod)
            if not {node, ""}.isdisjoint(nodes):
                self.on_change(key)
