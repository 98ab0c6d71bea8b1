"""What differs between clusters. The chart writes it from its values."""

from typing import Literal, get_args

from pydantic import Field

from ascend_operator.api.base import Model, Object
from ascend_operator.api.spec import Accelerator

_RUNTIME_IMAGES: dict[Accelerator, str] = {
    chip: f"ascend-runtime:0.1.0-{chip.lower()}" for chip in get_args(Accelerator)
}


class HostMount(Model):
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
    scheduler: Literal["default", "volcano"] = "default"
    """volcano places each instance as a gang."""
    queue: str | None = None
    """The Volcano queue."""
    policy: str | None = None
    """The Ascend plugin's huawei.com/schedule_policy, under Volcano."""
    host_network: bool = False
    """Run engine pods on the node's network."""
    interface: str | None = None
    """The interface for HCCL and Gloo. Default: the one that has the pod's address."""
    host_mounts: list[HostMount] | None = None
    """Files of the node that every engine pod needs."""


class Site(Model):
    operator_image: str = "ascend-operator:0.1.0"
    runtime_images: dict[Accelerator, str] = Field(default_factory=_RUNTIME_IMAGES.copy)
    image_pull_secrets: list[str] = Field(default_factory=list)
    hugging_face_endpoint: str | None = None
    model_scope_endpoint: str | None = None
    # A pool named after an accelerator in lower case is that accelerator's default.
    pools: dict[str, Pool] = Field(default_factory=dict)
    network_policy: bool = True
    # Further NetworkPolicy peers that may reach engine pods, such as Prometheus.
    engine_peers: list[Object] = Field(default_factory=list)
