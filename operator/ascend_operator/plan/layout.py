"""How one instance of a role is laid over pods."""

from dataclasses import dataclass

from ascend_operator.api.roles import INSTANCE_ROLES, ROLES
from ascend_operator.api.spec import Parallelism, Spec
from ascend_operator.engines.connectors import kv_connector
from ascend_operator.facts.pools import NodePool
from ascend_operator.plan import ports
from ascend_runtime import contract


@dataclass(frozen=True)
class Member:
    """One pod."""

    role: str
    number: int
    devices: int
    # The data-parallel ranks that it runs, whole or in part.
    ranks: range
    pods_per_rank: int

    @property
    def follower(self) -> bool:
        """It lends its devices to a rank that another pod leads, and serves no HTTP."""
        return self.number % self.pods_per_rank != 0

    @property
    def request_ports(self) -> list[int]:
        if self.follower or not ROLES[self.role].serves:
            return []
        return [ports.BY_ROLE[self.role].http + index for index in range(len(self.ranks))]


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _pod_size(parallelism: Parallelism, pool: NodePool, *, shares_gang: bool) -> int:
    """The largest equal pods that fit a node, preferring a size that the scheduler accepts."""
    width = parallelism.devices_per_rank
    if width <= pool.devices_per_node:
        candidates = [width * ranks for ranks in _divisors(parallelism.data)]
    else:
        candidates = _divisors(width)
    fitting = [size for size in candidates if size <= pool.devices_per_node]
    accepted = [
        size
        for size in fitting
        if size in pool.pod_sizes(alone=size == parallelism.devices and not shares_gang)
    ]
    return max(accepted or fitting)


def members(spec: Spec, role: str, pool: NodePool) -> list[Member]:
    """The pods of one role in one instance."""
    parallelism = spec.engines()[role].parallelism
    size = _pod_size(parallelism, pool, shares_gang=spec.uses_ffn_connector(role))
    width = parallelism.devices_per_rank
    ranks_per_pod, pods_per_rank = max(1, size // width), max(1, width // size)
    return [
        Member(role, number, size, range(first, first + ranks_per_pod), pods_per_rank)
        for number in range(parallelism.devices // size)
        for first in [number * size // width]
    ]


def instance(spec: Spec, role: str, pool: NodePool) -> list[Member]:
    """All pods of one prefill or decode instance."""
    present = [name for name in INSTANCE_ROLES[role] if name in spec.engines()]
    return [member for name in present for member in members(spec, name, pool)]


def listening_ports(spec: Spec, member: Member) -> dict[str, list[int]]:
    """The fixed ports that a pod binds, by use."""
    own = ports.BY_ROLE[member.role]
    parallelism = spec.engines()[member.role].parallelism
    width = parallelism.devices_per_rank
    devices = range(member.number * member.devices, (member.number + 1) * member.devices)
    led_ranks = range(0) if member.follower else member.ranks
    used = {"http": [own.http + index for index in range(len(led_ranks))], "health": [own.health]}
    if member.number == 0 and parallelism.data > 1:
        used["data-parallel"] = [own.data_parallel]
    if member.number == 0 and member.pods_per_rank > 1:
        used["master"] = [own.master]
    if member.role == "ffn":
        used["afd"] = list(
            range(ports.AFD, ports.AFD + member.devices * contract.AFD_PORTS_PER_RANK)
        )
        return used
    if member.role == "decode" and spec.ffn:
        used["afd-metrics"] = [ports.AFD_METRICS + index for index in range(member.devices)]
    connector = kv_connector(spec.kv_connector)
    if connector.both_roles_listen:
        schedulers = [parallelism.devices + rank for rank in led_ranks]
        used["kv"] = [own.kv + offset for offset in (*devices, *schedulers)]
    elif spec.kv_connector and member.role == "prefill":
        used["kv"] = [own.kv + device for device in devices]
    elif connector.through_host:
        used["kv"] = [ports.D2H_WORKERS + device for device in devices]
        used["kv"] += [ports.D2H_SCHEDULERS + rank * width for rank in led_ranks]
    return used
