"""Build a model without the modules that run on the other side.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: a model's constructor builds every module, and can skip only whole layers, for
pipelining. Building and then dropping a half would need memory for the whole model.
Remove when: model constructors can leave out a layer's attention or its MLP.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding


class Elsewhere(torch.nn.Module):
    """Mixed into a skipped module's class, which models go on testing with `isinstance`."""

    # What constructors read from their MoE blocks, for expert load balancing.
    experts = None
    n_logical_experts = n_physical_experts = n_local_physical_experts = 0
    n_routed_experts = n_shared_experts = n_redundant_experts = 0
    # What Qwen3.5's layers read from a dense MLP, to quantise its input along with the norm.
    gate_up_proj = None
    # What DeepSeek-V4's constructor reads from its attention, to share buffers among layers.
    dsa_attn = SimpleNamespace(dsa_attn=SimpleNamespace(impl=None))

    def tie_weights(self, _embedding: Any) -> "Elsewhere":
        return self

    def extra_repr(self) -> str:
        return "on the other side"

    def forward(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{type(self).__name__} belongs to the other side")


@functools.cache
def _hollow(module_class: type) -> type:
    return type(f"{module_class.__name__}Elsewhere", (Elsewhere, module_class), {})


def _module_classes(model_class: type) -> set[type]:
    pending = [VocabParallelEmbedding]
    for ancestor in model_class.__mro__:
        if ancestor.__module__.startswith("vllm"):
            pending += filter(inspect.isclass, vars(sys.modules[ancestor.__module__]).values())
    found: set[type] = set()
    while pending:
        candidate = pending.pop()
        if torch.nn.Module in candidate.__mro__[1:] and candidate not in found:
            found.add(candidate)
            # Ascend substitutes subclasses of its own.
            pending += candidate.__subclasses__()
    return found


@contextlib.contextmanager
def skipping(model_class: type, is_skipped: Callable[[str], bool]) -> Iterator[None]:
    """Within this, a module whose `prefix` argument matches is left empty."""

    def unless_skipped(construct: Any) -> Any:
        @functools.wraps(construct)
        def __init__(module: Any, *args: Any, **kwargs: Any) -> None:  # noqa: N807
            if is_skipped(kwargs.get("prefix", "")):
                torch.nn.Module.__init__(module)
                module.__class__ = _hollow(module.__class__)
            else:
                construct(module, *args, **kwargs)

        return __init__

    constructors: dict[Any, Any] = {
        owner: vars(owner)["__init__"]
        for owner in _module_classes(model_class)
        if "__init__" in vars(owner)
    }
    for owner, construct in constructors.items():
        owner.__init__ = unless_skipped(construct)
    try:
        yield
    finally:
        for owner, construct in constructors.items():
            owner.__init__ = construct
