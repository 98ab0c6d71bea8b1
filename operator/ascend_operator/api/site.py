"""What differs between clusters. The chart writes it from its values."""

from typing import Annotated, Literal, get_args

from pydantic import Field

from ascend_operator.api.base import Model, Object
from ascend_operator.api.spec import Accelerator, ModelCache
from ascend_runtime import pins

_RUNTIME_IMAGES: dict[Accelerator, str] = {
    chip: f"ascend-runtime:{pins.VERSION}-{chip.lower()}" for chip in get_args(Accelerator)
}

Scheduler = Literal["default", "volcano"]
AddressRange = Annotated[str, Field(pattern=r"^[0-9]{1,3}(\.[0-9]{1,3}){3}/[0-9]{1,2}$")]


class HostMount(Model):
    """A file or folder of the node that engine pods need."""

    path: str
    """Mounted read-only, at the same path."""
    type: Literal["File", "Directory"]
    """The hostPath type."""


class Pool(Model):
    """A kind of node. What is left out takes the accelerator's default."""

    accelerator: Accelerator
    """The chip of its nodes."""
    node_selector: dict[str, str | list[str]] | None = None
    """Labels of its nodes; a list allows any of its values."""
    tolerations: list[Object] = Field(default_factory=list)
    """Tolerations for the pods that run there."""
    resource_name: str | None = None
    """The device plugin's resource."""
    devices_per_node: int | None = Field(default=None, ge=1, le=64)
    """The most devices that one pod can have."""
    device_memory_gi: float | None = Field(default=None, gt=0)
    """The memory of one device, in GiB."""
    cpu_per_device: float = Field(default=4, gt=0)
    """CPU requested for each device."""
    memory_gi_per_device: float = Field(default=16, gt=0)
    """Host memory requested for each device, in GiB."""
    scheduler: Scheduler | None = None
    """volcano places each instance as a gang. Default: the chart's scheduler."""
    queue: str | None = None
    """The Volcano queue."""
    policy: str | None = None
    """The Ascend plugin's huawei.com/schedule_policy, under Volcano."""
    topology_key: str | None = Field(default=None, min_length=1)
    """A node label, such as huawei.com/topotree.superpodid. The pods of one instance are placed
    on nodes that have the same value."""
    host_network: bool = False
    """Run engine pods on the node's network."""
    node_addresses: list[AddressRange] = Field(default_factory=list)
    """With hostNetwork: the ranges, such as 10.0.0.0/24, from which draining pods reach the
    routers' admin port. Default: any address."""
    interface: str | None = None
    """The interface for HCCL and Gloo. Default: the one that has the pod's address."""
    host_mounts: list[HostMount] | None = None
    """Files of the node that every engine pod needs."""
    model_cache: ModelCache | None = None
    """The default of spec.model.cache. Running instances take a change at their next rollout."""


class CaBundle(Model):
    """Certificate authorities in PEM form, in a ConfigMap of each service's namespace."""

    config_map: str = ""
    key: str = "ca.crt"


class Site(Model):
    """The Helm values that decide how services are validated and rendered."""

    operator_image: str = f"ascend-operator:{pins.VERSION}"
    runtime_images: dict[Accelerator, str] = Field(default_factory=_RUNTIME_IMAGES.copy)
    image_pull_secrets: list[str] = Field(default_factory=list)
    hugging_face_endpoint: str | None = None
    model_scope_endpoint: str | None = None
    hub_ca_bundle: CaBundle = Field(default_factory=CaBundle)
    scheduler: Scheduler = "default"
    # A pool named after an accelerator in lower case is that accelerator's default.
    pools: dict[str, Pool] = Field(default_factory=dict)
    network_policy: bool = True
    operator_namespace: str = "ascend-system"
    # Further NetworkPolicy peers that may reach engine pods, such as Prometheus.
    engine_peers: list[Object] = Field(default_factory=list)

    def host_network_ingress(self, pool_name: str, port: int) -> list[Object]:
        """Return the NetworkPolicy rules that let this pool's engine pods reach a port.

        Most network plugins match a pod on the node's network to no pod selector.
        """
        pool = self.pools.get(pool_name)
        if pool is None or not pool.host_network:
            return []
        peers = [{"ipBlock": {"cidr": addresses}} for addresses in pool.node_addresses]
        return [{"ports": [{"port": port}], **({"from": peers} if peers else {})}]
