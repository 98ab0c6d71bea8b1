"""An HCCL group of processes from different vLLM worlds, through torch's private helper.

Holds for: torch 2.13, with vllm-ascend 0.35.0rc1.
Why: `new_group` takes only ranks of the default world, and Ascend's platform lacks
vLLM's hook for stateless device groups.
Remove when: `NPUPlatform` implements `stateless_init_device_torch_dist_pg`.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


def join(
    name: str,
    store: Any,
    rank: int,
    size: int,
    timeout: timedelta,
    buffer_mebibytes: int | None = None,
) -> Any:
    """Join the group of this name. `buffer_mebibytes` replaces HCCL_BUFFSIZE for it."""
    options = None
    if buffer_mebibytes is not None:
        from torch_npu._C._distributed_c10d import ProcessGroupHCCL

        options = ProcessGroupHCCL.Options()
        options.hccl_config = {"hccl_buffer_size": buffer_mebibytes}
    group, _ = distributed_c10d._new_process_group_helper(
        size, rank, [], "hccl", dist.PrefixStore(name, store), name, options, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def leave(group: Any) -> None:
    """Destroy a group that `join` made."""
    dist.destroy_process_group(group)
