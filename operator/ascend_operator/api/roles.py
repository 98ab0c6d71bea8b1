"""The roles of a service's engines. What sets one apart from the others is in its row."""

from dataclasses import dataclass
from typing import Final


@dataclass(frozen=True)
class RolePorts:
    """Each role has its own, so pods of different roles can share a node's network."""

    # One for each engine process of a pod, counting up.
    http: int
    # The launcher's, for the pod's probes.
    health: int
    # vLLM counts up from this for each group that FFN ranks form.
    data_parallel: int
    master: int
    # One for each device of an instance, and for MooncakeConnectorV2 one more for each rank.
    kv: int = 0


@dataclass(frozen=True)
class RoleKind:
    # The role in whose instances its pods run, and whose replicas, graphMode and maxLength hold.
    leader: str
    # Whether it is a vLLM server, which takes requests, holds a KV cache and samples tokens.
    serves: bool
    # Its side of a KV transfer, in vLLM's word.
    kv_role: str | None
    # Whether its ranks use the FFN connector, in a service that has one.
    uses_ffn_connector: bool
    ports: RolePorts


# Each name is also a field of the spec.
ROLES: Final = {
    "prefill": RoleKind(
        leader="prefill",
        serves=True,
        kv_role="kv_producer",
        uses_ffn_connector=False,
        ports=RolePorts(http=8100, health=8199, data_parallel=7100, master=7150, kv=12000),
    ),
    "decode": RoleKind(
        leader="decode",
        serves=True,
        kv_role="kv_consumer",
        uses_ffn_connector=True,
        ports=RolePorts(http=8200, health=8299, data_parallel=7200, master=7250, kv=17100),
    ),
    "ffn": RoleKind(
        leader="decode",
        serves=False,
        kv_role=None,
        uses_ffn_connector=True,
        ports=RolePorts(http=8300, health=8399, data_parallel=7300, master=7350),
    ),
}

# The roles that have instances and a count, each with the roles whose pods make up an instance.
INSTANCE_ROLES: Final = {
    leader: tuple(name for name, kind in ROLES.items() if kind.leader == leader)
    for leader, own in ROLES.items()
    if own.leader == leader
}
