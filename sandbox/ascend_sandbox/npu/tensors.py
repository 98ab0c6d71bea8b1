"""Tensors on device `npu` live in host memory, and a transfer is a copy.

Every call of torch passes through here. So this is also where results are given their place, and
where the calls that make the host wait for the device are noticed.
"""

import contextlib
import functools
import math
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from ascend_sandbox.npu import graphs, placement, races, recording, streams
from ascend_sandbox.npu.modules import do_nothing
from ascend_sandbox.npu.placement import DEVICE, HOST, Memory, host_memory
from ascend_sandbox.npu.settings import POISON_VARIABLE

Options = dict[str, Any]
Arguments = tuple[Any, ...]

_POISON = os.environ.get(POISON_VARIABLE) == "1"
_UNINITIALISED = frozenset({torch.empty, torch.empty_like, Tensor.new_empty})
_FACTORIES = frozenset(_device._device_constructors())
_FROM_DATA = frozenset({torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor})
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
_TO = Tensor.to
_ZEROS = torch.zeros
_LAZY_BYTES = 1 << 20
# Each hands the host a value, or has a result whose shape depends on values.
_READS = (
    *("item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__index__", "equal"),
    *("allclose", "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive"),
    "bincount",
)


def _wait(call: str) -> None:
    streams.host_waits(call, streams.selected.stream)


def _untouched_zeros(args: Arguments, options: Options) -> Any:
    """Large zeroed buffers, the KV cache above all, take host memory only once written."""
    if not args or not options.keys() <= {"dtype", "device", "pin_memory"}:
        return None
    shape = args[0] if isinstance(args[0], (tuple, list)) else args
    dtype = options.get("dtype") or torch.get_default_dtype()
    # torch also takes Python's own types, for small masks.
    size = math.prod(shape) * dtype.itemsize if isinstance(dtype, torch.dtype) else 0
    if size < _LAZY_BYTES or recording.current():
        return None
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


def _run(function: Any, args: Arguments, options: Options) -> Any:
    if function is _ZEROS and options.get("device") in (HOST, "cpu"):
        zeros = _untouched_zeros(args, options)
        if zeros is not None:
            return zeros
    result = function(*args, **options)
    # EPLB passes a list of experts for one tensor, and each of them comes here by itself.
    is_new = _POISON and function in _UNINITIALISED and isinstance(result, torch.Tensor)
    if is_new and result.is_floating_point():
        result.fill_(math.nan)
    return result


def _takes_host_data(function: Any, args: Arguments) -> bool:
    data = args[1:2] if function is Tensor.new_tensor else args[:1]
    return not data or not isinstance(data[0], Tensor) or bool(host_memory(data[0]))


def _call(function: Any, args: Arguments, options: Options) -> Any:
    """Run a call where its `device` argument says, or else where its tensors are."""
    target = options.get("device") if options else None
    if target is not None:
        place = placement.named_by(target)
    elif function in _FACTORIES and not (args and isinstance(args[0], Tensor)):
        place = HOST if _device.CURRENT_DEVICE is None else None
    elif args and isinstance(args[0], Tensor) and not host_memory(args[0]):
        place = None
    else:
        place = HOST if placement.all_on_host((args, options)) else None
    if place is HOST:
        memory = Memory.PINNED if options.get("pin_memory") else Memory.PAGEABLE
        if memory is Memory.PINNED:
            options = {**options, "pin_memory": False}
        with recording.paused():
            return placement.mark_on_host(_run(function, args, options), memory)
    if place is DEVICE:
        options = {**options, "device": DEVICE}
        # vllm-ascend asks for pinned buffers on the device, and captures them in graphs.
        options.pop("pin_memory", None)
        if function in _FROM_DATA and _takes_host_data(function, args):
            _wait(f"{function.__name__} of host data")
            return function(*args, **options).clone()
    if options.get("pin_memory"):
        return placement.mark_on_host(
            _run(function, args, {**options, "pin_memory": False}), Memory.PINNED
        )
    return _run(function, args, options)


def _device_of(function: Any, args: Arguments, _options: Options) -> Any:
    real = function(*args)
    return real if real != HOST else HOST if host_memory(args[0]) else DEVICE


