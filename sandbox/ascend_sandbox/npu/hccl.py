"""The `hccl` back end of torch.distributed, carried by Gloo: its groups, and who can reach whom."""

import os
import threading
import uuid
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ascend_sandbox.npu import links, recording, settings
from ascend_sandbox.npu.modules import provide
from ascend_sandbox.npu.notices import announce


class ProcessGroupHCCL:
    """Holds the one part of torch-npu's class that callers name."""

    class Options:
        """The settings of one group."""

        def __init__(self) -> None:
            self.hccl_config: dict[str, Any] = {}


def _need_roce(*servers: str) -> bool:
    in_superpod = settings.chip().name == "A3" and "superpod" in settings.fabric()
    return len(set(servers)) > 1 and not in_superpod


@dataclass
class _Communicator:
    timeout: timedelta
    buffer_mebibytes: int | None
    # Each member's.
    servers: list[str]
    peers: dict[int, links.Pair] = field(default_factory=dict)
    # How many collectives of each kind have been captured, and the group that replays them on RoCE.
    captured: Counter[str] = field(default_factory=Counter)
    replaying: Any = None

    @property
    def can_map_windows(self) -> bool:
        return not _need_roce(*self.servers)

    def connect(self) -> None:
        """HCCL looks for a way between the members only when the group is first used."""
        if self.can_map_windows:
            return
        if "roce" not in settings.fabric():
            addresses = " and ".join(sorted(set(self.servers)))
            raise RuntimeError(
                f"HCCL takes {addresses} for different servers, which "
                "needs RoCE or an A3 superpod, and the emulated devices have neither"
            )
        announce("HCCL takes ranks with different HCCL_IF_IP for different servers, and uses RoCE.")


class _Thread(threading.local):
    in_batch = False


# By torch's name for the group, and by HCCL's.
_communicators: dict[str, _Communicator] = {}
_named: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_thread = _Thread()


def _servers(store: Any, rank: int, size: int) -> list[str]:
    """HCCL knows a server by the address in HCCL_IF_IP, so two pods of one node are two."""
    store.set(f"server/{rank}", os.environ.get("HCCL_IF_IP", "this host"))
    return [store.get(f"server/{member}").decode() for member in range(size)]


def _create(group: Any, options: ProcessGroupHCCL.Options | None) -> Any:
    servers = _servers(group.store, group.group_rank, group.group_size)
    buffer = options.hccl_config.get("hccl_buffer_size") if options else None
    _communicators[group.group_id] = _Communicator(group.timeout, buffer, servers)
    return dist.ProcessGroupGloo(group.store, group.group_rank, group.group_size, group.timeout)


def _communicator_name(backend: Any, _rank: int, init_comm: bool = True) -> str:
    """Where the group's windows go: the same on all its members, and unlike any other group's.

    The model of windows reads two endings: `+` and the group's own buffer size, then `!` if the
    members cannot map each other's memory.
    """
    for group, (kind, store) in dist.distributed_c10d._world.pg_map.items():
        if kind == "hccl" and group._get_backend(torch.device("cpu")) is backend:
            found = _communicators[group.group_name]
            found.connect()
            agreed = store.compare_set("communicator", "", uuid.uuid4().hex).decode()
            name = os.path.join(os.environ[settings.WINDOWS_VARIABLE], agreed)
            name += f"+{found.buffer_mebibytes}" if found.buffer_mebibytes else ""
            name += "" if found.can_map_windows else "!"
            _named[name] = group
            return name
    # vLLM's stateless groups are not listed, and nothing opens their windows.
    return "emulated"


def named(name: str) -> Any:
    """Return the group that a communicating operator was given the name of."""
    return _named[name]


def _by_hccl_rules(kind: str) -> Callable[..., Any]:
    def transfer(group: Any, tensors: list[torch.Tensor], peer: int, tag: int) -> Any:
        backend, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
        if backend != "hccl" or _thread.in_batch:
            return links.GLOO[kind](group, tensors, peer, tag)
        found = _communicators[group.group_name]
        if peer not in found.peers:
            found.connect()
            over_roce = _need_roce(found.servers[group.rank()], found.servers[peer])
            found.peers[peer] = links.Pair(
                weakref.proxy(store), group.rank(), peer, found.timeout, over_roce=over_roce
            )
        return found.peers[peer].queue(kind, group, tensors)

    return transfer


def _link_captured_collective(kind: str, group: Any) -> Any:
    """Make the links of a collective that is being captured, and return the group that has them.

    As with a send, that blocks the host: once for each kind over HCCS, and every time over RoCE.
    Only over HCCS can it then meet an eager one, since there the links share signals and buffers.
    """
    backend, store = dist.distributed_c10d._world.pg_map.get(group, (None, None))
    if backend != "hccl" or _thread.in_batch:
        return group
    found, rank, size = _communicators[group.group_name], group.rank(), group.size()
    found.connect()
    found.captured[kind] += 1
    number, over_roce = found.captured[kind], _need_roce(*found.servers)
    if over_roce or number == 1:
        links.meet(store, f"{kind}/{number}", rank, range(size), f"captured {kind} {number}")
    if over_roce and found.replaying is None:
        own = dist.PrefixStore("captured", store)
        gloo = dist.ProcessGroup.BackendType.GLOO
        found.replaying = dist.ProcessGroup(own, rank, size)
        found.replaying._set_default_backend(gloo)
        carrier = dist.ProcessGroupGloo(own, rank, size, found.timeout)
        found.replaying._register_backend(torch.device("cpu"), gloo, carrier)
    return found.replaying or group


def _as_one_operation(queue: Callable[..., Any]) -> Callable[..., Any]:
    """HCCL runs a batch as one operation, so the order within it is free."""

    def batch(operations: Any) -> Any:
        _thread.in_batch = True
        try:
            return queue(operations)
        finally:
            _thread.in_batch = False

    return batch


def _also_uneven(gather: Callable[..., Any]) -> Callable[..., Any]:
    """torch-npu gathers parts of different sizes, which Gloo refuses."""

    def all_gather(
        tensor_list: list[torch.Tensor],
        tensor: torch.Tensor,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if len({part.shape for part in tensor_list}) == 1 or dist.get_backend(group) != "hccl":
            return gather(tensor_list, tensor, group, async_op)
        if async_op:
            raise NotImplementedError("The emulator has no asynchronous all_gather of uneven parts")
        tensor_list[dist.get_rank(group)].copy_(tensor)
        for rank, part in enumerate(tensor_list):
            if part.numel():
                dist.broadcast(part, group=group, group_src=rank)
        return None

    return all_gather


def install() -> None:
    """Register the back end, and put its rules on transfers and captured collectives."""
    dist.Backend.register_backend("hccl", _create, extended_api=True, devices=["cpu", "npu"])
    dist.is_hccl_available = lambda: True
    dist.ProcessGroupGloo.get_hccl_comm_name = _communicator_name
    dist.ProcessGroup.send, dist.ProcessGroup.recv = map(_by_hccl_rules, ("send", "recv"))
    recording.Recording.link_collective = staticmethod(_link_captured_collective)
    dist.batch_isend_irecv = _as_one_operation(dist.batch_isend_irecv)
    dist.all_gather = _also_uneven(dist.all_gather)
    provide("torch_npu._C._distributed_c10d", ProcessGroupHCCL=ProcessGroupHCCL)
