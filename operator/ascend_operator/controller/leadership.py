"""One acting operator among several replicas, chosen by a Lease."""

import asyncio
import contextlib
import logging
import os
import time
from datetime import UTC, datetime
from typing import NoReturn

from ascend_operator.api.base import Object
from ascend_runtime.kube import TRANSIENT_ERRORS, ApiError, Kube, path_of

_LEASE_SECONDS = 15
# Shorter than the lease, so the leader has stopped before anyone else may start.
_ACTING_SECONDS = 10
_ATTEMPT_SECONDS = 2

log = logging.getLogger(__name__)


class Leadership:
    """This replica's claim on the Lease."""

    def __init__(self, kube: Kube, name: str, identity: str) -> None:
        self._kube, self._name, self._identity = kube, name, identity
        self._leases = path_of("coordination.k8s.io/v1", "Lease", kube.namespace)
        self._path = f"{self._leases}/{name}"
        self._may_act_until: float | None = None
        # Another's lease is timed on our clock, from when we saw it change.
        self._seen: tuple[str, float] = "", 0

    @property
    def is_leader(self) -> bool:
        """Whether this replica has acquired the Lease."""
        return self._may_act_until is not None

    def stop_unless_held(self) -> None:
        """End the process unless the Lease is certainly still ours. Called before each write."""
        if self._may_act_until is None or time.monotonic() > self._may_act_until:
            self._stop("it could not be renewed in time")

    @staticmethod
    def _stop(why: str) -> NoReturn:
        log.critical("The Lease is lost: %s. Stopping at once.", why)
        os._exit(1)

    def _spec(self, holder: str) -> Object:
        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        return {"holderIdentity": holder, "leaseDurationSeconds": _LEASE_SECONDS, "renewTime": now}

    async def _claim(self) -> None:
        began = time.monotonic()
        lease = await self._kube.find(self._path)
        if lease is None:
            body = {"metadata": {"name": self._name}, "spec": self._spec(self._identity)}
            await self._kube.call("POST", self._leases, body)
        else:
            holder = lease.get("spec", {}).get("holderIdentity")
            if holder != self._identity and self.is_leader:
                self._stop(f"{holder or 'nobody'} holds it")
            if self._seen[0] != lease["metadata"]["resourceVersion"]:
                self._seen = lease["metadata"]["resourceVersion"], time.monotonic()
            if holder and holder != self._identity and began < self._seen[1] + _LEASE_SECONDS:
                return
            await self._kube.call("PUT", self._path, lease | {"spec": self._spec(self._identity)})
        self._may_act_until = began + _ACTING_SECONDS

    async def _attempt(self) -> None:
        until = self._may_act_until
        try:
            await asyncio.wait_for(
                self._claim(), _ACTING_SECONDS if until is None else until - time.monotonic()
            )
        except TRANSIENT_ERRORS as error:
            # A conflict only means that another replica was quicker.
            if not (isinstance(error, ApiError) and error.status == 409):
                log.warning("The Lease could not be claimed: %r", error)

    async def acquire(self) -> None:
        """Wait until this replica holds the Lease."""
        await self._attempt()
        while not self.is_leader:
            await asyncio.sleep(_ATTEMPT_SECONDS)
            await self._attempt()
        log.info("%s leads", self._identity)

    async def keep(self) -> NoReturn:
        """Renew the Lease for ever, or end the process."""
        while True:
            await asyncio.sleep(_ATTEMPT_SECONDS)
            await self._attempt()
            self.stop_unless_held()

    async def release(self) -> None:
        """Give the Lease up once all work has stopped, so that the next leader need not wait."""
        with contextlib.suppress(*TRANSIENT_ERRORS):
            lease = await self._kube.call("GET", self._path)
            if lease["spec"].get("holderIdentity") == self._identity:
                await self._kube.call("PUT", self._path, lease | {"spec": self._spec("")})
