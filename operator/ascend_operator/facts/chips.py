"""One row for each Ascend chip: how MindCluster presents it, and what the engine can do on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from ascend_operator.api.site import HostMount
from ascend_operator.api.spec import Accelerator

# Mooncake needs this, and the Ascend container runtime does not mount it.
_HCCN = HostMount(path="/etc/hccn.conf", type="File")
A5_LINK_FOLDER: Final = "/etc/hixlep"


@dataclass(frozen=True)
class Mc2:
    """When vllm-ascend dispatches to experts by MC2 on a chip, and what that kernel takes."""

    fewest_ranks: int = 2
    most_local_experts: int | None = None
    # On one rank, in one step.
    most_rows: int = 512
    # It sends rows by RDMA, where the others write them into their peers' windows.
    over_roce: bool = False


@dataclass(frozen=True)
class Abilities:
    """What vllm-ascend and our plugin can do on a chip. The defaults are what most chips have."""

    kv_transfer: bool = True
    # It runs upstream's standard worker, which ours extend to split attention from the FFN.
    ffn_role: bool = True
    # Its devices can write into each other's HCCL windows.
    shared_windows: bool = False
    # Our AscendC sampler is built for it.
    sampler_kernel: bool = False
    latent_attention: bool = True
    bfloat16: bool = True
    # It computes in fp8 and in the MXFP formats.
    fp8: bool = False
    # Which of vllm-ascend's sets of quantisation schemes it uses.
    quantization_backend: str = "standard"
    # The values of mc2_comm_alg that not every chip has.
    mc2_algorithms: tuple[str, ...] = ()
    mc2: Mc2 | None = Mc2()
    # Model runner V2 has more than tensor parallelism and multi-token prediction.
    whole_runner_v2: bool = True
    # The CPU binder divides all of a node's CPUs among the devices that one container sees.
    binds_cpus_by_slice: bool = False
    # The node's folder that describes the links that KV travels on.
    link_folder: str | None = None


@dataclass(frozen=True)
class Chip:
    """A kind of NPU. A pool in the Helm values can override what describes its nodes."""

    resource_name: str
    devices_per_node: int
    device_memory_gi: float
    node_selector: dict[str, str | list[str]]
    host_mounts: tuple[HostMount, ...]
    volcano_policy: str | None
    ring_controller: str
    # The words by which an image's tag names it.
    image_words: tuple[str, ...]
    can: Abilities
    # Its values of the device plugin's label node.kubernetes.io/npu.chip.name.
    chip_names: tuple[str, ...] = ()
    # An expert-parallel group works only within one superpod.
    experts_share_superpod: bool = False
    # Upstream's guide has a KV pool's transfers take RoCE within a server too.
    pools_over_roce: bool = False
    # Devices of different servers have only RoCE between them.
    servers_talk_roce: bool = False
    # MindCluster's Volcano plugin limits the device counts of its pods, by a policy.
    sized_by_policy: bool = True
    # That plugin places no pod of it that names no policy.
    needs_policy: bool = False


CHIPS: Final[dict[Accelerator, Chip]] = {
    # A2 and A3 share a resource name, so only a label tells their nodes apart.
    "A2": Chip(
        "huawei.com/Ascend910",
        8,
        64,
        {"accelerator-type": "module-910b-8"},
        (_HCCN,),
        "chip8-node8",
        "ascend-910b",
        image_words=("a2", "910b"),
        chip_names=("910B1", "910B2", "910B3", "910B4", "910B4-1"),
        pools_over_roce=True,
        servers_talk_roce=True,
        can=Abilities(
            sampler_kernel=True,
            mc2_algorithms=("hierarchy",),
            mc2=Mc2(fewest_ranks=16, most_local_experts=24, most_rows=256, over_roce=True),
        ),
    ),
    "A3": Chip(
        "huawei.com/Ascend910",
        16,
        64,
        {"accelerator-type": ["module-a3-16", "module-a3-16-super-pod"]},
        (_HCCN,),
        "chip2-node16",
        "ascend-910b",
        image_words=("a3",),
        chip_names=("Ascend910",),
        experts_share_superpod=True,
        can=Abilities(
            shared_windows=True,
            sampler_kernel=True,
            mc2_algorithms=("hierarchy", "fullmesh_v2"),
            binds_cpus_by_slice=True,
        ),
    ),
    "A5": Chip(
        "huawei.com/npu",
        8,
        96,
        {"accelerator": "huawei-npu"},
        (_HCCN, HostMount(path=A5_LINK_FOLDER, type="Directory")),
        None,
        "ascend-npu",
        image_words=("a5",),
        needs_policy=True,
        can=Abilities(fp8=True, link_folder=A5_LINK_FOLDER),
    ),
    "310P": Chip(
        "huawei.com/Ascend310P",
        8,
        48,
        {"accelerator": "huawei-Ascend310P"},
        (),
        None,
        "ascend-310P",
        image_words=("310p",),
        sized_by_policy=False,
        can=Abilities(
            kv_transfer=False,
            ffn_role=False,
            mc2=None,
            latent_attention=False,
            bfloat16=False,
            quantization_backend="310p",
            whole_runner_v2=False,
        ),
    ),
}


def can(accelerator: Accelerator) -> Abilities:
    """What works on this chip."""
    return CHIPS[accelerator].can


def those_with(ability: Callable[[Abilities], object]) -> list[Accelerator]:
    """The chips that have an ability, for a message that names them."""
    return [name for name, chip in CHIPS.items() if ability(chip.can)]
