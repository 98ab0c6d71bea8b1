"""The `CAMP2P` connector: AscendC kernels that copy through HCCL windows, on A3.

Each member's window has a slot for every stage and sender, and another for any token ids. The
HCCL group only lends its windows: a collective on it would overwrite them.
"""

from datetime import timedelta

import torch
import torch.distributed as dist
from typing_extensions import override

from ascend_runtime.afd.connector import STAGES, Check, Connector, Counts, FfnGroup, Rows
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.compat import process_group
from ascend_runtime.ops import OperatorError, library, windows

_FFN = 0
_A3 = "Ascend910_93"
# HCCL gives a group twice its buffer size, for input and output.
_WINDOW_BYTES_PER_MEBIBYTE = 2 * 2**20
# By stage and peer.
_Slots = list[list[windows.Slot]]


def _slot_name(number: int) -> str:
    peer, stage = divmod(number, STAGES)
    name = "the FFN" if peer == _FFN else f"the FFN's attention peer {peer}"
    return f"{name}, stage {stage}"


class CAMP2pAFDConnector(Connector):
    """Moves rows with two kernels on the compute stream. Both ends check stamps on the device."""

    def __init__(self, ffn_group: FfnGroup, rows: Rows) -> None:
        super().__init__(ffn_group, rows)
        chip = torch.npu.get_device_name()
        if not chip.startswith(_A3):
            raise AfdError(
                f"CAMP2P needs an A3, and this is {chip}. Set spec.ffn.connector to P2P."
            )
        try:
            self._transfers = windows.Transfers(rows.device, ffn_group.timeout)
        except OperatorError as error:
            raise AfdError(str(error)) from error
        member, size = ffn_group.member, ffn_group.size
        slot_bytes = windows.slot_bytes(ffn_group.row_limit * rows.width * rows.dtype.itemsize)
        id_bytes = 0
        if rows.with_token_ids:
            id_bytes = windows.slot_bytes(ffn_group.row_limit * torch.int32.itemsize)
        window_bytes = STAGES * (size - 1) * (slot_bytes + id_bytes)
        timeout = timedelta(seconds=ffn_group.timeout)
        self._store = dist.TCPStore(ffn_group.host, ffn_group.port, size, member == _FFN, timeout)
        self._group = process_group.join(
            "afd-windows",
            self._store,
            member,
            size,
            timeout,
            buffer_mebibytes=-(-window_bytes // _WINDOW_BYTES_PER_MEBIBYTE),
        )
        self._lay_out(self._map_windows(window_bytes), slot_bytes, id_bytes)
        self._counts: Counts = ()

    def _map_windows(self, needed: int) -> list[torch.Tensor]:
        member, size = self.ffn_group.member, self.ffn_group.size
        try:
            name = self._group._get_backend(torch.device("npu")).get_hccl_comm_name(member)
            memories: list[torch.Tensor] = library.load().open_windows(name, member, size)
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise AfdError(
                f"CAMP2P cannot map its peers' HCCL windows: {cause}. Attention and FFN pods must "
                "be in one configured superpod, or on one node in a pool with hostNetwork. "
                "Otherwise set spec.ffn.connector to P2P."
            ) from error
        if (given := min(map(len, memories))) < needed:
            raise AfdError(
                f"CAMP2P asked HCCL for windows of {needed} bytes, and got {given}. "
                "Lower decode's --max-num-batched-tokens, or set spec.ffn.connector to P2P."
            )
        return memories

    def _slots(
        self, memories: list[torch.Tensor], offset: int, slot_bytes: int
    ) -> tuple[_Slots, _Slots]:
        """Lay out slots of one size from this offset. Return the inboxes and the outboxes."""
        me, senders = self.ffn_group.member, self.ffn_group.size - 1

        def slot(stage: int, peer: int, receiver: int) -> windows.Slot:
            start = offset + (stage * senders + max(me, peer) - 1) * slot_bytes
            memory = memories[receiver][start : start + slot_bytes]
            return windows.Slot(memory, peer * STAGES + stage)

        peers = range(1, self.ffn_group.size) if me == _FFN else [_FFN]
        inboxes = [[slot(stage, peer, me) for peer in peers] for stage in range(STAGES)]
        outboxes = [[slot(stage, peer, peer) for peer in peers] for stage in range(STAGES)]
        for of_stage in inboxes:
            for inbox in of_stage:
                inbox.memory[: windows.HEADER_BYTES].zero_()
        return inboxes, outboxes

    def _lay_out(self, memories: list[torch.Tensor], slot_bytes: int, id_bytes: int) -> None:
        self._inboxes, self._outboxes = self._slots(memories, 0, slot_bytes)
        if id_bytes:
            offset = STAGES * (self.ffn_group.size - 1) * slot_bytes
            self._id_inboxes, self._id_outboxes = self._slots(memories, offset, id_bytes)
        # A window starts with anything in it, so nobody may post until all have cleared theirs.
        torch.npu.synchronize()
        self._wait_until_all_have_cleared()

    def _wait_until_all_have_cleared(self) -> None:
        me, members = self.ffn_group.member, range(self.ffn_group.size)
        self._store.set(f"cleared/{me}", "")
        self._store.wait([f"cleared/{member}" for member in members])
        # The store ends with the FFN, which must therefore be the last to use it.
        if me == _FFN:
            self._store.wait([f"joined/{member}" for member in members[1:]])
        else:
            self._store.set(f"joined/{me}", "")

    @override
    def begin(self, transaction: int, counts: Counts) -> None:
        self._counts = counts
        self._transfers.begin(transaction)

    @override
    def send(self, stage: int, layer: int, rows: torch.Tensor) -> None:
        counts, rows = self._counts[stage], rows.contiguous()
        parts = (rows,) if len(counts) == 1 else rows.split(list(counts))
        for part, outbox, count in zip(parts, self._outboxes[stage], counts, strict=True):
            self._transfers.post(part, outbox, layer, count)

    @override
    def receive(self, stage: int, layer: int) -> torch.Tensor:
        counts, shape = self._counts[stage], self.rows
        # Under capture this is the graph's own memory, and so lasts as long as the graph.
        arrived = torch.empty(sum(counts), shape.width, dtype=shape.dtype, device=shape.device)
        parts = (arrived,) if len(counts) == 1 else arrived.split(list(counts))
        for part, inbox in zip(parts, self._inboxes[stage], strict=True):
            self._transfers.collect(part, inbox, layer)
        return arrived

    @override
    def send_token_ids(self, stage: int, ids: torch.Tensor) -> None:
        (outbox,), (count,) = self._id_outboxes[stage], self._counts[stage]
        self._transfers.post(ids.unsqueeze(1), outbox, 0, count)

    @override
    def receive_token_ids(self, stage: int) -> torch.Tensor:
        # Each peer's ids get memory of their own, which starts aligned as a peer's rows do.
        parts = [
            torch.empty(count, 1, dtype=torch.int32, device=self.rows.device)
            for count in self._counts[stage]
        ]
        for part, inbox in zip(parts, self._id_inboxes[stage], strict=True):
            self._transfers.collect(part, inbox, 0)
        return torch.cat(parts).view(-1)

    @override
    def join(self) -> None:
        """Do nothing, since every transfer is a kernel on the current stream."""

    @override
    def check(self) -> Check:
        return Check(self._transfers.status, lambda words: self._transfers.fault(words, _slot_name))

    @override
    def close(self) -> None:
        self._inboxes, self._outboxes, self._id_inboxes, self._id_outboxes = [], [], [], []
        group, self._group = self._group, None
        if group is not None:
            process_group.leave(group)
