"""The problems that `aisctl doctor` looks for, each with its fix."""

import re
from collections.abc import Iterator

from pydantic import ValidationError

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.cli.commands.doctor.nodes import NpuNode, Problem, some
from ascend_operator.cli.commands.doctor.survey import Survey
from ascend_operator.facts import pools, selectors
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.pools import CHIP_NAME_LABEL, NodePool
from ascend_operator.facts.volcano import POLICIES

Problems = Iterator[Problem]

OLDEST_KUBERNETES = (1, 29)
# Earlier, its plugin for Volcano does not read the policy annotation.
OLDEST_MINDCLUSTER = (7, 3)
_UPGRADE = (
    "Run helm upgrade with the values that this command prints. A service keeps the pods that "
    "it was accepted with, so run aisctl restart on those that do not start."
)


def dotted(version: tuple[int, ...]) -> str:
    """Write a version as 1.29."""
    return ".".join(map(str, version))


def _kubernetes(survey: Survey) -> Problems:
    version = tuple(map(int, re.findall(r"\d+", survey.kubernetes)[:2]))
    said = f"The cluster runs Kubernetes {survey.kubernetes}"
    if version < OLDEST_KUBERNETES:
        fix = f"Upgrade it to {dotted(OLDEST_KUBERNETES)} or later."
        yield Problem("kubernetes", "error", f"{said}, which the chart refuses.", fix)


def _device_plugin(survey: Survey, nodes: list[NpuNode]) -> Problems:
    if survey.plugins == []:
        yield Problem(
            "device-plugin",
            "warning" if nodes else "error",
            "No DaemonSet is MindCluster's device plugin, so no device faults will be reported.",
            "Install Huawei's driver, container runtime and device plugin.",
        )
    for plugin in survey.plugins or ():
        status, said = plugin.daemon_set.get("status", {}), f"The device plugin {plugin.name}"
        wanted, ready = status.get("desiredNumberScheduled", 0), status.get("numberReady", 0)
        if not wanted and len(survey.plugins or ()) == 1:
            needs = selectors.describe(plugin.daemon_set["spec"]["template"]["spec"])
            fix = f"Label the NPU nodes: it needs {needs or 'nodes without taints'}."
            yield Problem("device-plugin", "error", f"{said} runs on no node.", fix)
        elif ready < wanted:
            message = f"{said} is ready on {ready} of {wanted} nodes."
            yield Problem(
                "device-plugin", "warning" if ready else "error", message, "Read its log."
            )
        if plugin.shares_devices:
            message = f"{said} offers each device several times, so ranks would share one."
            yield Problem("device-plugin", "error", message, "Remove its -shareDevCount.")


def _volcano(survey: Survey, values: Object) -> Problems:
    either = "Install MindCluster's Volcano, or start the device plugin with -volcanoType=false."
    needs = "The device plugin gives part of a node only to pods that Volcano placed"
    if not survey.has_pod_groups:
        yield Problem("scheduler", "error", f"{needs}, and the PodGroup CRD is missing.", either)
    if survey.schedulers == []:
        yield Problem("scheduler", "error", f"{needs}, and its scheduler is missing.", either)
    for volcano in survey.schedulers or ():
        if not volcano.is_ready:
            yield Problem(
                "scheduler", "error", f"{volcano.name} has no ready pod.", "Read its log."
            )
        if volcano.has_ascend_plugin is False:
            message = f"{needs}, and {volcano.name} does not load the plugin volcano-npu."
            yield Problem("scheduler", "error", message, either)
        policies = [
            POLICIES[pool["policy"]] for pool in values["pools"].values() if "policy" in pool
        ]
        oldest = max([OLDEST_MINDCLUSTER, *(policy.since for policy in policies)])
        if volcano.release and volcano.release < oldest:
            message = (
                f"{volcano.name} is from MindCluster {dotted(volcano.release)}, which does not "
                "know the scheduling policies of these nodes."
            )
            yield Problem(
                "scheduler", "error", message, f"Upgrade it to {dotted(oldest)} or later."
            )


def _default_scheduler(nodes: list[NpuNode]) -> Problems:
    if any(node.chip == "A3" for node in nodes):
        yield Problem(
            "scheduler",
            "warning",
            "Without Volcano, kubelet may give the two devices of an A3 card to different pods.",
            "Give pods whole nodes, or install MindCluster's Volcano and set -volcanoType=true.",
        )


def _is_schedulable(node: NpuNode) -> bool:
    conditions = node.raw["status"].get("conditions", ())
    is_ready = any((c["type"], c["status"]) == ("Ready", "True") for c in conditions)
    return is_ready and not node.raw["spec"].get("unschedulable")


def _is_ipv6_first(node: NpuNode) -> bool:
    own = (
        a["address"] for a in node.raw["status"].get("addresses", ()) if a["type"] == "InternalIP"
    )
    return ":" in (node.raw["spec"].get("podCIDR") or next(own, ""))


