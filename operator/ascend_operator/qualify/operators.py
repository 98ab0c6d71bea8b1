"""Step 1: the device's operators against plain torch."""

import re
from collections.abc import AsyncIterator
from importlib import resources

from ascend_operator.qualify.backend import FILES_MOUNT, Backend, GateError
from ascend_operator.qualify.report import Check
from ascend_runtime.device.description import results_in

STEP = "operators"
_MODULES = ("attention", "basic", "experts", "kv_cache", "quantised", "rotary")
# In place of the emulator's registry, so that nothing that registers an operator is sent.
_REGISTRY = """\
class UnmodelledValueError(ValueError):
    pass


def models(namespace, operator=""):
    return lambda model: model


def require(option, value, *modelled):
    if value not in modelled:
        raise ValueError(f"The reference does not model {option}={value!r}")


def check(holds, otherwise):
    if not holds:
        raise ValueError(f"The operator {otherwise}")
"""
# No reference runs under graph capture.
_RECORDING = "def current():\n    return None\n"
_EMULATOR_IMPORT = re.compile(r"from ascend_sandbox\.npu(\.operators)?\.?")


def reference_files() -> dict[str, str]:
    """Return the emulator's models of the operators, as a package of plain functions."""
    folder = resources.files("ascend_sandbox") / "npu" / "operators"
    models = {
        f"{name}.py": _EMULATOR_IMPORT.sub("from .", (folder / f"{name}.py").read_text())
        for name in _MODULES
    }
    return {"registry.py": _REGISTRY, "recording.py": _RECORDING, **models}


async def run(backend: Backend) -> AsyncIterator[Check]:
    """Yield a check for each operator that the pod tried."""
    command = ["python3", "-m", "ascend_runtime.device.operator_gate", FILES_MOUNT]
    try:
        results = results_in(await backend.run_pod(STEP, command, files=reference_files()))
        if not results:
            raise GateError("The pod reported no result.")
    except GateError as error:
        results = [{"name": "pod", "outcome": "failed", "detail": str(error)}]
    for result in results:
        yield Check(STEP, **result)
