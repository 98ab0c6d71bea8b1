"""Choose ranks by the work that they owe and the prefixes that they hold, and count requests.

A rank that computes a prompt is chosen by one cost, in tokens:

    the work that it still owes + 16 x this prompt's uncached tokens there

A decode rank is chosen by the tokens that it holds.
"""

import asyncio
import time
from collections.abc import Callable, Collection
from itertools import count
from operator import attrgetter
from typing import NoReturn

from ascend_runtime.router.fleet.ranks import Fleet, Rank
from ascend_runtime.router.fleet.tolls import Toll, Tolls
from ascend_runtime.router.protocol.prefix import BLOCK_ENDS, NO_PREFIX, Prefix

# A miss delays this request and those behind it, and its second copy pushes other prefixes out.
# On real chat traffic, 4 finds a twelfth less cached and gives first tokens 6% sooner.
_MISS_WEIGHT = 16
# What a request costs a prefill rank and a decode rank, in tokens, apart from its length.
_PREFILL_OVERHEAD, _DECODE_OVERHEAD = 128, 4096
# On a rank that serves both phases, this many held tokens are as much work as one to compute.
_HELD_PER_OWED = 8
# Until an engine has told its cache's size. Too large a guess costs less than too small a one.
_GUESSED_CACHE_TOKENS = 2_000_000
# For all ranks together, which bounds the memory of their cache models.
MOST_BLOCKS = 400_000
# A copy of a popular prefix is used again, so it is made far sooner than a miss is accepted.
_TOLL_WEIGHT = 4
# A cache is crowded once it is this full, if it takes in this many times as much as another.
_CROWDED_SHARE, _CROWDED_INTAKE = 0.5, 2
# The caches' intakes are halved after this many prompts for each rank.
_INTAKE_HALF_LIFE = 128
_SUSPECT_SECONDS = 5

# Is told of each change in this router's load on a rank.
OnChange = Callable[[Rank], None]
# Is told of each prompt that this router sends to a rank, with the toll of its cached prefix.
OnPrompt = Callable[[Rank, Prefix, Toll | None], None]
# A decode rank, and the ranks that could compute its prompt.
_Path = tuple[Rank, list[Rank]]

_by_held = attrgetter("held", "last_chosen")
_intake_of = attrgetter("cache.intake")


def work_of(rank: Rank) -> int:
    """What a rank that computes prompts has yet to do, in tokens."""
    return rank.owed + rank.held // _HELD_PER_OWED


class Claim:
    """A request counted against a rank, from the moment of choosing it."""

    def __init__(self, balancer: "Balancer", rank: Rank, owed: int, held: int) -> None:
        self.rank, self.owed, self.held = rank, owed, held
        self._balancer, self._is_released = balancer, False
        rank.requests += 1
        rank.owed += owed
        rank.held += held
        balancer.on_change(rank)

    def weigh(self, owed: int, held: int) -> None:
        """Set the tokens that the rank has yet to compute for the request, and those it holds."""
        if owed != self.owed or held != self.held:
            rank = self.rank
            rank.owed += owed - self.owed
            rank.held += held - self.held
            self.owed, self.held = owed, held
            self._balancer.on_change(rank)

    def prompt_is_computed(self) -> None:
        self.weigh(0, self.held)

    def follow(self, generated: Callable[[], int]) -> None:
        """From now on, also count the tokens that the rank has generated."""
        self._balancer.growing[self] = self.held, generated

    def move_to(self, rank: Rank) -> None:
        held = self.held
        self.weigh(0, 0)
        self.rank.requests -= 1
        self.rank = rank
        rank.requests += 1
        self.weigh(0, held)

    def release(self) -> None:
        if not self._is_released:
            self._is_released = True
            self.rank.requests -= 1
            self._balancer.growing.pop(self, None)
            self.weigh(0, 0)


def suspect(rank: Rank) -> None:
    """Avoid a rank for a while. A failing one holds no requests, so load would favour it."""
    rank.suspect_until = time.monotonic() + _SUSPECT_SECONDS


def _healthiest(ranks: list[Rank], failed: Collection[Rank]) -> list[Rank]:
    ranks = [rank for rank in ranks if rank.is_reachable] or ranks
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


def _any_reachable(ranks: list[Rank]) -> bool:
    return any(rank.is_reachable for rank in ranks)


