"""Rows through slots of windows, and the faults that the kernels leave on the device."""

from dataclasses import dataclass
from typing import Final

import torch

from ascend_runtime.ops import library

# The layout of csrc/slot.h and csrc/kernels/window.h.
HEADER_BYTES: Final = 4096
SLOT_ALIGNMENT: Final = 512
_LANES, _STATUS_WORDS = 8, 16
_TIMED_OUT = 1
_STAMP_FIELDS = ("transaction", "layer", "rows", "bytes per row")
_LAST_SEQUENCE = 2**31 - 1


@dataclass
class Slot:
    """One end's view of a slot. Both ends count their transfers, and so agree on the next."""

    memory: torch.Tensor
    # Who is at the other end, for errors.
    peer: str
    sequence: int = 0

    def advance(self) -> int:
        self.sequence = self.sequence % _LAST_SEQUENCE + 1
        return self.sequence


class Transfers:
    """Queues one rank's transfers without waiting. After a fault, all later ones do nothing."""

    def __init__(self, device: torch.device, timeout: float) -> None:
        operators = library.load()
        self._post, self._collect = operators.window_post, operators.window_collect
        self._timeout = timeout
        self._status = torch.zeros(_LANES * _STATUS_WORDS, dtype=torch.int32, device=device)
        self._inboxes: dict[str, int] = {}

    def post(
        self, rows: torch.Tensor, slot: Slot, transaction: int, layer: int, count: int
    ) -> None:
        """The receiver gets `count` rows: these, then zeros."""
        self._post(
            rows, slot.memory, self._status, slot.advance(), transaction % 2**31, layer, count
        )

    def collect(self, rows: torch.Tensor, slot: Slot, transaction: int, layer: int) -> None:
        name = self._inboxes.setdefault(slot.peer, len(self._inboxes))
        stamp = slot.advance(), transaction % 2**31, layer
        self._collect(rows, slot.memory, self._status, *stamp, name, self._timeout)

    def fault(self) -> str | None:
        """Waits for the device, and describes a fault if there was one."""
        for fault, name, *words in self._status.view(_LANES, _STATUS_WORDS).tolist():
            if not fault:
                continue
            peer = list(self._inboxes)[name]
            due, found = (dict(zip(_STAMP_FIELDS, words[at:], strict=False)) for at in (0, 4))
            if fault == _TIMED_OUT:
                return f"Waiting for {due} from {peer} timed out after {self._timeout:g} s"
            return f"Rows stamped {found} arrived from {peer} where control announced {due}"
        return None
