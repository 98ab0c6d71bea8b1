"""The RoCE links that graphs take between attention and FFN ranks, and sizes that keep them few.

Over RoCE, HCCL makes a link of its own for every send and receive that a graph captures.
"""

from typing import Final

from ascend_operator.engines import images
from ascend_operator.engines.connectors import FFN_CONNECTORS
from ascend_operator.facts.chips import CHIPS
from ascend_operator.plan import batches
from ascend_operator.plan.resolved import ResolvedService

# HCCL states no limit. vllm-ascend's Ray tutorial spreads Qwen3-235B's tensor ranks over two
# 8-NPU nodes, and so captures two collectives in each of 94 layers, for at least six sizes.
MOST_SHOWN: Final = 2 * 94 * 6
NODE_LABEL: Final = "kubernetes.io/hostname"


def are_made(service: ResolvedService) -> bool:
    """Whether graphs hold transfers between pods that HCCL may take for different servers."""
    spec, pool = service.spec, service.pool
    if spec.ffn is None or spec.graph_mode("decode") == "Eager":
        return False
    one_server = pool.host_network and NODE_LABEL in (pool.topology_key, spec.topology_key)
    by_hccl = not FFN_CONNECTORS[spec.ffn.connector].shares_windows
    return by_hccl and CHIPS[spec.accelerator].servers_talk_roce and not one_server


def can_be_made(service: ResolvedService) -> bool:
    """The plugin for the first release captures fewer sends than attention receives."""
    return service.release != images.FIRST_RELEASE


def count(service: ResolvedService, graphs: list[int]) -> int:
    """The links on one FFN rank, for decode graphs of these numbers of requests."""
    dbo, each = service.spec.decode.dbo, batches.step_tokens(service.roles["decode"])
    split = [n for n in graphs if n % 2 == 0 and n * each >= dbo.decode_token_threshold]
    stages = len(graphs) + (2 * len(split) if dbo.enabled else 0)
    return 2 * (service.shape.layers or 0) * stages * batches.ffn_peers(service)


def fitting_graphs(service: ResolvedService) -> list[int] | None:
    """The largest graph and smaller ones at the least power of two that fits, if one does."""
    largest = max(batches.decode_graphs(service.roles["decode"]), default=1)
    for ratio in (2**power for power in range(1, largest.bit_length() + 1)):
        graphs = [largest]
        while graphs[0] >= ratio:
            graphs.insert(0, graphs[0] // ratio)
        if count(service, graphs) <= MOST_SHOWN:
            return graphs
    return None


def chosen_graphs(service: ResolvedService) -> list[int] | None:
    """The sizes that the operator sets, where the manifest has none and vLLM's are too many."""
    decode = service.roles["decode"]
    if not (are_made(service) and can_be_made(service)) or batches.chooses_capture_sizes(decode):
        return None
    is_too_many = count(service, batches.decode_graphs(decode)) > MOST_SHOWN
    return fitting_graphs(service) if is_too_many else None
