"""torch.compile runs as it does on a device, but for the parts that belong to Huawei's compiler."""

import os
from typing import Any

import wrapt

from ascend_sandbox.npu.modules import do_nothing
from ascend_sandbox.npu.notices import announce

# Dynamo stays off in an engine that compiles no model, where it would only slow the start.
_DYNAMO_OFF = "TORCHDYNAMO_DISABLE"


def allow() -> None:
    """Let this process, and those that it starts, compile."""
    os.environ[_DYNAMO_OFF] = "0"


def _skip_fusion_passes(passes: Any) -> None:
    def configure(_manager: Any, _config: Any) -> None:
        announce("The compiler's fusion passes are skipped.")

    passes.GraphFusionPassManager.configure = configure


def _replace_npugraph_ex(compiler: Any) -> None:
    """vllm-ascend's other route also functionalises the FX graph, and runs it node by node."""

    def by_aot_autograd(
        graph: Any, inputs: Any, options: Any, _engine: Any, ascend: Any, sizes: Any, *_cache: Any
    ) -> Any:
        from torch._functorch import config

        announce("npugraph_ex is replaced by AOT autograd.")
        if ascend.enable_static_kernel:
            announce("Static kernels are not compiled.")
        # That cache takes only Inductor's output.
        with config.patch(bundled_autograd_cache=False, enable_autograd_cache=False):
            return compiler.fusion_pass_compile(graph, inputs, options, sizes)

    compiler.npugraph_ex_compile = by_aot_autograd


def _skip_static_kernels(kernels: Any) -> None:
    """Without torch.compile, they are collected from an eager run before each capture."""

    def only_warm_up(forward: Any, _config: Any) -> None:
        announce("Static kernels are not compiled.")
        forward(kernels.CUDAGraphMode.NONE)

    kernels.initialize_static_kernel_runtime = kernels.release_static_kernels = do_nothing
    kernels.prepare_static_kernels = only_warm_up


def install() -> None:
    """Hook the substitutions into vllm-ascend's compiler."""
    os.environ.setdefault(_DYNAMO_OFF, "1")
    wrapt.register_post_import_hook(
        _skip_fusion_passes, "vllm_ascend.compilation.graph_fusion_pass_manager"
    )
    wrapt.register_post_import_hook(
        _replace_npugraph_ex, "vllm_ascend.compilation.compiler_interface"
    )
    wrapt.register_post_import_hook(_skip_static_kernels, "vllm_ascend.compilation.static_kernel")
