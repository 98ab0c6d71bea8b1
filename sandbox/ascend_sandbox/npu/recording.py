"""What a graph captures: kernels, with the addresses of their tensors and frozen host arguments."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from ascend_sandbox.npu import placement, streams
from ascend_sandbox.npu.placement import tensors_in
from ascend_sandbox.npu.streams import GraphError

# Their kernels are Python only because the emulator models them.
_MODELLED = frozenset({"aten", "prims", "npu", "_C_ascend", "fla_npu", "cann_ops_transformer"})
_ALLOCATIONS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})
# Their results, which are data types, arrive as numbers and depend on no value.
_TYPE_RULES = frozenset({"promote_types", "result_type"})
# Compiled code asks for these, and the host knows them.
_LAYOUT_QUERIES = frozenset({"sym_size", "sym_stride", "sym_numel", "sym_storage_offset"})
_HOST_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_ANY_DEVICE = torch._C.DispatchKey.CompositeExplicitAutograd


def spoil(tensors: Iterable[torch.Tensor]) -> None:
    """Overwrite tensors whose contents a device leaves undefined."""
    for tensor in tensors:
        tensor.fill_(math.nan if tensor.is_floating_point() else 0)


def _replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """Containers are rebuilt, so a list of lengths is frozen too."""
    if isinstance(value, kind):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)(_replace(item, kind, change) for item in value)
    if type(value) is dict:
        return {key: _replace(item, kind, change) for key, item in value.items()}
    return value


class _Allocation:
    """Memory that a graph uses. The graph does not keep it allocated unless it is its own."""

    def __init__(self, tensor: torch.Tensor, *, owned: bool) -> None:
        storage = tensor.untyped_storage()
        self.owned, self.reference = owned, StorageWeakRef(storage)
        self._size, self._dtype = storage.nbytes(), tensor.dtype

    def held(self) -> torch.Tensor | None:
        """The whole of it, if anything outside the graph still holds it."""
        storage = torch.UntypedStorage._new_with_weak_ptr(self.reference.cdata)
        return None if storage is None else torch.empty(0, dtype=self._dtype).set_(storage)

    @functools.cached_property
    def storage(self) -> Any:
        """Found at the first replay, so that a graph which never runs takes no memory."""
        held = self.held()
        if held is None:
            return torch.UntypedStorage(self._size)
        if self.owned:
            return held.untyped_storage()
        return torch._C._construct_storage_from_data_pointer(
            held.data_ptr(), placement.DEVICE, self._size
        )


@dataclass(frozen=True)
class _Address:
    allocation: _Allocation
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def tensor(self) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype)
        return empty.set_(self.allocation.storage, self.offset, self.shape, self.strides)


@dataclass
class Task:
    """One recorded launch. Its results are copied to where they lay at capture."""

    name: str
    kernel: Callable[..., Any]
    # The arguments, the keyword arguments, and the new results by their position.
    operands: tuple[Any, Any, dict[int, Any]]
    borrowed: list[_Address]

    @functools.cached_property
    def _linked(self) -> Any:
        return _replace(self.operands, _Address, _Address.tensor)

    def __call__(self) -> None:
        for address in self.borrowed:
            if address.allocation.reference.expired():
                raise GraphError(
                    f"{self.name} in this graph uses a tensor of shape {address.shape} "
                    "that has been freed"
                )
        args, kwargs, outputs = self._linked
        result = self.kernel(*args, **kwargs)
        if outputs:
            results = list(tensors_in(result))
            for position, output in outputs.items():
                output.copy_(results[position])


class _Transfer(dist.Work):
    """A recorded collective, send or receive. It runs on HCCL's stream until it is waited for."""

    def __init__(self, recording: "Recording") -> None:
        super().__init__()
        self._recording, self.joined = recording, False
        self.running: Any = None

    def wait(self, timeout: Any = None) -> bool:
        if current() is not self._recording:
            raise GraphError("A transfer that was captured is waited for outside its capture")
        if not self.joined:
            self.joined = True
            self._recording.append(lambda: self.running.wait())
        return True


