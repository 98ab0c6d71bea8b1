"""Rules, and what they find."""

from dataclasses import dataclass, replace
from typing import Literal

Severity = Literal["error", "warning"]
_LONGEST_QUOTE = 80


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    field: str
    message: str
    fix: str

    def __str__(self) -> str:
        return " ".join(f"{self.field}: {self.message} Fix: {self.fix} [{self.rule}]".split())

    def waived(self) -> "Finding":
        return replace(self, severity="warning", message=f"{self.message} (Waived.)")


@dataclass(frozen=True)
class Rule:
    """Manifests name rules by id, so an id never changes."""

    id: str
    summary: str
    severity: Severity = "error"
    # It rests on an estimate or on the engine's version.
    waivable: bool = False

    def at(self, field: str, message: str, fix: str) -> Finding:
        return Finding(self.id, self.severity, field, message, fix)


def quote(value: object) -> str:
    """A user's value in a message: short, printable and on one line."""
    text = repr(value)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."
