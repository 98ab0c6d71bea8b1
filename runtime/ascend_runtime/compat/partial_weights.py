"""Have a model hold and load only some of its checkpoint's weights.

Holds for: vLLM 0.35.0.
Why: `load_weights` fails on a weight whose module is missing, and the loader fails on a
parameter that got no weight. Both make an exception only for whole layers, for pipelining.
Remove when: a loader takes a filter of weight names.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch


def keep(model: Any, is_kept: Callable[[str], bool]) -> None:
    """Drop the model's other parameters, and skip their weights when it loads."""
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        if not is_kept(name):  # The norms, which have no prefix to be skipped by.
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, None)
    load = model.load_weights

    def load_kept(weights: Iterable[tuple[str, torch.Tensor]]) -> Any:
        return load((name, weight) for name, weight in weights if is_kept(name))

    model.load_weights = load_kept
