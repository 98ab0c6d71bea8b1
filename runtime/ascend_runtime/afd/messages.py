"""What attention and FFN ranks tell each other, beside the rows themselves."""

import json
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from ascend_runtime.afd.settings import AfdError

PROTOCOL = 3
# How a step runs. No rows travel during a capture.
Mode = Literal["eager", "capture", "replay"]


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
    """The first message of each side, in which they compare their settings."""

    rank: int
    # What both sides must have in common, by the name that an error shows.
    shared: dict[str, Any]
    tensor_ranks: int
    # The most rows that an attention rank sends, or an FFN rank takes, in one stage.
    row_limit: int

    def check_matches(self, ffn: "Hello") -> None:
        """Raise an error that names every setting in which the FFN differs."""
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

    # The FFN's limit, if any, on the rows that each peer sends in one stage of a graph.
    graph_rows: int | None = None


@dataclass(frozen=True)
class Ready:
    """Attention has warmed up and captured its graphs, so the start-up limit ends."""


@dataclass(frozen=True)
class Step:
    """Attention's announcement of one forward pass."""

    transaction: int
    stages: tuple[Stage, ...]
    mode: Mode = "eager"
    # Some rank may compile kernels in this step, so it gets the start-up limit.
    one_off: bool = False


@dataclass(frozen=True)
class Heartbeat:
    """The sender is alive."""


@dataclass(frozen=True)
class Goodbye:
    """The sender is stopping in good order."""


@dataclass(frozen=True)
class Failure:
    """The sender is ending, and so must its peers."""

    cause: str


Message = Hello | Loaded | Ready | Step | Heartbeat | Goodbye | Failure
_KINDS = {kind.__name__: kind for kind in get_args(Message)}


def encode(message: Message) -> bytes:
    """Return the message as one line of JSON."""
    return json.dumps([type(message).__name__, vars(message)]).encode() + b"\n"


def decode(line: bytes) -> Message:
    """Read a line that `encode` made."""
    try:
        kind, fields = json.loads(line)
        if kind == "Step":
            stages = [Stage(real, padded, tuple(dp)) for real, padded, dp in fields["stages"]]
            fields["stages"] = tuple(stages)
        message: Message = _KINDS[kind](**fields)
    except (ValueError, TypeError, KeyError) as error:
        raise AfdError(f"sent a message that this version cannot read: {line[:80]!r}") from error
    return message
