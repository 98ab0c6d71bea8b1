"""The `hccl` back end of torch.distributed, carried by Gloo."""

from typing import Any

import torch.distributed as dist

from ascend_sandbox.npu.modules import provide


class ProcessGroupHCCL:
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, Any] = {}


def install() -> None:
    dist.Backend.register_backend(
        "hccl",
        lambda store, rank, size, timeout: dist.ProcessGroupGloo(store, rank, size, timeout),
        devices=["cpu", "npu"],
    )
    dist.is_hccl_available = lambda: True
    dist.ProcessGroupGloo.get_hccl_comm_name = lambda *_args, **_kwargs: "emulated"
    provide("torch_npu._C._distributed_c10d", ProcessGroupHCCL=ProcessGroupHCCL)
