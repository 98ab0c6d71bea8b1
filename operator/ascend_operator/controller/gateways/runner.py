"""Watches gateways, and carries changes between them and the services."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from ascend_operator.api.base import API_VERSION, GATEWAY_KIND, SERVICE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.gateways.offers import offer_of
from ascend_operator.controller.gateways.reconciler import GatewayReconciler
from ascend_operator.controller.kinds import MALFORMED
from ascend_operator.controller.queue import Key, Queue
from ascend_operator.controller.watches import Watches
from ascend_operator.controller.writer import Writer
from ascend_operator.plan.gateway import Offer, may_use
from ascend_runtime.kube import TRANSIENT_ERRORS, key_of, path_of

_OWNED_KINDS = (
    *("ConfigMap", "Service", "ServiceAccount", "Role", "RoleBinding", "Deployment", "Pod"),
    *("NetworkPolicy", "PodDisruptionBudget", "HTTPRoute"),
)
_WORKERS = 4
_CATCH_UP_SECONDS = 1

log = logging.getLogger(__name__)


class Gateways:
    """Until a cluster has a gateway, this costs one idle watch.

    Once `watches` have listed, the services' cache has the keys of all gateways.
    """

    def __init__(
        self, watches: Watches, services: Cache, site: Site, before_writing: Callable[[], None]
    ) -> None:
        self._watches, self._services, kube = watches, services, watches.kube
        self._queue = Queue()
        self._cache = Cache(self._queue.add, owner_kind=GATEWAY_KIND)
        self._offers: dict[Key, Offer] = {}
        writer = Writer(kube, self._cache, before_writing)
        self._reconciler = GatewayReconciler(kube, self._cache, writer, site, self._offers)
        self._has_any = asyncio.Event()
        self._is_working = False
        for namespace in watches.namespaces:
            path = path_of(API_VERSION, GATEWAY_KIND, namespace)
            watches.follow(path, partial(self._see_all, namespace), self._see, optional=True)
        watches.tasks.create_task(self._work())

    def note_service(self, key: Key) -> None:
        """Call this after each reconciliation of a service."""
        if not self._is_working:
            return
        before = self._offers.get(key)
        try:
            after = offer_of(self._services, key, before)
        except MALFORMED:
            log.exception("Gateways keep what they last knew of %s/%s", *key)
            return
        self._offers.pop(key, None)
        if after:
            self._offers[key] = after
        if after != before:
            named = frozenset().union(*(offer.gateways for offer in (before, after) if offer))
            for gateway in self._cache.services:
                if may_use(gateway, key[0], named):
                    self._queue.add(gateway)

    def _see_all(self, namespace: str | None, items: list[Object]) -> None:
        present = {raw["metadata"]["uid"] for raw in items}
        for key, raw in list(self._cache.services.items()):
            if namespace in (None, key[0]) and raw["metadata"]["uid"] not in present:
                self._see(raw, deleted=True)
        for raw in items:
            self._see(raw, deleted=False)

    def _see(self, raw: Object, deleted: bool) -> None:
        key = key_of(raw)
        self._has_any.set()
        self._cache.see_service(raw, deleted=deleted)
        trusted = self._services.gateway_keys
        before = trusted.pop(key, None)
        if keys := self._cache.services.get(key, {}).get("status", {}).get("publicKeys"):
            trusted[key] = keys
        if keys != before:
            for service in self._services.services:
                self._services.on_change(service)

    async def _work(self) -> None:
        await self._has_any.wait()
        own = Watches(self._watches.kube, self._watches.tasks, self._watches.namespaces)
        own.children(self._cache, _OWNED_KINDS)
        await own.until_listed()
        # A service that kopf has yet to list would be taken out of its gateways.
        while not await self._knows_every_service():
            await asyncio.sleep(_CATCH_UP_SECONDS)
        self._is_working = True
        for key in self._services.services:
            self.note_service(key)
        for _ in range(_WORKERS):
            own.tasks.create_task(self._queue.work(self._reconciler.reconcile))

    async def _knows_every_service(self) -> bool:
        try:
            for namespace in self._watches.namespaces:
                found = self._watches.kube.each(path_of(API_VERSION, SERVICE_KIND, namespace))
                if not {key_of(raw) async for raw in found} <= self._services.services.keys():
                    return False
        except TRANSIENT_ERRORS:
            return False
        return True
