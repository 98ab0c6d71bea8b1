"""Have the model runner build our micro-batch runner and our graph manager.

Holds for: vLLM 0.35.0 with vllm-ascend 0.35.0rc1.
Why: `initialize_kv_cache` names both, and builds no micro-batch runner at one data-parallel
rank. Replacing them afterwards is too late: the manager has chosen its graphs by then.
Remove when: the runner builds them through methods of its own.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

from vllm.v1.worker.gpu import model_runner
from vllm_ascend.worker.v2 import model_runner as ascend_model_runner


@contextlib.contextmanager
def made_by(ubatch_runner: Callable[..., Any], graph_manager: Callable[..., Any]) -> Iterator[None]:
    """Within this, the two functions get the arguments that upstream's would."""
    with (
        patch.object(model_runner, "maybe_build_ubatch_runner", ubatch_runner),
        patch.object(ascend_model_runner, "ModelAclGraphManager", graph_manager),
    ):
        yield
