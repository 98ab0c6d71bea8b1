"""Triton kernels run in Triton's own interpreter, taught the Ascend dialect."""

import os
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import wrapt

from ascend_sandbox.npu import graphs, recording, streams
from ascend_sandbox.npu.device import CORES
from ascend_sandbox.npu.modules import refusing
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


def _adapt(triton: ModuleType) -> None:
    import triton.language as tl
    from triton.language.semantic import TritonSemantic
    from triton.runtime import interpreter

    triton.backends.backends["ascend"] = SimpleNamespace(driver=_Driver, compiler=None)
    triton.runtime.driver.set_active(_Driver())
    for name in ("insert_slice", "extract_slice"):
        setattr(tl, name, refusing(f"triton.language.{name}"))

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
        wide = [(each.data.astype("uint32") << 16).view("float32") for each in operands]
        result = operation(*wide)
        if result.dtype == bool:
            return interpreter.TensorHandle(result, tl.int1)
        bits = result.view("uint32")
        nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return interpreter.TensorHandle(nearest_even.astype("uint16"), tl.bfloat16)

    # The interpreter searches and patches all of the language at each call, and then undoes it.
    # Nothing is ever compiled here, so the patches can stay.
    def patch_once(patch: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        if (module := args[0].__module__) not in patched_modules:
            patch(*args, **kwargs)
            patched_modules.add(module)
        return interpreter._LangPatchScope()

    patched_modules: set[str] = set()
    wrapt.wrap_function_wrapper(interpreter, "_patch_lang", patch_once)
    wrapt.wrap_function_wrapper(interpreter, "InterpreterBuilder.binary_op", widen_bfloat16)
    wrapt.wrap_function_wrapper(interpreter, "InterpreterBuilder.binary_op", label_comparisons)
    wrapt.wrap_function_wrapper(interpreter, "GridExecutor.__call__", _launch)


def install() -> None:
    """Adapt Triton once something imports it."""
    os.environ["TRITON_INTERPRET"] = "1"
    wrapt.register_post_import_hook(_adapt, "triton")
