"""The scheduling policies of MindCluster's plugin for Volcano, and the pods that each accepts."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Final

_MULTILEVEL = "multilevel"


@dataclass(frozen=True)
class Policy:
    """The device counts that one value of `huawei.com/schedule_policy` accepts for a pod."""

    alone: Container[int]
    # In a gang of several pods.
    together: Container[int]
    # The first MindCluster release that knows it.
    since: tuple[int, int]
    # It gives a pod only a node whose free devices are all that the pod asks for.
    whole_nodes: bool = False


def _any_of(sizes: Container[int], since: tuple[int, int]) -> Policy:
    return Policy(sizes, sizes, since)


def _up_to(count: int) -> range:
    return range(1, count + 1)


def _pairs(count: int) -> tuple[int, ...]:
    return tuple(range(2, count + 1, 2))


POLICIES: Final = {
    "chip1-node2": _any_of(_up_to(2), (7, 3)),
    "chip1-node8": _any_of(_up_to(8), (26, 0)),
    "chip1-node16": _any_of(_up_to(16), (26, 0)),
    "chip2-node8": Policy((1, *_pairs(8)), _pairs(8), (26, 0)),
    "chip2-node8-sp": Policy((1, *_pairs(8)), (8,), (26, 0)),
    "chip2-node16": Policy((1, *_pairs(16)), _pairs(16), (7, 3)),
    "chip2-node16-sp": Policy((1, *_pairs(16)), (16,), (7, 3)),
    "chip4-node4": _any_of((1, 2, 4), (7, 3)),
    "chip4-node8": _any_of(_up_to(8), (7, 3)),
    "chip4-node16": _any_of(_up_to(16), (26, 0)),
    "chip8-node8": _any_of(_up_to(8), (7, 3)),
    "chip8-node8-sp": Policy(_up_to(8), (8,), (26, 0)),
    "chip8-node8-ra64-sp": Policy(_up_to(8), (8,), (26, 0)),
    "chip8-node16": _any_of((*_up_to(8), *_pairs(16)), (7, 3)),
    _MULTILEVEL: Policy((), (), (26, 0), whole_nodes=True),
}


def keeps_in_one_superpod(policy: str | None) -> bool:
    """Whether the plugin places all of a gang's `sp-block` devices in one superpod."""
    return policy is not None and policy.endswith("-sp")


def annotations(policy: str, pod_sizes: list[int]) -> dict[str, str]:
    """What the plugin needs to know of a gang with pods of these device counts."""
    found = {"huawei.com/schedule_policy": policy}
    if keeps_in_one_superpod(policy):
        found["sp-block"] = str(sum(pod_sizes))
    if policy == _MULTILEVEL:
        # All its nodes lie in one group of the network's lowest level.
        found["huawei.com/affinity-config"] = f"level1={len(pod_sizes)}"
    return found