def _nodes(survey: Survey, nodes: list[NpuNode]) -> Problems:
    offering = {node.name for node in nodes}
    silent = [
        node["metadata"]["name"]
        for node in survey.nodes
        if CHIP_NAME_LABEL in node["metadata"].get("labels", {})
        and node["metadata"]["name"] not in offering
    ]
    check_node = "Run npu-smi info on the node, and read its device plugin's log."
    if not any(node.chip and node.allocatable and _is_schedulable(node) for node in nodes):
        message = f"No ready node has an allocatable device of {', '.join(CHIPS)}."
        yield Problem("devices", "error", message, check_node)
    if silent:
        yield Problem(
            "devices", "warning", f"NPU nodes offer no devices: {some(silent)}.", check_node
        )
    if short := [
        f"{n.name} ({n.allocatable} of {n.devices})" for n in nodes if n.allocatable < n.devices
    ]:
        message = f"Not every device is allocatable, so no pod can take all of {some(short)}."
        yield Problem("devices", "warning", message, check_node)
    if closed := [node.name for node in nodes if not _is_schedulable(node)]:
        message = f"NPU nodes are cordoned or not ready: {some(closed)}."
        yield Problem("devices", "warning", message, "See kubectl describe node.")
    if unknown := [node.name for node in nodes if node.chip is None]:
        yield Problem(
            "labels",
            "warning",
            f"No label names a supported chip on {some(unknown)}, so no pool holds them.",
            "Label an A2 server accelerator-type=module-910b-8, and an A3 server "
            "accelerator-type=module-a3-16.",
        )
    if ipv6 := [node.name for node in nodes if _is_ipv6_first(node)]:
        message = f"Pods get an IPv6 address first on {some(ipv6)}, and engines listen on IPv4."
        yield Problem("network", "error", message, "Make IPv4 the cluster's first address family.")


def _namespace(namespace: Object) -> Problems:
    name, label = namespace["metadata"]["name"], "pod-security.kubernetes.io/enforce"
    if (level := namespace["metadata"].get("labels", {}).get(label)) in ("baseline", "restricted"):
        yield Problem(
            "pod-security",
            "warning",
            f"Namespace {name} enforces the level {level}, which refuses the host mounts of "
            "services with a prefill role or with several pods in an instance.",
            f"Run: kubectl label --overwrite namespace {name} {label}=privileged",
        )


def _pools(site: Site) -> list[NodePool]:
    chips = {chip.lower(): chip for chip in CHIPS} | {
        n: p.accelerator for n, p in site.pools.items()
    }
    return [pool for name, chip in chips.items() if (pool := pools.named(name, chip, site))]


def _installed(survey: Survey, nodes: list[NpuNode], name: str, settings: str) -> Problems:
    try:
        known = _pools(Site.model_validate_json(settings))
    except ValidationError:
        message = f"The settings in ConfigMap {name} are not of this release."
        yield Problem("values", "warning", message, "Use the aisctl of the installed operator.")
        return
    strict = [plugin for plugin in survey.plugins or () if plugin.volcano_type]
    pooled: set[str] = set()
    for pool in known:
        own = [n for n in nodes if n.resource == pool.resource_name and pool.selects(n.labels)]
        pooled.update(node.name for node in own)
        said = f"Pool {pool.name} of the installed operator"
        if not pool.volcano and any(p.runs_on(node.labels) for p in strict for node in own):
            message = f"{said} does not use Volcano, so a pod smaller than a node never starts."
            yield Problem("values", "error", message, _UPGRADE)
        if own and pool.volcano and not survey.has_pod_groups:
            yield Problem("values", "error", f"{said} uses Volcano, which is missing.", _UPGRADE)
        if wrong := [node.name for node in own if node.chip not in (None, pool.accelerator)]:
            message = f"{said} is for {pool.accelerator}, and holds other chips: {some(wrong)}."
            yield Problem("values", "error", message, _UPGRADE)
    if left := [node.name for node in nodes if node.chip and node.name not in pooled]:
        message = f"No pool of the installed operator holds {some(left)}."
        yield Problem("values", "warning" if pooled else "error", message, _UPGRADE)


def problems(survey: Survey, nodes: list[NpuNode], values: Object) -> Problems:
    """Check all that was seen, for an operator with the proposed values and an installed one."""
    yield from _kubernetes(survey)
    yield from _device_plugin(survey, nodes)
    if values["scheduler"] == "volcano":
        yield from _volcano(survey, values)
    else:
        yield from _default_scheduler(nodes)
    yield from _nodes(survey, nodes)
    if survey.namespace:
        yield from _namespace(survey.namespace)
    for name, settings in (survey.installed or {}).items():
        yield from _installed(survey, nodes, name, settings)
