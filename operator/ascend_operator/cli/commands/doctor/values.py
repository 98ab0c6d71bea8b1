"""The Helm values that fit a cluster: its scheduler, and a pool for each kind of node."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

from ascend_operator.api.base import Object
from ascend_operator.api.site import Pool, Scheduler, Site
from ascend_operator.api.spec import Accelerator
from ascend_operator.cli.commands.doctor.nodes import MEMORY_LABEL, NpuNode, Problem, some
from ascend_operator.cli.commands.doctor.survey import Survey
from ascend_operator.facts import pools, selectors
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.pools import CHIP_NAME_LABEL, SUPERPOD_LABEL
from ascend_operator.facts.volcano import POLICIES
from ascend_operator.render.engine_pod import SHARED_MEMORY_GI_PER_DEVICE
from ascend_runtime import contract

# For kinds of node that no other label tells apart.
_POOL_LABEL = f"{contract.GROUP}/pool"
_TELLING_LABELS = (_POOL_LABEL, "accelerator-type", CHIP_NAME_LABEL, MEMORY_LABEL, "servertype")
# Where the chip's default does not fit, by chip and devices on a node.
_POLICIES = {
    ("A2", 16): "chip8-node16",
    ("A3", 8): "chip2-node8",
    ("A5", 8): "chip8-node8",
    ("A5", 16): "chip1-node16",
}
# Of a node's CPU and memory, what is left to the other pods on it.
_HEADROOM = 0.1


def scheduler(survey: Survey) -> Scheduler:
    """Volcano where the device plugin needs it. Where that is unseen, go by Volcano itself."""
    if survey.plugins is None:
        return "volcano" if survey.has_pod_groups else "default"
    return "volcano" if any(plugin.volcano_type for plugin in survey.plugins) else "default"


def _kinds(nodes: list[NpuNode]) -> Iterator[tuple[str, Accelerator, list[NpuNode]]]:
    """Group alike nodes. A chip's most common kind becomes its default pool."""
    groups = defaultdict(list)
    for node in nodes:
        if node.chip:
            memory = node.memory_gi or CHIPS[node.chip].device_memory_gi
            groups[node.chip, node.resource, node.devices, memory].append(node)
    seen = Counter[str]()
    for (chip, *_), members in sorted(groups.items(), key=lambda kind: (-len(kind[1]), kind[0])):
        seen[chip] += 1
        yield chip.lower() + (f"-{seen[chip]}" if seen[chip] > 1 else ""), chip, members


def _selector(members: list[NpuNode], others: list[NpuNode]) -> Object | None:
    """Find the fewest labels that all members have, with values that rule out all others."""
    values = {
        label: sorted({node.labels[label] for node in members})
        for label in _TELLING_LABELS
        if all(label in node.labels for node in members)
    }
    for count in range(1, len(values) + 1):
        for labels in combinations(values, count):
            selector = {k: values[k] if len(values[k]) > 1 else values[k][0] for k in labels}
            if not any(selectors.matches(selector, node.labels) for node in others):
                return selector
    return None


def _sizes(chip: Accelerator, members: list[NpuNode]) -> Object:
    """Return the settings in which these nodes differ from the chip's defaults."""
    first, row, usual = members[0], CHIPS[chip], Pool(accelerator=chip)
    cpu, memory = (
        min(node.offers(resource) for node in members) * (1 - _HEADROOM) / first.devices
        for resource in ("cpu", "memory")
    )
    memory_gi = max(1, math.floor(memory / 2**30) - SHARED_MEMORY_GI_PER_DEVICE)
    settings = (
        ("resourceName", first.resource, row.resource_name),
        ("devicesPerNode", first.devices, row.devices_per_node),
        ("deviceMemoryGi", first.memory_gi or row.device_memory_gi, row.device_memory_gi),
        ("cpuPerDevice", min(max(0.1, round(cpu, 1)), usual.cpu_per_device), usual.cpu_per_device),
        (
            "memoryGiPerDevice",
            min(memory_gi, usual.memory_gi_per_device),
            usual.memory_gi_per_device,
        ),
    )
    return {name: value for name, value, default in settings if value != default}


