"""Keeps Python's collector away from imported modules, which is a third of an engine's start.

vLLM collects garbage eight times as a worker starts, and each time walks a million objects that
its imports made. A forked worker also copies every page that the walk touches.
"""

import atexit
import gc
import os
import sys
from collections.abc import Callable

import wrapt

from ascend_sandbox.npu.modules import do_nothing

_OBJECTS_PER_COLLECTION = 100_000


def _before_last_collection(thaw: Callable[[], None]) -> None:
    """Native modules report as leaks whatever that collection cannot reach.

    Thawing makes an exit six times as slow, so a pod does it only after a traceback, which the
    report would push out of view.
    """
    if "KUBERNETES_SERVICE_HOST" not in os.environ or hasattr(sys, "last_value"):
        thaw()


def install() -> None:
    """Freeze what exists before each fork, and once a worker's modules are imported."""
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    os.register_at_fork(before=gc.freeze)
    wrapt.register_post_import_hook(lambda _: gc.freeze(), "vllm_ascend.worker.worker")
    atexit.register(_before_last_collection, gc.unfreeze)
    # vLLM thaws everything after capturing graphs, only to freeze it again a moment later.
    gc.unfreeze = do_nothing
