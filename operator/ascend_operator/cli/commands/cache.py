"""`aisctl cache`: lists a model cache, and removes what no pod or stored revision uses."""

import argparse
import asyncio
import json
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ascend_operator.api.base import API_VERSION, SERVICE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import ModelCache
from ascend_operator.cli import terminal
from ascend_operator.cli.errors import CommandError
from ascend_operator.controller.cache import Child
from ascend_operator.controller.kinds import REVISION_KIND
from ascend_operator.lifecycle import observed
from ascend_operator.qualify import target
from ascend_operator.qualify.backend import GateError
from ascend_operator.render import common, model_cache
from ascend_runtime import contract
from ascend_runtime.kube import Kube, is_ready, path_of

_POLL_SECONDS = 0.5
_TASK_LABEL = f"{contract.GROUP}/cache-task"


@dataclass(frozen=True)
class _Place:
    """A claim, or one node's folder."""

    kube: Kube
    namespace: str
    site: Site
    arguments: argparse.Namespace
    node: str | None

    async def run(self, *words: str) -> list[Object]:
        """Run one command of the cache's own program there, and return the entries it prints."""
        given = self.arguments
        fields: Object = {"tolerations": [{"operator": "Exists"}]} if self.node else {}
        if given.user:
            fields["securityContext"] = {"runAsUser": given.user}
        cache = ModelCache(claim_name=given.claim, host_path=given.host_path)
        nothing = common.Access([], [], [])
        spec = model_cache.task_pod(
            cache, list(words), self.node, self.site, fields=fields, access=nothing
        )
        metadata = {"generateName": f"cache-{words[0]}-", "labels": {_TASK_LABEL: words[0]}}
        pods = path_of("v1", "Pod", self.namespace)
        made = await self.kube.call("POST", pods, {"metadata": metadata, "spec": spec})
        path = f"{pods}/{made['metadata']['name']}"
        try:
            await self._finished(path)
            log = await self.kube.text(f"{path}/log", None, 60)
        finally:
            await self.kube.delete(path, made["metadata"]["uid"])
        return [entry | {"node": self.node} for entry in json.loads(log)]

    async def _finished(self, path: str) -> None:
        deadline = time.monotonic() + self.arguments.timeout
        while not (pod := observed.pod(await self.kube.call("GET", path))).succeeded:
            if pod.ending or time.monotonic() > deadline:
                cause = pod.ending or pod.trouble or "it has not finished; raise --timeout"
                where = f" on {pod.node}" if pod.node else ""
                raise CommandError(f"Pod {pod.name}{where}: {cause}")
            await asyncio.sleep(_POLL_SECONDS)


class _Uses(NamedTuple):
    """By entry, the services that name it."""

    # In a pod, or in a revision from which pods may yet be made.
    now: dict[str, set[str]]
    # Only in a revision that is kept for a rollback.
    earlier: dict[str, set[str]]

    def keep(self, entry: Object, *, history: bool) -> bool:
        """A download that never finished is of no use to a rollback."""
        for_rollback = entry["complete"] and self.earlier[entry["name"]] and not history
        return bool(self.now[entry["name"]] or for_rollback)


def _revisions_in_use(service: Object) -> set[tuple[str, str]]:
    status = service.get("status", {})
    found = {status.get("revision"), status.get("servedRevision")}
    found |= {instance["revision"] for instance in status.get("instances", ())}
    return {(service["metadata"]["namespace"], name) for name in found if name}


async def _uses(kube: Kube) -> _Uses:
    """Claims of two namespaces can share one volume, so all namespaces count."""
    selector = {"labelSelector": contract.SERVICE_LABEL}
    found = _Uses(defaultdict(set), defaultdict(set))

    def note(uses: dict[str, set[str]], item: Object, entries: list[str]) -> None:
        metadata = item["metadata"]
        for entry in entries:
            uses[entry].add(f"{metadata['namespace']}/{metadata['labels'][contract.SERVICE_LABEL]}")

    revisions = await kube.items(path_of("apps/v1", "ControllerRevision"), **selector)
    services = await kube.items(path_of(API_VERSION, SERVICE_KIND))
    in_use = {key for service in services for key in _revisions_in_use(service)}
    for item in revisions:
        # Anyone may put a service's label on anything.
        if Child.of(REVISION_KIND, item).problem:
            continue
        namespace, name = item["metadata"]["namespace"], item["metadata"]["name"]
        uses = found.now if (namespace, name) in in_use else found.earlier
        for role in (item.get("data") or {}).get("roles", {}).values():
            note(uses, item, model_cache.entries_of(role["pods"][0], namespace))
    for pod in await kube.items(path_of("v1", "Pod"), **selector):
        annotations = pod["metadata"].get("annotations", {})
        note(found.now, pod, annotations.get(model_cache.ENTRIES_ANNOTATION, "").split())
    return found


