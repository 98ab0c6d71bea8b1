"""Run on the real torch-npu: imports every module of the runtime, and prints what failed."""

import importlib
import json
import pkgutil
import sys
import traceback
from types import SimpleNamespace
from unittest.mock import Mock

import torch_npu

import ascend_runtime

# The base image has these from CANN, Mooncake and FLA, and from building vllm-ascend for a chip.
sys.modules["acl"] = sys.modules["acl.rt"] = SimpleNamespace(memcpy=None)
sys.modules["vllm_ascend._build_info"] = SimpleNamespace(__device_type__="A3")
sys.modules["mooncake.engine"] = SimpleNamespace(TransferEngine=object)
for package in ("fla_npu", "fla_npu.ops", "fla_npu.ops.ascendc"):
    sys.modules[package] = Mock()
# Its vLLM is built without CUDA's allocator.
sys.modules["vllm.cumem_allocator"] = None
# These run from the operator's image.
ELSEWHERE = ("ascend_runtime.router", "ascend_runtime.http", "ascend_runtime.kube")
ELSEWHERE += ("ascend_runtime.gateway",)

names = [
    module.name
    for module in pkgutil.walk_packages(ascend_runtime.__path__, "ascend_runtime.")
    if not module.name.endswith("__main__") and not module.name.startswith(ELSEWHERE)
]
failures = {}
for name in names:
    try:
        importlib.import_module(name)
    except Exception:
        failures[name] = traceback.format_exc(limit=-3)
print(json.dumps({"torch_npu": torch_npu.__file__, "modules": names, "failures": failures}))
