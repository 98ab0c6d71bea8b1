"""What attention and FFN ranks tell each other, beside the rows themselves."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from ascend_runtime.afd.settings import AfdError

PROTOCOL = 1


class Stage(NamedTuple):
    """One micro-batch of one data-parallel rank; its place in the step is its identity."""

    real_tokens: int
    padded_tokens: int
    # The padded count of every data-parallel rank, as they agreed it.
    tokens_across_dp: tuple[int, ...]

    def rows_per_rank(self, tensor_ranks: int) -> int:
        """Tensor-parallel ranks hold the same rows, so each sends an equal share."""
        return -(-self.padded_tokens // tensor_ranks)


@dataclass(frozen=True)
class Hello:
    rank: int
    # What both sides must have in common, by the name that an error shows.
    shared: dict[str, Any]
    tensor_ranks: int
    # The most rows that an attention rank sends, or an FFN rank takes, in one stage.
    row_limit: int

    def check_matches(self, ffn: "Hello") -> None:
        differences = [
            f"{name} is {self.shared.get(name)!r} on attention and {ffn.shared.get(name)!r} on FFN"
            for name in sorted(self.shared.keys() | ffn.shared.keys())
            if self.shared.get(name) != ffn.shared.get(name)
        ]
        if differences:
            raise AfdError(
                f"Attention rank {self.rank} and FFN rank {ffn.rank} differ: "
                f"{'; '.join(differences)}. Give both roles the same settings."
            )


@dataclass(frozen=True)
class Loaded:
    """This side has its weights and is ready to open the data link."""


@dataclass(frozen=True)
class Step:
    transaction: int
    stages: tuple[Stage, ...]


@dataclass(frozen=True)
class Heartbeat:
    pass


@dataclass(frozen=True)
class Goodbye:
    """The sender is stopping in good order."""


@dataclass(frozen=True)
class Failure:
    cause: str


Message = Hello | Loaded | Step | Heartbeat | Goodbye | Failure
_KINDS = {kind.__name__: kind for kind in (Hello, Loaded, Step, Heartbeat, Goodbye, Failure)}


def encode(message: Message) -> bytes:
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    try:
        kind, fields = json.loads(line)
        if kind == "Step":
            stages = (Stage(real, padded, tuple(dp)) for real, padded, dp in fields["stages"])
            return Step(fields["transaction"], tuple(stages))
        message: Message = _KINDS[kind](**fields)
    except (ValueError, TypeError, KeyError) as error:
        raise AfdError(f"sent a message that this version cannot read: {line[:80]!r}") from error
    return message
