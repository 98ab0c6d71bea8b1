"""An HCCL group of processes from different vLLM worlds, through torch's private helper.

Holds for: torch 2.10 to 2.13, with vllm-ascend 0.30.0rc2.
Why: `new_group` takes only ranks of the default world, and Ascend's platform lacks
vLLM's hook for stateless device groups.
Remove when: `NPUPlatform` implements `stateless_init_device_torch_dist_pg`.
"""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


def join(name: str, store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    group, _ = distributed_c10d._new_process_group_helper(
        size, rank, [], "hccl", dist.PrefixStore(name, store), name, timeout=timeout
    )
    distributed_c10d._world.pg_group_ranks[group] = {member: member for member in range(size)}
    return group


def leave(group: Any) -> None:
    dist.destroy_process_group(group)
