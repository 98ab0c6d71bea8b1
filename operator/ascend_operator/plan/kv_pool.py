"""How the engines that read prompts join a service's Mooncake store."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from ascend_operator.api.base import Object
from ascend_operator.api.spec import Spec
from ascend_operator.engines import images, values
from ascend_operator.facts import location
from ascend_operator.plan import names, ports, sources, weights
from ascend_operator.plan.resolved import ResolvedService

CONNECTOR: Final = "AscendStoreConnector"
_BUFFER_GI = 1
# The Ascend transport's limits on a load, in milliseconds, and their default.
_TIMEOUTS, _DEFAULT_TIMEOUT = ("ASCEND_CONNECT_TIMEOUT", "ASCEND_TRANSFER_TIMEOUT"), 10_000
_LEASE_MARGIN = 1000
# Stored engines of this version of our image call the Service that leads to any master.
_FIRST_VERSION = "0.1.0"


def role_in(spec: Spec) -> str | None:
    """The role that holds the pool and reads from it, if there is a pool."""
    return spec.prompt_role if spec.kv_pool else None


def host_memory_gi(spec: Spec, role: str) -> int:
    """What the pool takes of the host's memory, for each device of a role."""
    if spec.kv_pool is None or role != role_in(spec):
        return 0
    return spec.kv_pool.memory_gi_per_device + _BUFFER_GI


def lease_milliseconds(variables: Mapping[str, str]) -> int:
    """The store discards a load that outlasts its lease, so the lease outlasts any load."""
    limits = (values.as_integer(variables.get(name)) or _DEFAULT_TIMEOUT for name in _TIMEOUTS)
    return sum(limits) + _LEASE_MARGIN


def build_of(image: str) -> str | None:
    """Names an image's Mooncake, for engines that call only a master of the same."""
    return None if images.version_of(image) == _FIRST_VERSION else names.digest(image, 6)


def master_service(service: str, build: str | None) -> str:
    """The Service that leads to the master, and only while it is of this build."""
    return names.child(service, f"kv-pool-{build}") if build else names.kv_pool(service)


def store_config(service: ResolvedService) -> dict[str, Any]:
    """The content of mooncake.json."""
    assert service.spec.kv_pool is not None
    master = master_service(service.name, build_of(service.image))
    return {
        "metadata_server": "P2PHANDSHAKE",
        "protocol": "ascend",
        "master_server_address": f"{master}:{ports.KV_POOL}",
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


def changeable_weights(service: ResolvedService) -> list[str]:
    """The folders that no commit pins, whose content the launcher adds to the seed."""
    unpinned = (s for s in sources.every(service.spec) if not weights.commit(service, s))
    paths = (weights.path(service, source) for source in unpinned)
    return [path for path in paths if path.startswith("/")]


def changeable_stored_weights(model: Object, cached_uris: Iterable[str]) -> list[str]:
    """The same for a role that 0.1.0 stored, from its identity and its model cache's entries."""
    on_volumes = [s.path for s in sources.in_identity(model) if not s.location.on_hub]
    branches = (each for each in map(location.parse, cached_uris) if each and not each.is_pinned)
    return on_volumes + [f"{weights.CACHE_MOUNT_POINT}/{each.cache_folder}" for each in branches]
