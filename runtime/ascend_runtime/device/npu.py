"""The devices of this process: their SoC, count and memory, and binding to one."""

import platform

import torch
import torch_npu

from ascend_runtime.device import chips
from ascend_runtime.device.description import Description, release


class DeviceError(RuntimeError):
    """A process cannot have the device that it asked for."""


def count() -> int:
    """Return how many NPUs this process sees."""
    return int(torch_npu.npu.device_count())


def bind(local_rank: int) -> torch.device:
    """Local ranks number the visible devices from 0, whichever ones of the node those are."""
    if not 0 <= local_rank < count():
        raise DeviceError(f"Local rank {local_rank} has no NPU: this process sees {count()}.")
    torch_npu.npu.set_device(local_rank)
    return torch.device("npu", local_rank)


def chip() -> str | None:
    """Return the accelerator's name, or None for a SoC that we do not know."""
    return chips.of_code(torch_npu.npu.get_soc_version())


def _versions() -> dict[str, str | None]:
    return {
        "vLLM": release("vllm"),
        "vllm-ascend": release("vllm-ascend"),
        "torch": str(torch.__version__),
        "torch-npu": torch_npu.__version__,
        "CANN": getattr(torch.version, "cann", None),
        "triton-ascend": release("triton-ascend"),
        "Mooncake": release("mooncake-transfer-engine-npu"),
        "Python": platform.python_version(),
    }


def describe() -> Description:
    """Describe the visible devices. This binds the process to the first."""
    if not count():
        return Description("", None, 0, [], _versions())
    bind(0)
    devices = [torch_npu.npu.get_device_properties(index) for index in range(count())]
    memory = [device.total_memory for device in devices]
    return Description(devices[0].name, chip(), len(devices), memory, _versions())
