"""What a router knows of a service that sleeps when it is idle, and wakes on a request."""

import logging
import math
import time
from datetime import datetime

import msgspec

from ascend_runtime import contract
from ascend_runtime.contract import WAKE_ANNOTATION
from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object, is_ready
from ascend_runtime.router.fleet.ranks import Fleet

_LEAST_RETRY_SECONDS, _LEAST_WAIT_SECONDS = 5, 300

log = logging.getLogger(__name__)


class Wake(msgspec.Struct, frozen=True, rename="camel"):
    start_seconds: int
    # The served name, then the adapters.
    models: tuple[str, ...]


class Waking:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._wake: Wake | None = None
        self._started_at: float | None = None
        fleet.listeners.append(self._follow)

    def _follow(self, pods: dict[str, Object]) -> None:
        self._wake, starts = None, []
        for pod in pods.values():
            metadata = pod["metadata"]
            if metadata.get("deletionTimestamp"):
                continue
            if text := metadata.get("annotations", {}).get(WAKE_ANNOTATION):
                try:
                    self._wake = msgspec.json.decode(text, type=Wake)
                except msgspec.DecodeError as error:
                    log.error("Pod %s has a bad %s: %s", metadata["name"], WAKE_ANNOTATION, error)
            is_starting = contract.INSTANCE_LABEL in metadata.get("labels", {}) and not is_ready(
                pod
            )
            if is_starting and (created := metadata.get("creationTimestamp")):
                starts.append(datetime.fromisoformat(created).timestamp())
        self._started_at = min(starts, default=None)

    @property
    def is_asleep(self) -> bool:
        """Whether no engine can answer, and a request would bring one."""
        return self._wake is not None and not any(
            pool.decode and (pairing is None or pool.prefill)
            for pairing, pool in self._fleet.pools.items()
        )

    @property
    def wait_seconds(self) -> float:
        """How long a request waits for the service to wake, unless a limit is set."""
        return max(2 * self._wake.start_seconds, _LEAST_WAIT_SECONDS) if self._wake else 0

    def refusal(self) -> RequestError:
        """For a request that can wait no longer. It says when the engines should be ready."""
        assert self._wake is not None
        elapsed = time.time() - self._started_at if self._started_at else 0
        seconds = max(math.ceil(self._wake.start_seconds - elapsed), _LEAST_RETRY_SECONDS)
        message = f"The service is waking, and should be ready in {seconds} seconds. Retry then."
        return RequestError(503, "service_waking", message, retry_seconds=seconds)

    def models(self) -> Object:
        """The answer to `/v1/models`, which needs no engine."""
        names = self._wake.models if self._wake else ()
        described = {"object": "model", "created": 0, "owned_by": "vllm"}
        return {"object": "list", "data": [{"id": name, **described} for name in names]}
