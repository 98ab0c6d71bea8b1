"""Keeps pods that work only within one superpod together, wherever the nodes name theirs.

This is decided at each start of an instance, so it needs no setting, and holds for every stored
revision.
"""

from collections import Counter
from collections.abc import Iterable

from ascend_operator.api.base import Object
from ascend_operator.facts import selectors
from ascend_operator.facts.pools import SUPERPOD_LABEL
from ascend_operator.lifecycle.capacity import Node
from ascend_operator.lifecycle.observed import device_request
from ascend_operator.render import placement
from ascend_runtime import contract


def group_of(pods: list[Object]) -> list[Object]:
    """Those of an instance's pods that share experts or CAMP2P, unless a setting places them."""
    if not placement.prefers_one_superpod(pods[0]["spec"]):
        return []
    holders = [p for p in pods if p["metadata"]["labels"][contract.ROLE_LABEL] == "ffn"] or pods
    engine = holders[0]["spec"]["containers"][0]
    if {"name": contract.AFD_CONNECTOR, "value": "CAMP2P"} in engine["env"]:
        return pods
    return holders if len(holders) > 1 and "--enable-expert-parallel" in engine["args"] else []


def _needed(group: list[Object]) -> int:
    return sum(device_request(pod["spec"])[1] for pod in group)


def _sizes(group: list[Object], nodes: Iterable[Node]) -> Counter[str | None]:
    """The devices that the group may use in each superpod, and under None those in no known one."""
    resource, _ = device_request(group[0]["spec"])
    found = Counter[str | None]()
    for node in nodes:
        is_admitted = any(selectors.admits(pod["spec"], node.labels) for pod in group)
        if is_admitted and resource in node.capacity:
            found[node.labels.get(SUPERPOD_LABEL)] += int(node.capacity[resource])
    return found


def confine(group: list[Object], nodes: Iterable[Node]) -> None:
    """Require one superpod, unless only nodes that name none could hold the group."""
    sizes = _sizes(group, nodes)
    unknown = sizes.pop(None, 0)
    if sizes and (not unknown or max(sizes.values()) >= _needed(group)):
        placement.require_one_superpod(group)


def why_none_fits(group: list[Object], nodes: Iterable[Node]) -> str | None:
    """What to correct so that some superpod could hold the group, or None if one could."""
    sizes = _sizes(group, nodes)
    if not sizes or sizes[None] or max(sizes.values()) >= _needed(group):
        return None
    return (
        f"{_needed(group)} of its devices must share a superpod, and the largest has "
        f"{max(sizes.values())}; use a smaller parallelism"
    )
