"""The emulated NPU: a stand-in `torch_npu` that computes on the CPU.

No installed distribution registers it. A sandbox node mounts a driver folder
whose `torch.backends` entry point calls `activate`, so it reaches every process
of a pod that holds a device and can never shadow the real package elsewhere.
"""

import functools


@functools.cache
def activate() -> None:
    """Install the emulator in this process. Runs at the end of `import torch`."""
    from ascend_sandbox.npu import (
        compilation,
        device,
        garbage,
        graphs,
        hccl,
        modules,
        operators,
        profiler,
        substitutions,
        tensors,
        triton_interpreter,
    )

    garbage.install()
    torch_npu = modules.install()
    device.install()
    graphs.install()
    tensors.install()
    hccl.install()
    profiler.install()
    operators.install(torch_npu)
    triton_interpreter.install()
    compilation.install()
    substitutions.install()