class Recording:
    """The work of the streams that one capture, or one update of a task group, has taken."""

    # HCCL sets this. Given a collective's name and group, it returns the group to replay it on.
    link_collective: ClassVar[Callable[[str, Any], Any]]

    def __init__(self, origin: streams.Stream) -> None:
        self.is_open = True
        self.nodes: list[Any] = []
        # The task group that takes launches in place of `nodes`, while one is open.
        self.group: list[Task] | None = None
        self._allocations: dict[int, _Allocation] = {}
        self._transfers: list[_Transfer] = []
        self._streams: list[streams.Stream] = []
        self.take(origin)
        listen()

    def take(self, stream: streams.Stream) -> None:
        """Record this stream's work from now on."""
        stream.capture = self
        stream.tick()
        self._streams.append(stream)

    def close(self) -> None:
        """Give the streams back."""
        self.is_open = False
        _stop_listening()
        for stream in self._streams:
            stream.capture = None

    def check_joined(self) -> None:
        """Raise unless the stream that began the capture has waited for all its work."""
        origin, *others = self._streams
        if not all(transfer.joined for transfer in self._transfers):
            raise GraphError("Capture ended with a transfer that nothing waits for")
        if any(origin.clock.get(stream) != stream.clock[stream] for stream in others):
            raise GraphError("Capture ended with a side stream that never rejoined")

    def results(self) -> list[torch.Tensor]:
        """Return the memory that the graph allocated and its caller still holds."""
        held = (each.held() for each in self._allocations.values() if each.owned)
        return [tensor for tensor in held if tensor is not None]

    def append(self, node: Any) -> None:
        """Add work of the current stream."""
        streams.current_stream().tick()
        (self.nodes if self.group is None else self.group).append(node)

    def launch(
        self, name: str, kernel: Callable[..., Any], args: Any, kwargs: Any, outputs: Any = None
    ) -> None:
        """Record a call of a kernel."""
        borrowed = []

        def address(tensor: torch.Tensor) -> Any:
            memory = placement.host_memory(tensor)
            if memory and not (memory is placement.Memory.PINNED and "copy" in name):
                if tensor.dim() and tensor.numel():
                    raise GraphError(f"{name} uses the host's memory during capture")
                return tensor.clone()
            key = tensor.untyped_storage()._cdata
            if key not in self._allocations:
                self._allocations[key] = _Allocation(tensor, owned=False)
            layout = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
            found = _Address(self._allocations[key], tensor.dtype, *layout)
            if not found.allocation.owned and tensor.numel():
                borrowed.append(found)
            return found

        with paused():
            operands = _replace((args, kwargs, outputs or {}), torch.Tensor, address)
        self.append(Task(name, kernel, operands, borrowed))

    def transfer(self, name: str, start: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record a call that returns work to wait for, and return what stands for that work."""
        transfer = _Transfer(self)
        self._transfers.append(transfer)

        def run(*args: Any, **kwargs: Any) -> None:
            transfer.running = start(*args, **kwargs)

        self.launch(name, run, args, kwargs)
        return transfer

    def _add_collective(self, operator: Any, args: Any, kwargs: Any) -> Any:
        def start(*args: Any, **kwargs: Any) -> Any:
            result = operator(*args, **kwargs)
            return dist.Work.unbox(result[-1] if type(result) is tuple else result)

        place = [each.name for each in operator._schema.arguments].index("process_group")
        group = Recording.link_collective(operator._opname, dist.ProcessGroup.unbox(args[place]))
        linked = (*args[:place], group.boxed(), *args[place + 1 :])
        work = self.transfer(str(operator), start, linked, kwargs).boxed()
        return work if len(operator._schema.returns) == 1 else (args[0], work)

    def add(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Record an operator, and return tensors that will hold its results."""
        if operator._opname in _LAYOUT_QUERIES:
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            return self._add_collective(operator, args, kwargs)
        written, returns = written_by(operator, args, kwargs), operator._schema.returns
        gives_new = "out" not in kwargs and any(each.alias_info is None for each in returns)
        only_writes = not returns or (len(written) == len(returns) and not gives_new)
        if only_writes and torch.Tag.inplace_view not in operator.tags:
            self.launch(str(operator), operator, args, kwargs)
            return None if not returns else written[0] if len(written) == 1 else tuple(written)
        # It runs once for the shapes of its results. Their values are spoilt when capture ends.
        result = operator(*args, **kwargs)
        if isinstance(result, (bool, int, float)) and operator._opname not in _TYPE_RULES:
            streams.host_waits(str(operator), streams.current_stream())
        known = {tensor.untyped_storage()._cdata for tensor in tensors_in((args, kwargs))}
        fresh = {}
        for position, tensor in enumerate(tensors_in(result)):
            if (key := tensor.untyped_storage()._cdata) not in known:
                self._allocations[key] = _Allocation(tensor, owned=True)
                fresh[position] = tensor
        if operator._opname in _ALLOCATIONS:
            spoil([result])
        elif fresh:
            self.launch(str(operator), operator, args, kwargs, fresh)
        return result


def written_by(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """Return the arguments that an operator's schema says it writes."""
    arguments = operator._schema.arguments
    given = dict(zip((each.name for each in arguments), args, strict=False), **kwargs)
    names = [each.name for each in arguments if each.name == "out" or each.is_write]
    return list(tensors_in([given.get(name) for name in names]))


@functools.cache
def _launches_kernels(operator: Any) -> bool:
    """A custom operator in Python is host code, so what it calls is recorded in its place."""
    if operator.namespace in _MODELLED:
        return False
    name = operator.name().replace("::", "/")
    keys = ("CPU", "CompositeExplicitAutograd", "")
    return any(f"{name}/{key}" in torch.library._impls for key in keys)


class KernelMode(TorchDispatchMode):
    """Sees each kernel that a thread launches on the device, inside custom operators too."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def is_watching(self) -> bool:
        """Say whether the next kernel is of interest."""
        return True

    def launch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        """Handle one kernel, and return its result."""
        raise NotImplementedError

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if _thread.paused or not self.is_watching() or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        from_compiler = operator.namespace == "higher_order"
        if from_compiler or _launches_kernels(operator):
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                if from_compiler:
                    return operator.py_kernels[_ANY_DEVICE](*args, **kwargs)
                return operator.redispatch(_HOST_KERNEL, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        with torch._C.DisableTorchFunction():
            # torch makes a tensor of a Python number or list by way of `lift_fresh`.
            if operator._opname == "lift_fresh" or placement.all_on_host((args, kwargs)):
                return placement.mark_on_host(operator(*args, **kwargs))
            return self.launch(operator, args, kwargs)


class _Recorder(KernelMode):
    def is_watching(self) -> bool:
        return current() is not None

    def launch(self, operator: Any, args: Any, kwargs: Any) -> Any:
        return streams.current_stream().capture.add(operator, args, kwargs)


class _Thread(threading.local):
    listening = paused = False


_thread = _Thread()


def current() -> Recording | None:
    """Return where this thread's work goes, if its stream is being captured or updated."""
    recording: Recording | None = streams.selected.stream.capture
    return recording


def listen() -> None:
    """Start to record this thread's kernels. Dispatch modes do not pass from thread to thread."""
    if not _thread.listening:
        _thread.listening = True
        torch._C._push_on_torch_dispatch_stack(_Recorder())


def _stop_listening() -> None:
    if _thread.listening:
        _thread.listening = False
        torch._C._pop_torch_dispatch_stack(None)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Run a block as the host's own work, which is neither recorded nor checked."""
    before, _thread.paused = _thread.paused, True
    try:
        with torch._C.DisableTorchFunction():
            yield
    finally:
        _thread.paused = before
