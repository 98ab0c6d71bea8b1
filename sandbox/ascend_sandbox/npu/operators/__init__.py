"""CPU models of Ascend operators, each behind upstream's own schema."""

from types import ModuleType

from ascend_sandbox.npu.operators import attention, basic, experts, kv_cache, registry, rotary

__all__ = ["attention", "basic", "experts", "install", "kv_cache", "rotary"]


def install(torch_npu: ModuleType) -> None:
    registry.register_all(torch_npu)
