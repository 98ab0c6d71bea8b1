"""Guesses at token counts, learnt from the answers whose usage is known.

A gateway has no tokeniser. It needs a guess to reserve for a request, and to count one that ends
before its usage is told.
"""

import math
import re
from dataclasses import dataclass, field

_KEPT_OF_THE_PAST = 0.9
_MEDIA = re.compile(rb'(?:;base64,|"data":")[^"]*')
# An image or a sound counts as this much text, however long its encoding is.
_MEDIA_BYTES = 4096
# No tokeniser makes more than one token of a byte, but a chat template adds its own.
_TEMPLATE_TOKENS = 1024
_FIRST_ANSWER_TOKENS = 1024


@dataclass(slots=True)
class Ratio:
    """The ratio of two sums, in which recent terms count for more."""

    _above: float = 0
    _below: float = 0

    def add(self, above: float, below: float) -> None:
        self._above = self._above * _KEPT_OF_THE_PAST + above
        self._below = self._below * _KEPT_OF_THE_PAST + below

    def get(self, otherwise: float) -> float:
        return self._above / self._below if self._below else otherwise


def text_bytes(body: bytearray) -> int:
    """The size of a JSON body, with encoded media counted as text of a usual length."""
    lengths = (found.end() - found.start() for found in _MEDIA.finditer(body))
    return len(body) - sum(max(length - _MEDIA_BYTES, 0) for length in lengths)


@dataclass(slots=True)
class Habits:
    """What one tenant's requests have been like."""

    tokens_per_byte: Ratio = field(default_factory=Ratio)
    # Of the requests that set no limit on their answer.
    tokens_per_answer: Ratio = field(default_factory=Ratio)

    def prompt_tokens(self, size: int) -> int:
        """Until an answer has told better, every byte counts as a token."""
        return min(math.ceil(size * self.tokens_per_byte.get(1)), size + _TEMPLATE_TOKENS)

    def answer_tokens(self, tokens_per_minute: int) -> int:
        """A small limit must still let several requests run."""
        least = min(_FIRST_ANSWER_TOKENS, tokens_per_minute // 10 or _FIRST_ANSWER_TOKENS)
        return max(least, math.ceil(self.tokens_per_answer.get(0)))