class Balancer:
    """Chooses ranks. No choice awaits, so no drain query falls between choosing and counting."""

    def __init__(self, fleet: Fleet) -> None:
        self.on_change: OnChange = lambda _rank: None
        self.on_prompt: OnPrompt = lambda _rank, _prefix, _toll: None
        # This router's place among the service's routers, from 0.
        self.router_number = 0
        # For each stream: the tokens that it began with, and how many it has generated since.
        self.growing: dict[Claim, tuple[int, Callable[[], int]]] = {}
        # The router's own estimate, for all prompts so far.
        self.prompt_tokens = self.cached_tokens = 0
        self._fleet = fleet
        self._turns = count(1)
        # Sums over recent prompts, which give the bytes for a token.
        self._recent_bytes, self._recent_tokens = 4000.0, 1000.0
        self._tokens_per_byte = self._recent_tokens / self._recent_bytes
        self._tolls = Tolls()
        self._prompts_since_halving = 0

    async def run(self) -> NoReturn:
        """Bring the tokens that streams hold up to date, so that no single token has to."""
        while True:
            await asyncio.sleep(1)
            for claim, (first, generated) in self.growing.items():
                claim.weigh(claim.owed, first + generated())
            for rank in self._fleet.taking_prompts:
                self._trim(rank, self._cache_bytes(rank))

    def learn(self, prefix: Prefix, prompt_tokens: int) -> None:
        """Take an engine's count of a prompt's tokens. No odd prompt can skew the ratio far."""
        size = min(max(prefix.size, prompt_tokens), 12 * prompt_tokens)
        self._recent_bytes = 0.99 * self._recent_bytes + size
        self._recent_tokens = 0.99 * self._recent_tokens + prompt_tokens
        self._tokens_per_byte = self._recent_tokens / self._recent_bytes

    def remember(self, rank: Rank, hashes: list[int], toll: Toll | None = None) -> None:
        """Note that this router, or a peer, sends a prompt to a rank."""
        rank.last_chosen = next(self._turns)
        if toll:
            self._tolls.keep(toll, rank.last_chosen)
        # A prompt that outgrows the whole cache will be refused, and must not empty the model.
        if rank.takes_prompts and BLOCK_ENDS[len(hashes)] <= (room := self._cache_bytes(rank)):
            rank.cache.add(hashes)
            self._trim(rank, room)
            self._prompts_since_halving += 1
            if self._prompts_since_halving >= _INTAKE_HALF_LIFE * len(self._fleet.taking_prompts):
                self._halve_intakes()

    def serving(self, ranks: list[Rank], model: str | None) -> list[Rank]:
        """Those of the ranks that know the model. During a rollout only some have a new adapter."""
        if model not in self._fleet.adapters:
            return ranks
        return [rank for rank in ranks if rank.traits and model in rank.traits.adapters]

    def has_reachable_path(self, model: str | None) -> bool:
        return any(
            _any_reachable(self.serving(pool.decode, model))
            and (pairing is None or _any_reachable(self.serving(pool.prefill, model)))
            for pairing, pool in self._fleet.pools.items()
        )

    def claim_path(
        self, prefix: Prefix, failed: Collection[Rank], model: str | None = None
    ) -> tuple[Claim | None, Claim] | None:
        """Claim a prefill and a decode rank that pair, or a decode rank that needs no prefill."""
        found = None if failed else self._usual_path(model)
        if not (found := found or self._safest_path(failed, model)):
            return None
        decode, takers = found
        prompt = self._claim_for_prompt(takers, prefix)
        if decode.pairing is None:
            return None, prompt
        decode.last_chosen = next(self._turns)
        return prompt, Claim(self, decode, 0, self._held_for(prefix))

    def claim_one(
        self, ranks: list[Rank], failed: Collection[Rank], prefix: Prefix = NO_PREFIX
    ) -> Claim:
        """Claim one of these ranks, to work alone."""
        return self._claim_for_prompt(_healthiest(ranks, failed), prefix)

    def move(self, decode: Claim, failed: Collection[Rank], model: str | None) -> bool:
        """Move the claim to another decode rank that can pull the same KV, if there is one."""
        pool = self._fleet.pools.get(decode.rank.pairing)
        others = [r for r in self.serving(pool.decode, model) if r not in failed] if pool else []
        others = [r for r in others if not r.owes_fingerprint and r.pairs_with(decode.rank)]
        if others:
            decode.move_to(min(_healthiest(others, failed), key=_by_held))
        return bool(others)

    def _usual_path(self, model: str | None) -> _Path | None:
        """What `_safest_path` gives, found sooner, if nothing speaks against the first choice."""
        fleet = self._fleet
        if not fleet.decoders or fleet.has_mixed_weights or model in fleet.adapters:
            return None
        decode = min(fleet.decoders, key=_by_held)
        pool, now = fleet.pools[decode.pairing], time.monotonic()
        takers = pool.prefill if decode.pairing else pool.decode
        takers = [rank for rank in takers if rank.is_reachable and rank.suspect_until <= now]
        return (decode, takers) if takers and decode.is_healthy else None

    def _safest_path(self, failed: Collection[Rank], model: str | None) -> _Path | None:
        if not (decoders := _healthiest(self._decoders(failed, model), failed)):
            return None
        decode = min(decoders, key=_by_held)
        if decode.pairing is None:
            return decode, [rank for rank in decoders if rank.pairing is None]
        prefills = self.serving(self._fleet.pools[decode.pairing].prefill, model)
        if self._fleet.has_mixed_weights:
            prefills = list(filter(decode.pairs_with, prefills))
        return decode, _healthiest(prefills, failed)

    def _decoders(self, failed: Collection[Rank], model: str | None) -> list[Rank]:
        """The decode ranks of the pairings that are most likely to work."""
        now = time.monotonic()
        best: list[Rank] = []
        doubtful: list[Rank] = []
        unreachable: list[Rank] = []
        for pairing, pool in self._fleet.pools.items():
            decoders = self.serving(pool.decode, model)
            if not (prefills := self.serving(pool.prefill, model) if pairing else decoders):
                continue
            if self._fleet.has_mixed_weights:
                decoders = [rank for rank in decoders if any(map(rank.pairs_with, prefills))]
            if not (_any_reachable(prefills) and _any_reachable(decoders)):
                unreachable += decoders
            elif pairing and all(r in failed or r.suspect_until > now for r in prefills):
                doubtful += decoders
            else:
                best += decoders
        if all(rank in failed or not rank.is_reachable for rank in best):
            best += doubtful
        return best or unreachable

    def _claim_for_prompt(self, ranks: list[Rank], prefix: Prefix) -> Claim:
        rank, cached_blocks, toll = self._cheapest(ranks, prefix)
        tokens = int(prefix.size * self._tokens_per_byte)
        cached = int(BLOCK_ENDS[cached_blocks] * self._tokens_per_byte)
        self.prompt_tokens += tokens
        self.cached_tokens += cached
        self.remember(rank, prefix.hashes, toll)
        self.on_prompt(rank, prefix, toll)
        held = 0 if rank.role == "prefill" else self._held_for(prefix)
        return Claim(self, rank, tokens - cached + _PREFILL_OVERHEAD, held)

    def _cheapest(self, ranks: list[Rank], prefix: Prefix) -> tuple[Rank, int, Toll | None]:
        """The rank of least cost, its blocks of the prompt, and the longest match's toll."""
        hashes, last_first = prefix.hashes, prefix.hashes[::-1]
        cached = [len(hashes) - rank.cache.missing(last_first) for rank in ranks]
        if len(ranks) == 1:
            return ranks[0], cached[0], None
        longest, works = max(cached), list(map(work_of, ranks))
        weight = _MISS_WEIGHT * self._tokens_per_byte
        savings = {blocks: weight * BLOCK_ENDS[blocks] for blocks in set(cached)}
        # A prefix that many requests share would draw them all to one rank. Once their waits
        # there, and what they push out of its cache, would pay for a copy, the next goes elsewhere.
        toll = self._tolls.take(hashes[longest - 1], next(self._turns)) if longest else None
        if toll:
            savings[longest] -= _TOLL_WEIGHT * toll.tokens
        costs = [work - savings[blocks] for work, blocks in zip(works, cached, strict=True)]
        chosen = self._least_of(costs, ranks)
        if toll:
            toll.uses += 1
            if cached[chosen] < longest:
                toll.waited = toll.crowded = 0
            else:
                toll.waited += works[chosen] - min(works)
                if self._is_crowded(ranks[chosen], ranks):
                    toll.crowded += int((prefix.size - BLOCK_ENDS[longest]) * self._tokens_per_byte)
        return ranks[chosen], cached[chosen], toll

    def _least_of(self, costs: list[float], ranks: list[Rank]) -> int:
        """Equals take turns. Each router takes another, as several may choose at one moment."""
        least = min(costs)
        equals = [index for index, cost in enumerate(costs) if cost == least]
        equals.sort(key=lambda index: ranks[index].last_chosen)
        return equals[self.router_number % len(equals)]

    def _is_crowded(self, rank: Rank, ranks: list[Rank]) -> bool:
        """Under a light load nobody waits, and one system prompt would leave most caches unused."""
        if rank.cache.held_bytes < _CROWDED_SHARE * self._cache_bytes(rank):
            return False
        least: int = min(map(_intake_of, ranks))
        return rank.cache.intake > _CROWDED_INTAKE * least

    def _halve_intakes(self) -> None:
        self._prompts_since_halving = 0
        for rank in self._fleet.taking_prompts:
            rank.cache.intake //= 2

    def _held_for(self, prefix: Prefix) -> int:
        return int(prefix.size * self._tokens_per_byte) + _DECODE_OVERHEAD

    def _cache_bytes(self, rank: Rank) -> float:
        tokens = (rank.cache_tokens or _GUESSED_CACHE_TOKENS) if rank.caches_prefixes else 0
        return tokens / self._tokens_per_byte

    def _trim(self, rank: Rank, most_bytes: float) -> None:
        rank.cache.trim(most_bytes, MOST_BLOCKS // len(self._fleet.taking_prompts))
