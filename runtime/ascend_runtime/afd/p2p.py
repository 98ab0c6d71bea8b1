"""The `P2P` connector: HCCL send and receive, on any Ascend chip.

Each stage has a group of its own, since a group is ordered and the two
directions of different stages cross. Rows to the FFN begin with a stamp, and then with their token
ids if the model needs them.

HCCL links each direction of a pair on first use, and blocks until both ends are there. It does so
again for the first captured transfer, and over RoCE for every one. So while they capture, both
sides call the same transfers in the same order.
"""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from typing_extensions import override

from ascend_runtime.afd.connector import STAGES, Check, Connector, Counts, FfnGroup, Rows
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.compat import process_group

_FFN = 0
_TAG = 0
_STAMP_FIELDS = ("layer", "transaction", "stage", "rows")
_TRANSACTIONS = 2**31
# The stamp's room, which keeps the rows aligned for the device.
_HEADER_BYTES = 512
# Token ids take whole multiples of that room.
_IDS_PER_HEADER = _HEADER_BYTES // torch.int32.itemsize


class _Packet:
    """A stamp, any token ids and rows in one lasting buffer, so that they travel as one message."""

    def __init__(self, shape: Rows, row_limit: int) -> None:
        self._width, self._header = shape.width, _HEADER_BYTES // shape.dtype.itemsize
        self._with_token_ids = shape.with_token_ids
        size = self._header + row_limit * shape.width
        if shape.with_token_ids:
            size += self._header * -(-row_limit // _IDS_PER_HEADER)
        self._whole = torch.zeros(size, dtype=shape.dtype, device=shape.device)
        self.stamp = self._whole[: self._header].view(torch.int32)[: len(_STAMP_FIELDS)]

    def resize(self, count: int) -> None:
        start = self._header
        if self._with_token_ids:
            start += self._header * -(-count // _IDS_PER_HEADER)
            self.token_ids = self._whole[self._header : start].view(torch.int32)[:count]
        used = self._whole[: start + count * self._width]
        self.message, self.rows = [used], used[start:].view(count, self._width)


class _Lane:
    """One stage's transfers, in one member."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._in_flight: list[Any] = []

    def join(self) -> None:
        for work in self._in_flight:
            work.wait()
        self._in_flight.clear()


class _AttentionLane(_Lane):
    def __init__(self, group: Any, shape: Rows, ffn_group: FfnGroup, stage: int) -> None:
        super().__init__(group)
        self._packet = _Packet(shape, ffn_group.row_limit)
        self._answers = torch.zeros(
            ffn_group.row_limit, shape.width, dtype=shape.dtype, device=shape.device
        )
        self._layer, self._transaction, stamped_stage, self._count = self._packet.stamp.split(1)
        stamped_stage.fill_(stage)
        self._counts: tuple[int, ...] = ()

    def begin(self, transaction: int, counts: tuple[int, ...]) -> None:
        if counts != self._counts:
            self._counts = counts
            self._packet.resize(counts[0])
            self._answer = [self._answers[: counts[0]]]
        # A fill is queued like any kernel, where a copy from the host would wait for the device.
        self._transaction.fill_(transaction)

    def put_token_ids(self, ids: torch.Tensor) -> None:
        room = self._packet.token_ids
        room[: len(ids)].copy_(ids)
        if len(ids) < len(room):
            room[len(ids) :].zero_()

    def send(self, layer: int, rows: torch.Tensor) -> None:
        packet, given, count = self._packet, rows.shape[0], self._packet.rows.shape[0]
        if layer == 0:
            # Within any graph, so that the FFN sees a replay of the wrong one.
            self._count.fill_(count)
        self._layer.fill_(layer)
        if given == count:
            packet.rows.copy_(rows)
        else:
            packet.rows[:given].copy_(rows)
            packet.rows[given:].zero_()
        self._in_flight.append(self._group.send(packet.message, _FFN, _TAG))
        self._in_flight.append(self._group.recv(self._answer, _FFN, _TAG))

    def receive(self) -> torch.Tensor:
        self.join()
        return self._answer[0]


class _FfnLane(_Lane):
    def __init__(self, group: Any, shape: Rows, ffn_group: FfnGroup, stamps: torch.Tensor) -> None:
        super().__init__(group)
        self._packets = [_Packet(shape, ffn_group.row_limit) for _ in range(1, ffn_group.size)]
        # By layer and peer.
        self._stamps = [of_layer.unbind() for of_layer in stamps]

    def begin(self, _transaction: int, counts: tuple[int, ...]) -> None:
        self._counts = counts
        for packet, count in zip(self._packets, counts, strict=True):
            packet.resize(count)

    def expect_rows(self) -> None:
        for member, packet in enumerate(self._packets, start=1):
            self._in_flight.append(self._group.recv(packet.message, member, _TAG))

    def receive(self, layer: int) -> torch.Tensor:
        self.join()
        for kept, packet in zip(self._stamps[layer], self._packets, strict=True):
            kept.copy_(packet.stamp)
        if len(self._packets) == 1:
            return self._packets[0].rows
        return torch.cat([packet.rows for packet in self._packets])

    def token_ids(self) -> torch.Tensor:
        """A copy, since the next layer's packets arrive while this one's experts are chosen."""
        return torch.cat([packet.token_ids for packet in self._packets])

    def send(self, _layer: int, rows: torch.Tensor) -> None:
        rows = rows.contiguous()
        # Kept until they have been sent.
        self._answers = [rows] if len(self._counts) == 1 else list(rows.split(self._counts))
        for member, answer in enumerate(self._answers, start=1):
            self._in_flight.append(self._group.send([answer], member, _TAG))


class P2pAFDConnector(Connector):
    """Sends rows with torch.distributed. The FFN keeps every stamp, and checks them together."""

    def __init__(self, ffn_group: FfnGroup, rows: Rows) -> None:
        super().__init__(ffn_group, rows)
        member, size = ffn_group.member, ffn_group.size
        timeout = timedelta(seconds=ffn_group.timeout)
        self._store = dist.TCPStore(ffn_group.host, ffn_group.port, size, member == _FFN, timeout)
        self._groups = [
            process_group.join(f"afd-{stage}", self._store, member, size, timeout)
            for stage in range(STAGES)
        ]
        try:
            for group in self._groups:
                self._open_links(group)
        except RuntimeError as error:
            raise AfdError(
                f"HCCL could not link attention and FFN ranks: {error}. Pods with different "
                "addresses talk over RoCE even on one node, unless they share an A3 superpod. "
                "Cable and address the NPUs' RoCE ports, or give the pool hostNetwork."
            ) from error
        self._transaction = 0
        self._counts: Counts = ()
        self._lanes: list[Any]
        # The stream from which an FFN captures its receives, and whether a capture has it now.
        self._idle_stream = torch.npu.Stream()
        self._is_capturing = False
        if member == _FFN:
            shape = STAGES, rows.layers, size - 1, len(_STAMP_FIELDS)
            self._stamps = torch.zeros(shape, dtype=torch.int32, device=rows.device)
            self._lanes = [
                _FfnLane(group, rows, ffn_group, stamps)
                for group, stamps in zip(self._groups, self._stamps, strict=True)
            ]
        else:
            self._lanes = [
                _AttentionLane(group, rows, ffn_group, stage)
                for stage, group in enumerate(self._groups)
            ]

    def _open_links(self, group: Any) -> None:
        """Make the eager links now, so that no step blocks for them."""
        token = [torch.zeros(1, dtype=self.rows.dtype, device=self.rows.device)]
        if self.ffn_group.member != _FFN:
            group.send(token, _FFN, _TAG).wait()
            group.recv(token, _FFN, _TAG).wait()
            return
        for member in range(1, self.ffn_group.size):
            group.recv(token, member, _TAG).wait()
            group.send(token, member, _TAG).wait()

    @override
    def begin(self, transaction: int, counts: Counts) -> None:
        self._transaction, self._counts = transaction % _TRANSACTIONS, counts
        for lane, per_peer in zip(self._lanes, counts, strict=False):
            lane.begin(self._transaction, per_peer)

    @override
    def send(self, stage: int, layer: int, rows: torch.Tensor) -> None:
        lane = self._lanes[stage]
        lane.send(layer, rows)
        expects_more = self.ffn_group.member == _FFN and layer + 1 < self.rows.layers
        if expects_more and not self._is_capturing:
            lane.expect_rows()

    @override
    def receive(self, stage: int, layer: int) -> torch.Tensor:
        if self.ffn_group.member != _FFN:
            return self._lanes[stage].receive()
        if stage == layer == 0:
            self._begin_receiving()
        if self._is_capturing:
            # A transfer waits for the stream that calls it. From an idle one it follows only the
            # stage's last send, so in a replay these rows arrive while the other stage computes.
            with torch.npu.stream(self._idle_stream):
                self._lanes[stage].expect_rows()
        return self._lanes[stage].receive(layer)

    @override
    def send_token_ids(self, stage: int, ids: torch.Tensor) -> None:
        self._lanes[stage].put_token_ids(ids)

    @override
    def receive_token_ids(self, stage: int) -> torch.Tensor:
        ids: torch.Tensor = self._lanes[stage].token_ids()
        return ids

    def _begin_receiving(self) -> None:
        self._is_capturing = torch.npu.is_current_stream_capturing()
        if self._is_capturing:
            self._idle_stream.wait_stream(torch.npu.current_stream())
        else:
            for lane in self._lanes[: len(self._counts)]:
                lane.expect_rows()

    @override
    def join(self) -> None:
        for lane in self._lanes:
            lane.join()
        if self._is_capturing:
            torch.npu.current_stream().wait_stream(self._idle_stream)
            self._is_capturing = False

    @override
    def check(self) -> Check | None:
        if self.ffn_group.member != _FFN:
            return None
        return Check(self._stamps[: len(self._counts)].view(-1), self._wrong_stamp)

    def _wrong_stamp(self, words: list[int]) -> str | None:
        due = [
            [layer, self._transaction, stage, count]
            for stage, per_peer in enumerate(self._counts)
            for layer in range(self.rows.layers)
            for count in per_peer
        ]
        size = len(_STAMP_FIELDS)
        for index, announced in enumerate(due):
            if (seen := words[index * size : (index + 1) * size]) != announced:
                return (
                    f"Rows stamped {dict(zip(_STAMP_FIELDS, seen, strict=True))} arrived where "
                    f"control announced {dict(zip(_STAMP_FIELDS, announced, strict=True))}"
                )
        return None

    @override
    def close(self) -> None:
        self._lanes = []
        while self._groups:
            process_group.leave(self._groups.pop())
