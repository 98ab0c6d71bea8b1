"""The connectors that a service can use, one row each."""

from dataclasses import dataclass, replace
from typing import Final


@dataclass(frozen=True)
class KvConnector:
    """A KV connector of vllm-ascend by which decode pulls from prefill."""

    # Workers and schedulers of both roles listen. Otherwise only prefill's workers do.
    both_roles_listen: bool = False
    # KV passes through decode's host memory, by ports of its own and within one pod of a rank.
    through_host: bool = False
    # It can fill a cache that decode context parallelism spreads over ranks.
    decode_context: bool = True
    # Decode is told which prefill stage holds each layer. Otherwise it asks the stages.
    told_layer_partition: bool = True
    # It copies recurrent states and compressed caches whole: from one stage, between equal ranks.
    copies_states_whole: bool = False
    # It can pull a cache that enable_kvpp spreads over prefill's ranks.
    kv_pipeline: bool = False
    # A decode rank can take its share of one prefill rank, so prefill may be the narrower role.
    narrower_prefill: bool = False
    # It can pull from a pipeline whose stages have prefill context parallelism.
    staged_prefill_context: bool = False
    # Its scheduler stops the engine unless every worker has the same engine id.
    checks_engine_ids: bool = False


_SECOND_VERSION = KvConnector(
    both_roles_listen=True,
    told_layer_partition=False,
    narrower_prefill=True,
    staged_prefill_context=True,
    checks_engine_ids=True,
)
KV_CONNECTORS: Final = {
    "MooncakeConnectorV1": KvConnector(),
    "MooncakeConnectorV2": replace(_SECOND_VERSION, kv_pipeline=True),
    "MooncakePullConnector": _SECOND_VERSION,
    "MooncakeD2RHConnectorV1": KvConnector(through_host=True),
    "MooncakeHybridConnector": KvConnector(decode_context=False, copies_states_whole=True),
}


def kv_connector(name: str | None) -> KvConnector:
    """The row of a connector. One that a waiver let through is taken to work as the default."""
    return KV_CONNECTORS.get(name or "", KvConnector())


@dataclass(frozen=True)
class FfnConnector:
    """A way for rows to travel between attention and FFN ranks."""

    # Our AscendC kernels write into HCCL windows that the peers share.
    shares_windows: bool = False


FFN_CONNECTORS: Final = {"P2P": FfnConnector(), "CAMP2P": FfnConnector(shares_windows=True)}
