"""What a service's routers saw over a stretch of time."""

from collections.abc import Sequence
from typing import NamedTuple, Self


class Load(NamedTuple):
    """Sums over `seconds`. Those of prompts and answers count the ones that ended in that time."""

    seconds: float = 0
    arrivals: int = 0
    prompts: int = 0
    # The prompt tokens that no cache held, and the time for which ranks had some to compute.
    prompt_tokens: int = 0
    busy_rank_seconds: float = 0
    answers: int = 0
    # Output tokens, and the time that they took.
    tokens: int = 0
    token_seconds: float = 0
    # The tokens that answers held in the KV cache, times their steps and times their duration.
    held_token_steps: float = 0
    held_token_seconds: float = 0
    # The time for which decode ranks were ready.
    decode_rank_seconds: float = 0

    @classmethod
    def total(cls, loads: Sequence[Self]) -> Self:
        return cls(*map(sum, zip(*loads, strict=True)))


class Rates(NamedTuple):
    """The work that arrives each second, whether or not the instances keep up with it."""

    requests: float
    prompt_tokens: float
    tokens: float
    held_token_steps: float

    def times(self, factor: float) -> "Rates":
        return Rates(*(rate * factor for rate in self))


def rates(requests: float, like: Load) -> Rates:
    """The work of so many requests a second, of the mean size of those in `like`."""
    per_prompt, per_answer = requests / max(like.prompts, 1), requests / max(like.answers, 1)
    return Rates(
        requests,
        like.prompt_tokens * per_prompt,
        like.tokens * per_answer,
        like.held_token_steps * per_answer,
    )