async def _nodes(kube: Kube, namespace: str, arguments: argparse.Namespace) -> list[str | None]:
    if claim := arguments.claim:
        if arguments.node:
            raise CommandError("--node goes with --host-path. Remove it.")
        claims = await kube.items(path_of("v1", "PersistentVolumeClaim", namespace))
        if claim not in (item["metadata"]["name"] for item in claims):
            raise CommandError(f"Namespace {namespace} has no claim {claim!r}. Check -n.")
        return [None]
    nodes = {node["metadata"]["name"]: node for node in await kube.items("/api/v1/nodes")}
    if unknown := set(arguments.node or ()) - nodes.keys():
        raise CommandError(f"--node: the cluster has no node {min(unknown)!r}.")
    chosen = arguments.node or [
        name
        for name, node in nodes.items()
        if any(resource.startswith("huawei.com/") for resource in node["status"]["capacity"])
    ]
    for name in (name for name in chosen if not is_ready(nodes[name])):
        terminal.remark(f"Node {name} is not ready, and is left out.")
    return [name for name in chosen if is_ready(nodes[name])]


def _show(entries: list[Object], arguments: argparse.Namespace) -> None:
    if arguments.output == "json":
        return terminal.print_json(entries)
    if not entries:
        is_listing = arguments.action == "list"
        return terminal.remark("The cache is empty." if is_listing else "Nothing was removed.")
    header = [
        "NODE",
        "REMOVED" if arguments.action == "prune" else "ENTRY",
        "GB",
        "STATE",
        "USED BY",
    ]
    rows = [
        [
            entry["node"],
            entry["name"],
            f"{entry['bytes'] / 10**9:.2f}",
            "complete" if entry["complete"] else "partial",
            ", ".join(entry["usedBy"]) or "-",
        ]
        for entry in entries
    ]
    first = 1 if arguments.claim else 0
    print(terminal.table(header[first:], (row[first:] for row in rows)))


async def run(kube: Kube, namespace: str, arguments: argparse.Namespace) -> int:
    """Print what the cache holds, or what was removed. Exits 1 if a node could not be reached."""
    charts = path_of("v1", "ConfigMap", arguments.operator_namespace)
    try:
        site = target.installed_site(await kube.items(charts, labelSelector=target.CHART_SELECTOR))
    except GateError as error:
        raise CommandError(str(error)) from error
    nodes = await _nodes(kube, namespace, arguments)
    places = {node: _Place(kube, namespace, site, arguments, node) for node in nodes}
    failures: list[CommandError] = []

    async def everywhere(commands: dict[str | None, list[str]]) -> list[Object]:
        async def at(node: str | None) -> list[Object]:
            try:
                return await places[node].run(*commands[node])
            except CommandError as failure:
                failures.append(failure)
                return []

        return [entry for found in await asyncio.gather(*map(at, commands)) for entry in found]

    entries = await everywhere({node: ["list"] for node in nodes})
    # After the listing, so that a service that is made meanwhile keeps its entries.
    uses, spared = await _uses(kube), set()
    if arguments.action == "prune":
        removals: dict[str | None, list[str]] = {}
        for entry in entries:
            if not uses.keep(entry, history=arguments.history):
                removals.setdefault(entry["node"], ["remove"]).append(entry["name"])
            elif not uses.now[entry["name"]]:
                spared.add(entry["name"])
        entries = await everywhere(removals)
    if entries or not failures:
        users = {e["name"]: sorted(uses.now[e["name"]] | uses.earlier[e["name"]]) for e in entries}
        _show([entry | {"usedBy": users[entry["name"]]} for entry in entries], arguments)
    if spared:
        terminal.remark(f"Entries kept for a rollback: {len(spared)}. --history removes them too.")
    for failure in failures:
        terminal.remark(f"aisctl: {failure}")
    return int(bool(failures))
