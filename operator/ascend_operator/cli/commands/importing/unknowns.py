"""Placeholders for the values that only running a script would give.

One is an error only if it reaches the manifest: most stand for addresses and ports, which are
dropped.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ascend_operator.cli.errors import UnreadableError

_PLACEHOLDER = re.compile("\ue000([0-9]+)\ue001")


@dataclass(frozen=True)
class Place:
    """A line of a script."""

    source: str
    line: int

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}"


class Unknowns:
    """The values that could not be resolved, behind the placeholders that stand for them."""

    def __init__(self) -> None:
        self._errors: list[UnreadableError] = []

    def add(self, place: Place, cause: str, fix: str) -> str:
        self._errors.append(UnreadableError(place.source, cause, fix, place.line))
        return f"\ue000{len(self._errors) - 1}\ue001"

    def within(self, value: object) -> Iterator[UnreadableError]:
        """The error of each placeholder in a text, or in a JSON value."""
        if isinstance(value, str):
            yield from (self._errors[int(number)] for number in _PLACEHOLDER.findall(value))
        elif isinstance(value, dict | list | tuple):
            for item in value.items() if isinstance(value, dict) else value:
                yield from self.within(item)


def is_known(value: object) -> bool:
    """Whether a value is anything but a text with a placeholder."""
    return not (isinstance(value, str) and _PLACEHOLDER.search(value))


def shown(text: str) -> str:
    """A text for a message, with an ellipsis for each placeholder."""
    return _PLACEHOLDER.sub("…", text)
