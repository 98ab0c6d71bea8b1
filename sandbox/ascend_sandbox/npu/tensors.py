"""Tensors on device `npu` live in host memory, and a transfer is a copy."""

import functools
import math
import mmap
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from ascend_sandbox.npu.modules import do_nothing
from ascend_sandbox.npu.settings import POISON_VARIABLE

_CPU = torch.device("cpu")
_POISON = os.environ.get(POISON_VARIABLE) == "1"
_UNINITIALISED = frozenset({torch.empty, torch.empty_like, torch.Tensor.new_empty})
_TO = torch.Tensor.to
_ZEROS = torch.zeros
_LAZY_BYTES = 1 << 20


def _is_npu(device: Any) -> bool:
    kind = type(device)
    if kind is torch.device:
        return bool(device.type == "npu")
    return kind is int or (kind is str and device.startswith("npu"))


def _untouched_zeros(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Large zeroed buffers, the KV cache above all, take host memory only once written."""
    if not args or not options.keys() <= {"dtype", "device", "pin_memory"}:
        return None
    shape = args[0] if isinstance(args[0], (tuple, list)) else args
    dtype = options.get("dtype") or torch.get_default_dtype()
    # torch also takes Python's own types, for small masks.
    size = math.prod(shape) * dtype.itemsize if isinstance(dtype, torch.dtype) else 0
    if size < _LAZY_BYTES:
        return None
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(pages, dtype=dtype).view(*shape)


class NpuOnHost(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        options = kwargs or {}
        if options:
            if options.get("pin_memory"):
                options = {**options, "pin_memory": False}
            if _is_npu(options.get("device")):
                options = {**options, "device": _CPU}
                if function is _TO:
                    options["copy"] = True
            if function is _ZEROS and options.get("device") in (_CPU, "cpu"):
                zeros = _untouched_zeros(args, options)
                if zeros is not None:
                    return zeros
        if function is _TO and len(args) > 1:
            target = args[1]
            if _is_npu(target) or (type(target) is str and target == "cpu"):
                args, options = (args[0], _CPU, *args[2:]), {**options, "copy": True}
        result = function(*args, **options)
        if _POISON and function in _UNINITIALISED and result.is_floating_point():
            result.fill_(math.nan)
        return result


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


def install() -> None:
    NpuOnHost().__enter__()
    # Modes are per thread, and the engine starts many.
    thread: Any = threading.Thread
    thread._bootstrap_inner = _in_mode(thread._bootstrap_inner)

    default_device = DeviceContext.__init__
    DeviceContext.__init__ = lambda context, device: default_device(
        context, _CPU if _is_npu(device) else device
    )
    torch.Tensor.npu = torch.Tensor.pin_memory = lambda tensor, *_args, **_kwargs: tensor.clone()
    torch.Tensor.is_pinned = lambda *_args, **_kwargs: True
    torch.Tensor.record_stream = do_nothing
    _run_device_kernels_on_host()
