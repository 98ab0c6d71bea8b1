"""The operator with kopf's watches of all that a service owns, for `benchmarks.controller`."""

from typing import Any

import kopf

from ascend_operator.controller import __main__ as operator
from ascend_operator.controller.kinds import KINDS
from ascend_runtime import contract
from ascend_runtime.kube import Kube

_REQUIRED = {kind: row for kind, row in KINDS.items() if not row.optional}
_PATHS = {row.path(None) for row in _REQUIRED.values()}
_watch = Kube.watch


async def list_once(kube: Kube, path: str, on_list: Any, *handlers: Any, **query: str) -> None:
    """An event handler is not told when kopf's list ends, so the first list is still ours."""
    if path not in _PATHS:
        await _watch(kube, path, on_list, *handlers, **query)
    on_list(await kube.items(path, **query))


@kopf.on.startup()
async def select(settings: kopf.OperatorSettings, **_arguments: Any) -> None:
    for row in _REQUIRED.values():
        settings.watching.label_selectors[row.api_version, row.plural] = contract.SERVICE_LABEL


async def note_child(event: Any, memo: Any, param: Any, **_arguments: Any) -> None:
    memo.replica.cache.see_child(param, event["object"], event["type"] == "DELETED")


if __name__ == "__main__":
    for kind, row in _REQUIRED.items():
        kopf.on.event(row.api_version, row.plural, id=kind, param=kind)(note_child)
    Kube.watch = list_once  # type: ignore[assignment]
    operator.main()
