"""Build a model of vLLM's Transformers backend without the modules that run on the other side.

Holds for: vLLM 0.35.0, where that backend runs Llama and Qwen2.
Why: its modules take no prefix to be skipped by, and it insists on attention in every layer.
They are built with no memory, which they get when vLLM swaps its own layers in.
Remove when: the backend can leave out a layer's attention or its MLP.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from ascend_runtime.compat.skipped_modules import Elsewhere


@contextlib.contextmanager
def skipping(model_class: Any, is_skipped: Callable[[str], bool]) -> Iterator[None]:
    """Within this, a module whose name matches is left empty. Other classes are not affected."""
    if not hasattr(model_class, "_create_attention_instances"):
        yield
        return
    create, create_attention = model_class._create_model, model_class._create_attention_instances

    def create_half(backend: Any) -> Any:
        model = create(backend)
        for name, _ in list(model.named_modules()):
            if is_skipped(name):
                model.set_submodule(name, Elsewhere())
        return model

    def create_any_attention(backend: Any, prefix: str = "") -> None:
        if backend.attention_fusers:
            create_attention(backend, prefix)

    with (
        patch.object(model_class, "_create_model", create_half),
        patch.object(model_class, "_create_attention_instances", create_any_attention),
    ):
        yield
