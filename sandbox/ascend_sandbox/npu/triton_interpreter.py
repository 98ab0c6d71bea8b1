"""Triton kernels run in Triton's own interpreter, taught the Ascend dialect."""

import operator
import os
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt

from ascend_sandbox.npu import graphs, recording, streams
from ascend_sandbox.npu.device import CORES
from ascend_sandbox.npu.triton_shortcuts import SHORTCUTS


class _Driver:
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"num_aicore": CORES, "num_vectorcore": CORES}
    )

    @staticmethod
    def is_active() -> bool:
        return True


def _launch(interpret: Any, executor: Any, args: Any, kwargs: Any) -> None:
    name = executor.fn.__name__

    def run(*args: Any, **kwargs: Any) -> None:
        shortcut = SHORTCUTS.get(name)
        if shortcut is None or not shortcut(
            SimpleNamespace(**dict(zip(executor.arg_names, args, strict=False)), **kwargs)
        ):
            interpret(*args, **kwargs)

    if captured := recording.current():
        captured.launch(name, run, args, kwargs)
    elif streams.current_stream() in streams.stalled:
        with torch._C.DisableTorchFunction():
            graphs.behind_replay(lambda: _launch(interpret, executor, args, kwargs), (args, kwargs))
    else:
        with recording.paused():
            run(*args, **kwargs)


def _window(offsets: Any, sizes: Any, strides: Any) -> tuple[slice, ...]:
    axes = (map(operator.index, axis) for axis in zip(offsets, sizes, strides, strict=True))
    return tuple(slice(start, start + size * step, step) for start, size, step in axes)


def _widened(bfloat16: Any) -> Any:
    return (bfloat16.astype("uint32") << 16).view("float32")


def _narrowed(float32: Any) -> Any:
    """The bits of the nearest bfloat16, with ties going to the even one."""
    bits = float32.view("uint32")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("uint16")


def _adapt(triton: ModuleType) -> None:
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    triton.backends.backends["ascend"] = SimpleNamespace(driver=_Driver, compiler=None)
    triton.runtime.driver.set_active(_Driver())

    def extract_slice(block: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
        part = block.handle.data[_window(offsets, sizes, strides)].copy()
        kind = tl.block_type(block.dtype, list(part.shape))
        return tl.tensor(interpreter.TensorHandle(part, block.dtype), kind)

    def insert_slice(block: Any, part: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
        if part.dtype != block.dtype:
            raise TypeError(f"insert_slice takes no {part.dtype} for a block of {block.dtype}")
        whole = block.handle.data.copy()
        whole[_window(offsets, sizes, strides)] = part.handle.data
        return tl.tensor(interpreter.TensorHandle(whole, block.dtype), block.type)

    tl.extract_slice, tl.insert_slice = extract_slice, insert_slice

    def get_element(block: Any, indices: Any) -> Any:
        element = block.handle.data[tuple(map(int, indices))].reshape(1)
        return tl.tensor(interpreter.TensorHandle(element, block.dtype), block.dtype)

    tl.get_element = get_element

    # Ascend's compiler takes blocks of any size, not only powers of two.
    def arange(semantic: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
        block = ret_ty or tl.block_type(tl.int32, [end - start])
        builder = semantic.builder
        return semantic.make_tensor(
            builder.create_make_range(block.to_ir(builder), start, end), block
        )

    TritonSemantic.arange = arange
    triton._utils.is_power_of_two = lambda size: True

    # The interpreter gives a comparison its operands' type, which breaks `mask & (x != 0)`.
    def label_comparisons(operate: Any, _builder: Any, args: Any, kwargs: Any) -> Any:
        result = operate(*args, **kwargs)
        return (
            interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        )

    # The interpreter holds bfloat16 as its bits, and would compute with those as integers.
    def widen_bfloat16(operate: Any, _builder: Any, args: Any, kwargs: Any) -> Any:
        *operands, operation = args
        if operands[0].dtype.scalar != tl.bfloat16:
            return operate(*args, **kwargs)
        result = operation(*(_widened(each.data) for each in operands))
        if result.dtype == bool:
            return interpreter.TensorHandle(result, tl.int1)
        return interpreter.TensorHandle(_narrowed(result), tl.bfloat16)

    # The interpreter searches and patches all of the language at each call, and then undoes it.
    # Nothing is ever compiled here, so the patches can stay.
    def patch_once(patch: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        if (module := args[0].__module__) not in patched_modules:
            patch(*args, **kwargs)
            patched_modules.add(module)
        return interpreter._LangPatchScope()

    patched_modules: set[str] = set()
    wrapt.wrap_function_wrapper(interpreter, "_patch_lang", patch_once)

    # It also cuts a float32 short, where a device rounds it.
    def round_bfloat16(cast: Any, _builder: Any, args: Any, kwargs: Any) -> Any:
        source, target = args[0], args[1].scalar
        if (source.dtype.scalar, target) == (tl.float32, tl.bfloat16):
            return interpreter.TensorHandle(_narrowed(source.data), target)
        if (source.dtype.scalar, target) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle(_widened(source.data), target)
        return cast(*args, **kwargs)

    wrapt.wrap_function_wrapper(interpreter, "InterpreterBuilder.cast_impl", round_bfloat16)
    wrapt.wrap_function_wrapper(interpreter, "InterpreterBuilder.binary_op", widen_bfloat16)
    wrapt.wrap_function_wrapper(interpreter, "InterpreterBuilder.binary_op", label_comparisons)
    wrapt.wrap_function_wrapper(interpreter, "GridExecutor.__call__", _launch)


def install() -> None:
    """Adapt Triton once something imports it."""
    os.environ["TRITON_INTERPRET"] = "1"
    wrapt.register_post_import_hook(_adapt, "triton")