def _tolerations(members: list[NpuNode]) -> list[Object]:
    """Tolerate what the admin put on all of these nodes, and nothing that Kubernetes did."""
    first, *rest = (
        {
            (taint["key"], taint["effect"])
            for taint in node.raw["spec"].get("taints", ())
            if "kubernetes.io/" not in taint["key"] and taint["effect"] != "PreferNoSchedule"
        }
        for node in members
    )
    shared = sorted(first.intersection(*rest))
    return [{"key": key, "operator": "Exists", "effect": effect} for key, effect in shared]


class Proposal:
    """Works out `values`, and the `problems` that keep them from being complete."""

    def __init__(self, survey: Survey, nodes: list[NpuNode]) -> None:
        self._scheduler, self._nodes = scheduler(survey), nodes
        self.problems: list[Problem] = []
        self.members = {name: members for name, _, members in _kinds(nodes)}
        found = {name: self._pool(name, chip, members) for name, chip, members in _kinds(nodes)}
        for name, members in self.members.items():
            if self._scheduler == "volcano" and "topologyKey" in found[name]:
                found |= self._superpod_pool(name, found[name], members)
        self.values: Object = {"scheduler": self._scheduler, "pools": dict(sorted(found.items()))}

    def _pool(self, name: str, chip: Accelerator, members: list[NpuNode]) -> Object:
        pool: Object = {"accelerator": chip, **self._nodes_of(name, chip, members)}
        pool |= _sizes(chip, members)
        if tolerations := _tolerations(members):
            pool["tolerations"] = tolerations
        if self._scheduler == "volcano" and (policy := _POLICIES.get((chip, members[0].devices))):
            pool["policy"] = policy
            if CHIPS[chip].needs_policy:
                message = f"No label says how the devices of pool {name} are linked."
                fix = f"Check that {policy} is MindCluster's policy for these servers."
                self.problems.append(Problem("policy", "warning", message, fix))
        if CHIPS[chip].experts_share_superpod:
            pool |= self._superpods(name, members)
        return pool

    def _nodes_of(self, name: str, chip: Accelerator, members: list[NpuNode]) -> Object:
        own = {node.name for node in members}
        others = [n for n in self._nodes if n.name not in own and n.resource == members[0].resource]
        default = pools.named(chip.lower(), chip, Site())
        assert default is not None
        if {node.name for node in (*members, *others) if default.selects(node.labels)} == own:
            return {}
        if selector := _selector(members, others):
            return {"nodeSelector": selector}
        if not others:
            # The resource alone keeps pods to these nodes.
            return {"nodeSelector": {}}
        self.problems.append(
            Problem(
                "labels",
                "error",
                f"No label tells the nodes of pool {name} from other NPU nodes.",
                f"Run: kubectl label node {' '.join(sorted(own))} {_POOL_LABEL}={name}",
            )
        )
        return {"nodeSelector": {_POOL_LABEL: name}}

    def _superpod_pool(self, name: str, pool: Object, members: list[NpuNode]) -> Object:
        """Affinity follows an instance's first pod, while this policy looks for room for all."""
        policy = f"chip2-node{members[0].devices}-sp"
        if len({node.labels[SUPERPOD_LABEL] for node in members}) < 2 or policy not in POLICIES:
            return {}
        same = {key: value for key, value in pool.items() if key != "topologyKey"}
        return {f"{name}-superpod": same | {"policy": policy}}

    def _superpods(self, name: str, members: list[NpuNode]) -> Object:
        unlabelled = [node.name for node in members if SUPERPOD_LABEL not in node.labels]
        if not unlabelled:
            return {"topologyKey": SUPERPOD_LABEL}
        if len(members) > 1:
            self.problems.append(
                Problem(
                    "superpods",
                    "warning",
                    f"In pool {name}, {some(unlabelled)} name no superpod, so an expert group of "
                    "several pods may be placed across superpods, where it cannot work.",
                    f"Upgrade the device plugin to 26.0, or give each node the label "
                    f"{SUPERPOD_LABEL} with the value of its annotation superPodID.",
                )
            )
        return {}
