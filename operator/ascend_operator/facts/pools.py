"""A service's node pool, with its chip's defaults filled in."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.site import HostMount, Pool, Site
from ascend_operator.api.spec import Accelerator, ModelCache, Spec
from ascend_operator.facts import selectors
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.volcano import POLICIES, Policy

# The device plugin sets these; the superpod's since MindCluster 26.0.
CHIP_NAME_LABEL: Final = "node.kubernetes.io/npu.chip.name"
SUPERPOD_LABEL: Final = "huawei.com/topotree.superpodid"


@dataclass(frozen=True)
class NodePool:
    """The nodes that a service runs on, and how its pods are placed there."""

    name: str
    accelerator: Accelerator
    node_selector: dict[str, str | list[str]]
    # Also selects nodes. From MindCluster 26.1 on, they lack the labels that admins used to set.
    second_selector: selectors.Selector | None
    tolerations: list[Object]
    resource_name: str
    devices_per_node: int
    device_memory_gi: float
    cpu_per_device: float
    memory_gi_per_device: float
    volcano: bool
    queue: str | None
    policy: str | None
    topology_key: str | None
    host_network: bool
    interface: str | None
    host_mounts: tuple[HostMount, ...]
    # They are the chip's defaults, which describe the network between devices of different pods.
    mounts_only_for_peers: bool
    model_cache: ModelCache | None

    @property
    def node_selectors(self) -> list[selectors.Selector]:
        """The pool holds each node that meets one of these."""
        return [self.node_selector, *filter(None, [self.second_selector])]

    def selects(self, labels: Mapping[str, str]) -> bool:
        """Whether a node with these labels belongs to the pool."""
        return any(selectors.matches(selector, labels) for selector in self.node_selectors)

    def pod_sizes(self, *, alone: bool) -> Container[int]:
        """The device counts that the scheduler accepts for a pod, alone in its gang or not."""
        every = range(1, self.devices_per_node + 1)
        if not (self.volcano and CHIPS[self.accelerator].sized_by_policy):
            return every
        # The plugin treats a policy that it does not know like the first Ascend 910 servers.
        unknown = Policy((1, 2, 4, 8), (self.devices_per_node,), since=(0, 0))
        policy = POLICIES.get(self.policy or "", unknown)
        if policy.whole_nodes:
            return [self.devices_per_node]
        return [count for count in every if count in (policy.alone if alone else policy.together)]


def pool_of(spec: Spec, site: Site) -> NodePool | None:
    """Return the service's pool, or None if the spec names one that the site lacks."""
    return named(spec.pool or spec.accelerator.lower(), spec.accelerator, site)


def named(name: str, accelerator: Accelerator, site: Site) -> NodePool | None:
    """Return the site's pool of this name. The accelerator's default pool always exists."""
    pool = site.pools.get(name) or (
        Pool(accelerator=accelerator) if name == accelerator.lower() else None
    )
    if pool is None:
        return None
    chip = CHIPS[pool.accelerator]
    # Where an admin has labelled a node as another kind of server, the chip's name does not count.
    by_chip_name = {CHIP_NAME_LABEL: list(chip.chip_names), **dict.fromkeys(chip.node_selector)}
    return NodePool(
        name=name,
        accelerator=pool.accelerator,
        node_selector=chip.node_selector if pool.node_selector is None else pool.node_selector,
        second_selector=by_chip_name if pool.node_selector is None and chip.chip_names else None,
        tolerations=pool.tolerations,
        resource_name=pool.resource_name or chip.resource_name,
        devices_per_node=pool.devices_per_node or chip.devices_per_node,
        device_memory_gi=pool.device_memory_gi or chip.device_memory_gi,
        cpu_per_device=pool.cpu_per_device,
        memory_gi_per_device=pool.memory_gi_per_device,
        volcano=(pool.scheduler or site.scheduler) == "volcano",
        queue=pool.queue,
        policy=pool.policy or chip.volcano_policy,
        topology_key=pool.topology_key,
        host_network=pool.host_network,
        interface=pool.interface,
        host_mounts=chip.host_mounts if pool.host_mounts is None else tuple(pool.host_mounts),
        mounts_only_for_peers=pool.host_mounts is None,
        model_cache=pool.model_cache,
    )
