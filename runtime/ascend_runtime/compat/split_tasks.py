"""Update a split graph's attention tasks from the metadata of both its halves.

Holds for: vllm-ascend 0.35.0rc1.
Why: a replay reads `model_state.attn_metadata`, which holds only the half that was built last.
It also works out the same lengths again for each layer, which a split graph would do twice.
Remove when: Ascend's graph manager takes a list of micro-batches' metadata.
"""

from dataclasses import replace
from typing import Any

from vllm_ascend.compilation.updatable_graph import ContextSource, GraphUpdateTask


class _Binder:
    """Stands in for a graph's `resolve_tasks`, and resolves once for layers that share metadata."""

    def __init__(self, captured: list[GraphUpdateTask]) -> None:
        self._captured = captured
        self._bound = tuple(map(replace, captured))
        # The numbers of tasks that take the same arguments. The first replay shows which they are.
        self._groups: list[list[int]] = []

    def _group(self, halves: list[dict[str, Any]]) -> None:
        groups: dict[tuple[Any, ...], list[int]] = {}
        for number, task in enumerate(self._captured):
            provider: Any = task.provider
            # A layer is captured once for each half, so its index names the half.
            metadata = halves[task.provider_index][provider.layer_name]
            key = task.provider_index, id(metadata), replace(provider, layer_name=None)
            groups.setdefault((*key, *task.kwargs), []).append(number)
        self._groups = list(groups.values())

    def __call__(self, source: ContextSource) -> tuple[GraphUpdateTask, ...]:
        halves = source.context if isinstance(source.context, list) else [source.context]
        if not self._groups:
            self._group(halves)
        for numbers in self._groups:
            first = self._captured[numbers[0]]
            resolved = first.provider.resolve(halves[first.provider_index])
            changes = {name: value for name, value in resolved.items() if name in first.kwargs}
            for number in numbers:
                self._bound[number].kwargs = self._captured[number].kwargs | changes
        return self._bound


def install(graph: Any) -> None:
    """Have a captured graph read split and unsplit metadata alike."""
    graph.resolve_tasks = _Binder(graph.tasks)


def publish(model_state: Any, halves: list[dict[str, Any]]) -> None:
    """Leave both halves where the next replay looks."""
    model_state.attn_metadata = halves
