"""Give micro-batch threads the context variables of the thread that captures them.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: GQA finds the graph under capture in a context variable, which threads do not inherit.
It then registers no task to update, and replays silently keep the KV lengths of the capture.
Remove when: `UBatchRunner` passes the context on, or Ascend finds the graph by its stream.
"""

import contextvars
from collections.abc import Callable
from typing import Any


class Inheriting:
    """Wraps a model whose threads start before the capture does, and run within it."""

    def __init__(self, model: Callable[..., Any]) -> None:
        self._model = model
        self._context = contextvars.Context()

    def take_callers_context(self) -> None:
        """Call this just before the threads are released."""
        self._context = contextvars.copy_context()

    def __call__(self, **inputs: Any) -> Any:
        return self._context.copy().run(self._model, **inputs)
