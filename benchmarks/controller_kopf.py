"""The operator with kopf's watches of all that a service owns, for `benchmarks.controller`."""

import asyncio
from typing import Any

import kopf

from ascend_operator.controller import __main__ as operator
from ascend_operator.controller import watches
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.kinds import KINDS
from ascend_runtime import contract
from ascend_runtime.kube import Kube

_REQUIRED = {kind: row for kind, row in KINDS.items() if not row.optional}


async def list_once(
    kube: Kube, cache: Cache, kind: str, namespace: str | None, listed: asyncio.Event
) -> None:
    """An event handler is not told when kopf's list ends, so the first list is still ours."""
    if row := _REQUIRED.get(kind):
        found = await kube.items(row.path(namespace), labelSelector=contract.SERVICE_LABEL)
        cache.see_children(kind, namespace, found)
    listed.set()


@kopf.on.startup()
async def select(settings: kopf.OperatorSettings, **_arguments: Any) -> None:
    for row in _REQUIRED.values():
        settings.watching.label_selectors[row.api_version, row.plural] = contract.SERVICE_LABEL


async def note_child(event: Any, memo: Any, param: Any, **_arguments: Any) -> None:
    memo.replica.cache.see_child(param, event["object"], event["type"] == "DELETED")


if __name__ == "__main__":
    for kind, row in _REQUIRED.items():
        kopf.on.event(row.api_version, row.plural, id=kind, param=kind)(note_child)
    watches.children = list_once  # type: ignore[assignment]
    operator.main()
