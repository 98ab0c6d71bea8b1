"""Which instances take requests, and how many requests each still has."""

import asyncio
import logging
from collections import defaultdict
from dataclasses import dataclass, field

from ascend_runtime import contract
from ascend_runtime.http.client import Endpoint
from ascend_runtime.kube import Object, is_ready
from ascend_runtime.router.fleet.engine_flags import EngineFlags, flags_of

InstanceKey = tuple[str, str]  # name and epoch

log = logging.getLogger(__name__)


@dataclass(eq=False)
class Rank(Endpoint):
    """One data-parallel rank: an HTTP server with its own KV cache."""

    instance: InstanceKey
    role: str
    pairing: str | None
    flags: EngineFlags
    requests: int = 0
    # Requests plus the size of prompts not yet computed; see `balance`.
    load: int = 0
    last_chosen: int = 0
    suspect_until: float = 0

    def __str__(self) -> str:
        return f"{self.instance[0]} ({self.address})"


@dataclass
class Pool:
    """Routable ranks that can exchange KV."""

    prefill: list[Rank] = field(default_factory=list)
    decode: list[Rank] = field(default_factory=list)


class Fleet:
    """The service's engine pods, as the API server last reported them."""

    def __init__(self) -> None:
        self.synced = False
        # False only if the service is known to have no prefill role.
        self.may_use_prefill = True
        # The LoRA adapters that some routable rank has loaded.
        self.adapters: frozenset[str] = frozenset()
        # Set, and cleared at once, whenever the routable instances change.
        self.changed = asyncio.Event()
        self.pools: dict[str | None, Pool] = {}
        self._pods: dict[InstanceKey, list[Object]] = {}
        self._routable: set[InstanceKey] = set()
        # Outlives routability for as long as a rank has requests.
        self._ranks: dict[tuple[object, ...], Rank] = {}

    def update(self, pods: dict[str, Object]) -> None:
        members = defaultdict(list)
        for pod in pods.values():
            labels = pod["metadata"].get("labels", {})
            if contract.INSTANCE_LABEL in labels:
                key = labels[contract.INSTANCE_LABEL], labels.get(contract.EPOCH_LABEL, "")
                members[key].append(pod)
        self._pods = dict(members)

        known = self._ranks
        self._ranks = {identity: rank for identity, rank in known.items() if rank.requests}
        pools: dict[str | None, Pool] = defaultdict(Pool)
        routable = set()
        for key in self._pods:
            for found in self._routable_ranks(key):
                identity = (key, found.role, found.pairing, found.host, found.port, found.flags)
                rank = self._ranks[identity] = known.get(identity, found)
                pool = pools[rank.pairing]
                (pool.prefill if rank.role == "prefill" else pool.decode).append(rank)
                routable.add(key)
        for key in sorted(routable ^ self._routable):
            log.info("%s epoch %s is %s", *key, "routable" if key in routable else "unrouted")
        if routable != self._routable:
            self.changed.set()
            self.changed.clear()
        self.pools, self._routable, self.synced = dict(pools), routable, True
        self.may_use_prefill = set(pools) != {None}
        self.adapters = frozenset().union(
            *(rank.flags.adapters for rank in self.routable_ranks("decode"))
        )

    def _routable_ranks(self, key: InstanceKey) -> list[Rank]:
        pods = self._pods[key]
        if not all(map(is_ready, pods)):
            return []
        ranks = []
        try:
            for pod in pods:
                labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
                if int(annotations[contract.INSTANCE_SIZE_ANNOTATION]) != len(pods):
                    return []
                if ports := annotations.get(contract.HTTP_PORTS_ANNOTATION):
                    role, pairing = labels[contract.ROLE_LABEL], labels.get(contract.PAIRING_LABEL)
                    host, flags = pod["status"]["podIP"], flags_of(pod)
                    ranks += [
                        Rank(host, int(port), key, role, pairing, flags)
                        for port in ports.split(",")
                    ]
        except (KeyError, ValueError) as error:
            log.error("%s epoch %s has a pod with missing or bad metadata: %r", *key, error)
            return []
        return ranks

    def drain_state(self, key: InstanceKey) -> tuple[bool, int]:
        """Whether the instance is routable, and its requests. A deleted pod never is again."""
        requests = sum(rank.requests for rank in self._ranks.values() if rank.instance == key)
        return key in self._routable, requests

    def requests_in_flight(self, role: str) -> int:
        return sum(rank.requests for rank in self._ranks.values() if rank.role == role)

    def routable_ranks(self, role: str) -> list[Rank]:
        return [
            rank
            for pool in self.pools.values()
            for rank in (pool.prefill if role == "prefill" else pool.decode)
        ]
