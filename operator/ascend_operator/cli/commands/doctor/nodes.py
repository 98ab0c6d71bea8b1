"""What `aisctl doctor` makes of each node: its chip, its devices and its memory."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final, Literal

from ascend_operator.api.base import Object
from ascend_operator.api.quantity import amount
from ascend_operator.api.spec import Accelerator
from ascend_operator.facts.pools import CHIP_NAME_LABEL

MEMORY_LABEL: Final = "mind-cluster/npu-chip-memory"
# Whole devices only: a virtual one has a further part, as in huawei.com/Ascend910-2c.
_RESOURCE = re.compile(r"huawei\.com/(ascend-?\d+\w*|npu)", re.IGNORECASE)
# A label's value, or else the resource's name, that gives the chip away. The first match counts.
_SIGNS: tuple[tuple[str, str, Accelerator], ...] = (
    ("accelerator-type", r".*-a3-.*", "A3"),
    ("accelerator-type", r".*-910b-.*", "A2"),
    (CHIP_NAME_LABEL, r"910B\d.*|A2G\d.*", "A2"),
    (CHIP_NAME_LABEL, r"Ascend910|.*910_93.*", "A3"),
    (CHIP_NAME_LABEL, r".*950.*", "A5"),
    (CHIP_NAME_LABEL, r"310P.*", "310P"),
    ("servertype", r"Ascend910A3-.*", "A3"),
    ("servertype", r"Ascend910B-.*", "A2"),
    ("resource", r"huawei\.com/npu", "A5"),
    ("resource", r"huawei\.com/Ascend310P", "310P"),
)
_NAMES_SHOWN = 5


@dataclass(frozen=True)
class Problem:
    """Something that stops services (an error), or may (a warning)."""

    check: str
    severity: Literal["error", "warning"]
    message: str
    fix: str


@dataclass(frozen=True)
class NpuNode:
    """A node that offers Ascend devices."""

    name: str
    labels: dict[str, str]
    resource: str
    devices: int
    allocatable: int
    # None for a chip that is not supported, or that no label names.
    chip: Accelerator | None
    memory_gi: int | None
    raw: Object

    def offers(self, resource: str) -> float:
        """Return the node's allocatable amount of a resource."""
        return amount(self.raw["status"].get("allocatable", {}).get(resource, 0)) or 0


def _npu_node(node: Object) -> NpuNode | None:
    status, labels = node.get("status", {}), node["metadata"].get("labels", {})
    counts = {
        name: int(amount(count) or 0)
        for name, count in status.get("capacity", {}).items()
        if _RESOURCE.fullmatch(name)
    }
    if not any(counts.values()):
        return None
    resource = max(counts, key=counts.__getitem__)
    signs = {**labels, "resource": resource}
    chips = (chip for key, pattern, chip in _SIGNS if re.fullmatch(pattern, signs.get(key, "")))
    memory = re.fullmatch(r"([1-9]\d*)G", labels.get(MEMORY_LABEL, ""))
    return NpuNode(
        name=node["metadata"]["name"],
        labels=labels,
        resource=resource,
        devices=counts[resource],
        allocatable=int(amount(status.get("allocatable", {}).get(resource, 0)) or 0),
        chip=next(chips, None),
        memory_gi=int(memory[1]) if memory else None,
        raw=node,
    )


def npu_nodes(nodes: Iterable[Object]) -> list[NpuNode]:
    """Pick the nodes whose capacity has Ascend devices."""
    return [found for node in nodes if (found := _npu_node(node))]


def some(names: Iterable[str]) -> str:
    """Name the first few of what may be hundreds of nodes."""
    every = list(names)
    more = f" and {len(every) - _NAMES_SHOWN} more" if len(every) > _NAMES_SHOWN else ""
    return ", ".join(every[:_NAMES_SHOWN]) + more