def _to(function: Any, args: Arguments, options: Options) -> Any:
    source, *rest = args
    named = "device" in options
    target = options["device"] if named else rest[0] if rest else None
    if isinstance(target, Tensor):
        like, target = target, _device_of(Tensor.device.__get__, (target,), {})
        rest = [target, like.dtype, *rest[1:]]
    place = placement.named_by(target)
    if place is None:
        return _call(function, (source, *rest), options)
    leaves_host = bool(host_memory(source)) and place is DEVICE
    leaves_device = not host_memory(source) and place is HOST
    non_blocking = options.get("non_blocking") or any(flag is True for flag in rest[1:3])
    if (leaves_host or leaves_device) and not non_blocking:
        _wait("A blocking copy")
    # A host tensor can lack its mark, so a device that is named outright always gets a copy.
    if leaves_host or leaves_device or (place is DEVICE and target is not DEVICE):
        options = {**options, "copy": True}
    if named:
        result = function(source, *rest, **options | {"device": place})
    else:
        result = function(source, place, *rest[1:], **options)
    memory = Memory.PINNED if non_blocking else Memory.PAGEABLE
    return placement.mark_on_host(result, memory) if place is HOST else result


def _cpu(_function: Any, args: Arguments, options: Options) -> Any:
    return _to(_TO, (args[0], HOST), options)


def _copy(function: Any, args: Arguments, options: Options) -> Any:
    target, source = args[0], args[1] if len(args) > 1 else options["other"]
    non_blocking = options.get("non_blocking") or any(args[2:])
    crosses = isinstance(source, Tensor) and bool(host_memory(target)) != bool(host_memory(source))
    # A number from the host travels as an argument of the kernel.
    if crosses and not non_blocking and (host_memory(target) or source.dim()):
        _wait("A blocking copy")
    return _call(function, args, options)


def _read(function: Any, args: Arguments, options: Options) -> Any:
    if args and isinstance(args[0], Tensor) and not host_memory(args[0]):
        races.note(function.__name__, streams.selected.stream, reads=args[:1])
        _wait(function.__name__)
    return _call(function, args, options)


def _index(function: Any, args: Arguments, options: Options) -> Any:
    tensor, key, *value = args
    if not host_memory(tensor):
        for part in key if type(key) is tuple else (key,):
            if type(part) is list or (host_memory(part) and part.dim()):
                _wait("An index from the host")
            # Setting masked elements to one number is a plain fill.
            elif isinstance(part, Tensor) and part.dtype is torch.bool:
                if not value or isinstance(value[0], Tensor):
                    _wait("Indexing by a mask")
            elif isinstance(part, Tensor) and not part.dim() and not host_memory(part):
                _wait("Indexing by a device's number")
    if value and isinstance(value[0], Tensor):
        source = value[0]
        if bool(host_memory(tensor)) != bool(host_memory(source)) and source.dim():
            _wait("A blocking copy")
    return _call(function, args, options)


def _repeat_interleave(function: Any, args: Arguments, options: Options) -> Any:
    repeats = options.get("repeats", args[:2][-1])
    if isinstance(repeats, Tensor) and not host_memory(repeats) and not options.get("output_size"):
        _wait("repeat_interleave")
    return _call(function, args, options)


def _histc(function: Any, args: Arguments, options: Options) -> Any:
    """The device counts integers too, which torch's CPU kernel does not."""
    return _call(function, (args[0].float(), *args[1:]), options).to(args[0].dtype)


def _mm(function: Any, args: Arguments, options: Options) -> Any:
    """The device can give a wider product than its factors, which torch's CPU kernel cannot."""
    if wide := options.get("out_dtype"):
        args, options = tuple(factor.to(wide) for factor in args), {}
    return _call(function, args, options)


_SPECIAL: dict[Any, Callable[[Any, Arguments, Options], Any]] = {
    Tensor.device.__get__: _device_of,
    _TO: _to,
    Tensor.cpu: _cpu,
    Tensor.copy_: _copy,
    Tensor.__getitem__: _index,
    Tensor.__setitem__: _index,
    Tensor.repeat_interleave: _repeat_interleave,
    torch.repeat_interleave: _repeat_interleave,
    torch.histc: _histc,
    torch.mm: _mm,
    **{vars(torch)[name]: _read for name in _READS if name in vars(torch)},
    **{getattr(Tensor, name): _read for name in _READS},
}
# They only describe a tensor, and are most of the calls.
_DESCRIPTIONS = frozenset(
    {
        *(Tensor.shape.__get__, Tensor.dtype.__get__, Tensor.ndim.__get__, Tensor.size),
        *(Tensor.dim, Tensor.numel, Tensor.stride, Tensor.data_ptr, Tensor.is_contiguous),
    }
)


