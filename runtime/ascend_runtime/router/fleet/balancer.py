"""Choose ranks by load and shared prefix, and count requests against them."""

import time
from collections import OrderedDict
from collections.abc import Collection
from itertools import count
from operator import attrgetter
from weakref import WeakKeyDictionary

from ascend_runtime.router.fleet.ranks import Fleet, Rank

# Prefixes are compared at these lengths: each a quarter longer, so a long prompt costs few hashes.
_PREFIX_LENGTHS = [int(128 * 1.25**step) for step in range(40)]
_PREFIXES_PER_RANK = 4096
# A prompt of this size adds as much load as one more request, until it has been computed.
_PROMPT_BYTES_PER_REQUEST = 16384
# A rank keeps its prefixes up to this much load, relative to the least loaded one.
_AFFINITY_FACTOR, _AFFINITY_SLACK = 1.25, 2
_SUSPECT_SECONDS = 5

_by_load = attrgetter("load", "last_chosen")


def prefix_hashes(prompt: bytes) -> list[int]:
    """Hash ever longer beginnings of a prompt, to find the rank that may have cached one."""
    hashes, start, running = [], 0, 0
    for end in _PREFIX_LENGTHS:
        if end > len(prompt):
            break
        running = hash((running, prompt[start:end]))
        hashes.append(running)
        start = end
    return hashes


class Claim:
    """A request counted against a rank, from the moment of choosing it."""

    def __init__(self, rank: Rank, load: int) -> None:
        self._take(rank, load)

    def _take(self, rank: Rank, load: int) -> None:
        self.rank, self._load, self._held = rank, load, True
        rank.requests += 1
        rank.load += load

    def lighten_to(self, load: int) -> None:
        self.rank.load -= self._load - load
        self._load = load

    def move_to(self, rank: Rank) -> None:
        self.release()
        self._take(rank, 1)

    def release(self) -> None:
        if self._held:
            self._held = False
            self.rank.requests -= 1
            self.lighten_to(0)


def suspect(rank: Rank) -> None:
    """Avoid a rank for a while. A failing one holds no requests, so load would favour it."""
    rank.suspect_until = time.monotonic() + _SUSPECT_SECONDS


def _healthiest(ranks: list[Rank], failed: Collection[Rank]) -> list[Rank]:
    if failed:
        # An instance's ranks mostly die together, and the dead ones look the least loaded.
        instances = {rank.instance for rank in failed}
        ranks = (
            [rank for rank in ranks if rank.instance not in instances]
            or [rank for rank in ranks if rank not in failed]
            or ranks
        )
    now = time.monotonic()
    return [rank for rank in ranks if rank.suspect_until <= now] or ranks


class Balancer:
    """Chooses ranks. No method awaits, so no drain query falls between choosing and counting."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._turns = count(1)
        self._prefixes: WeakKeyDictionary[Rank, OrderedDict[int, None]] = WeakKeyDictionary()

    def serving(self, ranks: list[Rank], model: str | None) -> list[Rank]:
        """Those of the ranks that know the model. During a rollout only some have a new adapter."""
        if model not in self._fleet.adapters:
            return ranks
        return [rank for rank in ranks if model in rank.flags.adapters]

    def claim_path(
        self, prompt: bytes, failed: Collection[Rank], model: str | None = None
    ) -> tuple[Claim | None, Claim] | None:
        """Claim a prefill and a decode rank that pair, or a decode rank that needs no prefill."""
        now = time.monotonic()
        decoders: list[Rank] = []
        second_choice: list[Rank] = []
        for pairing, pool in self._fleet.pools.items():
            if pairing is None:
                decoders += self.serving(pool.decode, model)
            elif prefills := self.serving(pool.prefill, model):
                exhausted = all(r in failed or r.suspect_until > now for r in prefills)
                (second_choice if exhausted else decoders).extend(self.serving(pool.decode, model))
        if not decoders or (failed and all(rank in failed for rank in decoders)):
            decoders += second_choice
        decoders = _healthiest(decoders, failed)
        if not decoders:
            return None
        decode = min(decoders, key=_by_load)
        if decode.pairing is None:
            return None, self._claim_for_prompt([r for r in decoders if r.pairing is None], prompt)
        prefills = self.serving(self._fleet.pools[decode.pairing].prefill, model)
        return self._claim_for_prompt(_healthiest(prefills, failed), prompt), self._claim(decode)

    def claim_one(self, ranks: list[Rank], failed: Collection[Rank], prompt: bytes = b"") -> Claim:
        """Claim one of these ranks, to work alone."""
        return self._claim_for_prompt(_healthiest(ranks, failed), prompt)

    def move(self, decode: Claim, failed: Collection[Rank], model: str | None) -> bool:
        """Move the claim to another decode rank that can pull the same KV, if there is one."""
        pool = self._fleet.pools.get(decode.rank.pairing)
        others = [r for r in self.serving(pool.decode, model) if r not in failed] if pool else []
        if others:
            decode.move_to(min(_healthiest(others, failed), key=_by_load))
        return bool(others)

    def _claim(self, rank: Rank, load: int = 1) -> Claim:
        rank.last_chosen = next(self._turns)
        return Claim(rank, load)

    def _claim_for_prompt(self, ranks: list[Rank], prompt: bytes) -> Claim:
        chosen = min(ranks, key=_by_load)
        if len(ranks) > 1 and (hashes := prefix_hashes(prompt)):
            limit = chosen.load * _AFFINITY_FACTOR + _AFFINITY_SLACK
            chosen = self._longest_match([r for r in ranks if r.load <= limit], hashes) or chosen
            self._remember(chosen, hashes)
        return self._claim(chosen, 1 + len(prompt) // _PROMPT_BYTES_PER_REQUEST)

    def _longest_match(self, ranks: list[Rank], hashes: list[int]) -> Rank | None:
        seen = [(rank, self._prefixes.get(rank, ())) for rank in ranks]
        # Sharing only a sliver of the prompt saves too little to outweigh load.
        for prefix in reversed(hashes[-10:]):
            if holders := [rank for rank, prefixes in seen if prefix in prefixes]:
                return min(holders, key=_by_load)
        return None

    def _remember(self, rank: Rank, hashes: list[int]) -> None:
        prefixes = self._prefixes.setdefault(rank, OrderedDict())
        for prefix in hashes:
            prefixes[prefix] = None
            prefixes.move_to_end(prefix)
        while len(prefixes) > _PREFIXES_PER_RANK:
            prefixes.popitem(last=False)
