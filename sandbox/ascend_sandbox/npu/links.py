"""HCCL's rules for sends and receives, on top of Gloo's.

Each pair of ranks in a group has one stream, so the two must queue their sides in the same order.
A send ends only when it is received. The first use of each direction blocks the host.

Captured transfers have links of their own, whose making blocks the host too: one for each direction
over HCCS, and one for each transfer over RoCE. A transfer meets only the other end of its link.
The source is `ExecOp` in hcomm 9.2's `hccl_communicator_host.cc`.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ascend_sandbox.npu import races, recording, streams

# Gloo matches by tag, so numbering a pair's transfers leaves unmirrored ones waiting for good.
# A tag holds the number of the link too.
_FIRST_TAG, _LINKS, _TRANSFERS = 1 << 30, 1 << 18, 1 << 12
_EAGER_LINK = 0
_SHORTEST_WAIT = 0.05
_CONNECT_SECONDS = ("HCCL_CONNECT_TIMEOUT", 120)
_EXECUTE_SECONDS = ("HCCL_EXEC_TIMEOUT", 1836)
GLOO = {"send": dist.ProcessGroup.send, "recv": dist.ProcessGroup.recv}


def _seconds(variable: str, default: int) -> timedelta:
    return timedelta(seconds=int(os.environ.get(variable, default)))


def meet(store: Any, link: str, rank: int, peers: Iterable[int], what: str) -> None:
    """Block until the peers ask for the same link, as HCCL does while it makes one."""
    store.set(f"{link}/{rank}", "")
    try:
        store.wait([f"{link}/{peer}" for peer in peers], _seconds(*_CONNECT_SECONDS))
    except dist.DistStoreError as error:
        raise RuntimeError(
            f"HCCL's {what} blocks until every rank in it has begun it, and one did not within "
            "HCCL_CONNECT_TIMEOUT"
        ) from error


class _Transfer(dist.Work):
    """A send or receive under way. torch-npu's watchdog times it from when it was queued."""

    def __init__(self, name: str, work: Any, end: streams.Event, limit: float | None) -> None:
        super().__init__()
        self._name, self._work, self._end = name, work, end
        self._deadline = None if limit is None else time.monotonic() + limit

    def wait(self, timeout: Any = None) -> bool:
        if self._work is not None:
            self._finish()
        streams.current_stream().wait_event(self._end)
        return True

    def _finish(self) -> None:
        work, self._work = self._work, None
        if self._deadline is None:
            work.wait(_seconds(*_EXECUTE_SECONDS))
            return
        try:
            work.wait(timedelta(seconds=max(self._deadline - time.monotonic(), _SHORTEST_WAIT)))
        except RuntimeError as error:
            if "Timed out" not in str(error):
                raise
            print(f"HCCL's watchdog: {self._name} ran past its group's timeout", file=sys.stderr)
            sys.stderr.flush()
            os.abort()


class Pair:
    """One rank's end of its links with another."""

    def __init__(
        self, store: Any, rank: int, peer: int, timeout: timedelta, *, over_roce: bool
    ) -> None:
        self._store, self._rank, self._peer, self._over_roce = store, rank, peer, over_roce
        watched = os.environ.get("HCCL_ASYNC_ERROR_HANDLING") != "0"
        self._limit = timeout.total_seconds() if watched else None
        self._stream = streams.Stream()
        self._connected: set[tuple[str, int]] = set()
        self._captured: Counter[str] = Counter()
        self._transfers = 0

    def queue(self, kind: str, group: Any, tensors: list[torch.Tensor]) -> Any:
        """Queue a "send" or a "recv", and return the work to wait for."""
        link = _EAGER_LINK
        if captured := recording.current():
            self._captured[kind] += 1
            link = self._captured[kind] if self._over_roce else 1
        if (kind, link) not in self._connected:
            self._connect(kind, link)
        if captured:
            # The watchdog skips what is captured.
            return captured.transfer(kind, self._start, (kind, link, group, tensors, None), {})
        if streams.current_stream() in streams.stalled:
            raise streams.GraphError(
                f"A {kind} behind a replay that awaits its update is not modelled"
            )
        return self._start(kind, link, group, tensors, self._limit)

    def _connect(self, kind: str, link: int) -> None:
        sender, receiver = (self._rank, self._peer) if kind == "send" else (self._peer, self._rank)
        which = "first transfer" if link == _EAGER_LINK else f"captured transfer {link}"
        what = f"{which} from rank {sender} to rank {receiver}"
        meet(self._store, f"link/{sender}-{receiver}/{link}", self._rank, [self._peer], what)
        self._connected.add((kind, link))

    def _start(
        self, kind: str, link: int, group: Any, tensors: list[torch.Tensor], limit: float | None
    ) -> _Transfer:
        self._stream.wait_stream(streams.current_stream())
        races.note(kind, self._stream, **{"reads" if kind == "send" else "writes": tensors})
        tag = _FIRST_TAG + link % _LINKS * _TRANSFERS + self._transfers % _TRANSFERS
        self._transfers += 1
        with recording.paused():
            work = GLOO[kind](group, tensors, self._peer, tag)
        name = f"A {kind} with rank {self._peer}"
        return _Transfer(name, work, self._stream.record_event(), limit)
