"""The one interface through which rows travel between attention and FFN ranks."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ascend_runtime.afd.settings import AfdError

STAGES = 2
CLASSES = {
    "P2P": ("ascend_runtime.afd.p2p", "P2pAFDConnector"),
    "CAMP2P": ("ascend_runtime.afd.camp2p", "CAMP2pAFDConnector"),
}
# For each stage, the row count of each attention rank that a member talks for.
Counts = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class Rows:
    """What a layer's hidden states look like."""

    layers: int
    width: int
    dtype: torch.dtype
    device: torch.device
    # Each row's token id travels too, once in a stage, for layers that choose experts by it.
    with_token_ids: bool = False


@dataclass(frozen=True)
class FfnGroup:
    """One FFN rank, which is member 0, and the attention ranks that it serves."""

    host: str
    port: int
    member: int
    size: int
    # When the data link itself gives up. The control link keeps the step's shorter deadline.
    timeout: float
    # The most rows that one attention rank sends in one stage.
    row_limit: int


class Check(NamedTuple):
    """Words on the device that show whether a transaction went as announced."""

    words: torch.Tensor
    # Given the words on the host, it describes the fault, or returns None.
    fault: Callable[[list[int]], str | None]


class Connector(ABC):
    """One member's end of an FFN group. Constructing it joins the group.

    In a transaction, attention sends and then receives once per layer and stage,
    and the FFN receives and then sends. Neither `send` waits for the other side,
    so both stages can be in flight together.

    No method waits for the device. `send`, `receive` and `join` may be captured in a graph,
    whose replay takes their place in a later transaction with the same counts. So their
    buffers last as long as the connector, and they read the transaction from the device.
    Both sides capture together, and a replay meets only the graphs that were captured with it.
    """

    def __init__(self, ffn_group: FfnGroup, rows: Rows) -> None:
        self.ffn_group, self.rows = ffn_group, rows

    @abstractmethod
    def begin(self, transaction: int, counts: Counts) -> None:
        """Open a transaction, outside any graph."""

    @abstractmethod
    def send(self, stage: int, layer: int, rows: torch.Tensor) -> None:
        """Send a layer's rows. If attention gives fewer than announced, the rest are zeros."""

    @abstractmethod
    def receive(self, stage: int, layer: int) -> torch.Tensor:
        """Return rows that are valid until the stage's next `send`.

        The FFN gets its peers' rows joined, in order.
        """

    @abstractmethod
    def send_token_ids(self, stage: int, ids: torch.Tensor) -> None:
        """On attention, before the stage's first `send`: give its rows' int32 token ids.

        They are padded as the rows are. A graph may capture this too.
        """

    @abstractmethod
    def receive_token_ids(self, stage: int) -> torch.Tensor:
        """On the FFN, between the stage's first `receive` and `send`: return its rows' token ids.

        They stay valid for the transaction. A graph may capture this too.
        """

    @abstractmethod
    def join(self) -> None:
        """Have the current stream wait for every transfer that is still in flight."""

    @abstractmethod
    def check(self) -> Check | None:
        """Say how to verify what has been received, or None if this end verifies nothing.

        Called outside any graph. The FFN reads the words before it sends its last answer,
        and attention before the step's tokens leave.
        """

    @abstractmethod
    def close(self) -> None:
        """Leave the group. Graphs that hold its transfers must have been reset."""


def lookup(name: str) -> type[Connector]:
    """Import the connector that `spec.ffn.connector` names."""
    if name not in CLASSES:
        raise AfdError(f"This runtime has no connector {name!r}; it has {', '.join(CLASSES)}.")
    module, attribute = CLASSES[name]
    found: type[Connector] = getattr(importlib.import_module(module), attribute)
    return found