def _handle(function: Any, args: Arguments, options: Options) -> Any:
    if isinstance(function, _OPERATORS) and not torch.compiler.is_compiling():
        if "device" in options and str(function).startswith("_C_ascend"):
            # vllm-ascend passes a device's name, in which ours cannot be told from the host.
            options = {name: value for name, value in options.items() if name != "device"}
        # Autograd would run an operator such as ours whole, before a dispatch mode saw it.
        with torch._C._AutoDispatchBelowAutograd():
            return _call(function, args, options)
    return _SPECIAL.get(function, _call)(function, args, options)


class NpuOnHost(TorchFunctionMode):
    """Runs each call of torch on the CPU, with the device's rules for where tensors are."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Arguments = (), kwargs: Options | None = None
    ) -> Any:
        options = kwargs or {}
        if torch.compiler.is_dynamo_compiling() or function in _DESCRIPTIONS:
            return function(*args, **options)
        stream = streams.selected.stream
        if stream.capture is not None:
            recording.listen()
        elif stream in streams.stalled:
            return graphs.behind_replay(lambda: _handle(function, args, options), (args, options))
        return _handle(function, args, options)


def _in_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with NpuOnHost():
            return function(*args, **kwargs)

    return call


def _run_device_kernels_on_host() -> None:
    register = torch.library.Library.impl

    def impl(library: Any, name: Any, kernel: Any, dispatch_key: str = "", **options: Any) -> Any:
        # fsdp registers the same kernel for the CPU itself.
        if dispatch_key == "PrivateUse1" and library.ns != "fsdp":
            # torch suspends a mode inside the call that it intercepted.
            kernel, dispatch_key = _in_mode(kernel), "CPU"
        return register(library, name, kernel, dispatch_key, **options)

    torch.library.Library.impl = impl


def _keep_the_default_devices_place() -> None:
    initialise = _device.DeviceContext.__init__

    def placed(context: Any, device: Any) -> None:
        initialise(context, device)
        context.device = placement.named_by(device) or context.device

    _device.DeviceContext.__init__ = placed


def _leave_weights_on_the_device(loader: Any) -> None:
    """vLLM takes a weight that reports `cpu` for an offloaded one, and moves it to the host."""
    loader.device_loading_context = lambda module, _device: contextlib.nullcontext(module)


def _pinned(tensor: Tensor, *_args: Any, **_options: Any) -> Any:
    with recording.paused():
        return placement.mark_on_host(tensor.clone(), Memory.PINNED)


def _from_numpy(convert: Callable[..., Tensor], array: Any) -> Any:
    with recording.paused():
        return placement.mark_on_host(convert(array))


class _Generator(torch.Generator):
    """A device's generator is a CPU's here, so a seed gives other numbers than on an NPU."""

    def __new__(cls, device: Any = "cpu") -> Any:
        return super().__new__(cls, placement.named_by(device) or device)


def install() -> None:
    """Send every thread's calls of torch through the emulator."""
    NpuOnHost().__enter__()
    # Modes are per thread, and the engine starts many.
    thread: Any = threading.Thread
    thread._bootstrap_inner = _in_mode(thread._bootstrap_inner)

    _keep_the_default_devices_place()
    convert = torch.from_numpy
    torch.from_numpy = lambda array: _from_numpy(convert, array)
    torch.Generator = _Generator
    Tensor.npu = lambda tensor, device=None, **options: tensor.to("npu", **options)
    Tensor.pin_memory = _pinned
    Tensor.is_pinned = lambda *_args, **_kwargs: True
    Tensor.record_stream = do_nothing
    Tensor.is_npu = property(lambda _tensor: False)  # torch.compile asks for it
    _run_device_kernels_on_host()
    wrapt.register_post_import_hook(
        _leave_weights_on_the_device, "vllm.model_executor.model_loader.utils"
    )
