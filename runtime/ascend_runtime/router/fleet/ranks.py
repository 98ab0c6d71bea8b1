"""Which instances take requests, and what each of their ranks has to do."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ascend_runtime import contract
from ascend_runtime.guard import fingerprint
from ascend_runtime.http.client import Endpoint
from ascend_runtime.kube import Object, is_ready
from ascend_runtime.router.fleet.cache_model import CacheModel
from ascend_runtime.router.fleet.traits import TRAITS_ANNOTATION, EngineTraits

InstanceKey = tuple[str, str]  # name and epoch

MIXED_WEIGHTS = (
    "Instances have loaded different weights from one path, so they cannot exchange KV. "
    "Make the model's files the same for every pod, then run `aisctl restart`."
)
_TRAITS = msgspec.json.Decoder(EngineTraits)

log = logging.getLogger(__name__)


@dataclass(eq=False, slots=True)
class Rank(Endpoint):
    """One data-parallel rank: an HTTP server with its own KV cache."""

    instance: InstanceKey
    role: str
    pairing: str | None
    node: str | None
    revision: str
    # None until the controller has annotated a pod that an earlier release started.
    traits: EngineTraits | None
    # The engine has a fingerprint of its weights to tell, and has not been asked for it yet.
    owes_fingerprint: bool = False
    fingerprint: bytes | None = None
    # This router's requests.
    requests: int = 0
    # In tokens, for all routers: the prompts yet to be computed, and the requests being decoded.
    owed: int = 0
    held: int = 0
    # The other routers' part of those.
    peers_owed: int = 0
    peers_held: int = 0
    # The size of its KV cache, and whether it keeps prefixes there, once the engine has said so.
    cache_tokens: int | None = None
    caches_prefixes: bool = True
    cache: CacheModel = field(default_factory=CacheModel)
    last_chosen: int = 0
    suspect_until: float = 0
    is_reachable: bool = True

    @property
    def own_load(self) -> tuple[int, int]:
        """The tokens that it owes and holds for this router."""
        return self.owed - self.peers_owed, self.held - self.peers_held

    @property
    def is_healthy(self) -> bool:
        """Whether no call to it has failed lately."""
        return self.is_reachable and self.suspect_until <= time.monotonic()

    @property
    def takes_prompts(self) -> bool:
        return self.role == "prefill" or self.pairing is None

    def pairs_with(self, other: "Rank") -> bool:
        """Whether two ranks of a pool have the same weights, as far as is known."""
        return not (self.fingerprint and other.fingerprint) or self.fingerprint == other.fingerprint

    def __str__(self) -> str:
        return f"{self.instance[0]} ({self.address})"


@dataclass
class Pool:
    """Routable ranks that can exchange KV."""

    prefill: list[Rank] = field(default_factory=list)
    decode: list[Rank] = field(default_factory=list)


def _ranks_of(key: InstanceKey, pod: Object) -> list[Rank]:
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    if not (ports := annotations.get(contract.HTTP_PORTS_ANNOTATION)):
        return []
    traits = annotations.get(TRAITS_ANNOTATION)
    return [
        Rank(
            pod["status"]["podIP"],
            int(port),
            key,
            labels[contract.ROLE_LABEL],
            labels.get(contract.PAIRING_LABEL),
            pod["spec"].get("nodeName"),
            labels.get(contract.REVISION_LABEL) or labels.get(contract.TEMPLATE_LABEL, ""),
            _TRAITS.decode(traits) if traits else None,
            contract.FINGERPRINTED_ANNOTATION in annotations,
        )
        for port in ports.split(",")
    ]


def _routable_ranks(key: InstanceKey, pods: list[Object]) -> list[Rank]:
    if not all(map(is_ready, pods)):
        return []
    try:
        sizes = {int(p["metadata"]["annotations"][contract.INSTANCE_SIZE_ANNOTATION]) for p in pods}
        return (
            [rank for pod in pods for rank in _ranks_of(key, pod)] if sizes == {len(pods)} else []
        )
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        log.error("%s epoch %s has a pod with missing or bad metadata: %r", *key, error)
        return []


class Fleet:
    """The service's engine pods, as the API server last reported them."""

    def __init__(self) -> None:
        self.synced = False
        # False only if the service is known to have no prefill role.
        self.may_use_prefill = True
        # The LoRA adapters that some routable rank has loaded.
        self.adapters: frozenset[str] = frozenset()
        # Whether some pool's ranks have loaded different weights from one path.
        self.has_mixed_weights = False
        # Set, and cleared at once, whenever the routable instances change.
        self.changed = asyncio.Event()
        # Each is called with all of the service's pods, after every update.
        self.listeners: list[Callable[[dict[str, Object]], None]] = []
        # These four hold the routable ranks.
        self.pools: dict[str | None, Pool] = {}
        self.by_address: dict[str, Rank] = {}
        self.taking_prompts: list[Rank] = []
        self.decoders: list[Rank] = []
        self._routable: set[InstanceKey] = set()
        # A rank outlives its routability here for as long as it has requests.
        self._ranks: dict[tuple[object, ...], Rank] = {}

    def update(self, pods: dict[str, Object]) -> None:
        members = defaultdict(list)
        for pod in pods.values():
            labels = pod["metadata"].get("labels", {})
            if contract.INSTANCE_LABEL in labels:
                key = labels[contract.INSTANCE_LABEL], labels.get(contract.EPOCH_LABEL, "")
                members[key].append(pod)

        known = self._ranks
        self._ranks = {identity: rank for identity, rank in known.items() if rank.requests}
        pools: dict[str | None, Pool] = defaultdict(Pool)
        ranks = []
        for key, own_pods in members.items():
            for found in _routable_ranks(key, own_pods):
                identity = (key, found.role, found.pairing, found.host, found.port)
                rank = self._ranks[identity] = known.get(identity, found)
                rank.traits = found.traits
                pool = pools[rank.pairing]
                (pool.prefill if rank.role == "prefill" else pool.decode).append(rank)
                ranks.append(rank)
        routable = {rank.instance for rank in ranks}
        for key in sorted(routable ^ self._routable):
            log.info("%s epoch %s is %s", *key, "routable" if key in routable else "unrouted")
        if routable != self._routable:
            self.changed.set()
            self.changed.clear()
        self.pools, self._routable, self.synced = dict(pools), routable, True
        self.by_address = {rank.address: rank for rank in ranks}
        self.taking_prompts = [rank for rank in ranks if rank.takes_prompts]
        self.decoders = self.routable_ranks("decode")
        self.may_use_prefill = set(pools) != {None}
        described = filter(None, (rank.traits for rank in self.decoders))
        self.adapters = frozenset(name for traits in described for name in traits.adapters)
        self._compare_weights()
        for listener in self.listeners:
            listener(pods)

    def note_fingerprint(self, rank: Rank, headers: dict[bytes, bytes]) -> None:
        """Take the headers of a rank's metrics."""
        if rank.owes_fingerprint:
            rank.owes_fingerprint, rank.fingerprint = False, headers.get(fingerprint.HEADER)
            self._compare_weights()

    def _compare_weights(self) -> None:
        were_mixed = self.has_mixed_weights
        self.has_mixed_weights = any(
            len({rank.fingerprint for rank in pool.prefill + pool.decode} - {None}) > 1
            for pool in self.pools.values()
        )
        if self.has_mixed_weights and not were_mixed:
            log.error("%s", MIXED_WEIGHTS)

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
