"""Show the micro-batch runner, and nothing else, a configuration with DBO on.

Holds for: vllm-ascend 0.35.0rc1.
Why: its platform resets `enable_dbo` whenever a configuration is validated.
Remove when: `--enable-dbo` survives on Ascend.
"""

import copy
from typing import Any


def switched_on(config: Any) -> Any:
    """Return a copy of the configuration in which DBO is enabled."""
    shown = copy.copy(config)
    shown.parallel_config = copy.copy(config.parallel_config)
    shown.parallel_config.enable_dbo = True
    # At one data rank vLLM would also hand over at each all-reduce, on a stream of its own.
    shown.parallel_config.dbo_schedule = "dispatch-combine-overlap"
    return shown
