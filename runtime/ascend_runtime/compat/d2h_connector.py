"""vllm-ascend's D2H connector, with its base class set up: `kv_connector_module_path`.

Holds for: vllm-ascend 0.35.0rc1.
Why: its constructor skips vLLM's, and the scheduler now reads what that one stores. The decode
engine dies at its first request.
Remove when: the constructor calls `KVConnectorBase_V1.__init__`.
"""

from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_d2rh_connector as upstream


class MooncakeD2RHConnectorV1(upstream.MooncakeD2RHConnectorV1):  # type: ignore[misc, unused-ignore]
    """Keeps upstream's name, by which vLLM finds it and files its statistics."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any = None) -> None:
        KVConnectorBase_V1.__init__(self, vllm_config, role, kv_cache_config)
        super().__init__(vllm_config, role, kv_cache_config)
