"""How the engines that read prompts join a service's Mooncake store."""

from typing import Any, Final

from ascend_operator.api.spec import Spec
from ascend_operator.plan import names, ports, weights
from ascend_operator.plan.resolved import ResolvedService

CONNECTOR: Final = "AscendStoreConnector"
# vLLM starts each chain of block hashes from this, and the store's keys end in those hashes.
SEED_VARIABLE: Final = "PYTHONHASHSEED"
_BUFFER_GI = 1


def role_in(spec: Spec) -> str | None:
    """The role that holds the pool and reads from it, if there is a pool."""
    return spec.prompt_role if spec.kv_pool else None


def host_memory_gi(spec: Spec, role: str) -> int:
    """What the pool takes of the host's memory, for each device of a role."""
    if spec.kv_pool is None or role != role_in(spec):
        return 0
    return spec.kv_pool.memory_gi_per_device + _BUFFER_GI


def store_config(service: ResolvedService) -> dict[str, Any]:
    """The content of mooncake.json."""
    assert service.spec.kv_pool is not None
    return {
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "ascend",
        "master_server_address": f"{names.kv_pool(service.name)}:{ports.KV_POOL}",
        "global_segment_size": service.spec.kv_pool.memory_gi_per_device * 2**30,
        "local_buffer_size": _BUFFER_GI * 2**30,
    }


def seed(service: ResolvedService, role: str) -> int:
    """Equal only for instances that are made alike, so that no others share an entry.

    The store's own keys hold just the last part of the model's path: no revision, data type,
    quantisation or adapter. All of the role's identity counts, since any flag or variable could
    change what a block holds.
    """
    facts = service.facts
    commits = [facts.commit, facts.draft_commit, *weights.adapter_commits(service)] if facts else []
    # Python takes a seed of 32 bits.
    return int(names.digest([service.identity.roles[role], service.image, commits], 8), 16)
