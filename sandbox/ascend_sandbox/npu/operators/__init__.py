"""CPU models of Ascend operators, each behind upstream's own schema."""

from types import ModuleType

from ascend_sandbox.npu.modules import provide
from ascend_sandbox.npu.operators import (
    attention,
    basic,
    block_sparse,
    compressed_attention,
    compressor,
    delta_net,
    encoders,
    experts,
    fused_mc2,
    hash_routing,
    hyper_connections,
    int8_caches,
    kv_cache,
    lora,
    mc2,
    mla_prolog,
    quantised,
    registry,
    rotary,
    sparse_attention,
)

__all__ = [
    "attention",
    "basic",
    "compressed_attention",
    "compressor",
    "encoders",
    "experts",
    "fused_mc2",
    "hash_routing",
    "hyper_connections",
    "install",
    "int8_caches",
    "kv_cache",
    "lora",
    "mc2",
    "mla_prolog",
    "quantised",
    "rotary",
    "sparse_attention",
]


def install(torch_npu: ModuleType) -> None:
    """Define the operators in torch, and under the names that vllm-ascend imports."""
    registry.register_all(torch_npu)
    delta_net.install()
    # CANN's own package comes only with CANN. torch-npu binds this kernel with the same names.
    provide("cann_ops_transformer", mla_prolog=torch_npu.npu_mla_prolog_v3)
    block_sparse.install()
