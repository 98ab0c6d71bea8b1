"""`python -m ascend_runtime.device.operator_gate FOLDER`: the NPU's operators against plain torch.

FOLDER holds the references, which `aisctl qualify` brings: no image carries them.
"""

import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ascend_runtime.device import npu, sampler_timing, upstream_calls
from ascend_runtime.device.description import print_result
from ascend_runtime.ops import selfcheck

References = Mapping[str, Callable[..., Any]]

# The error of a row, as a share of its length. bfloat16 itself rounds by up to 0.4 %.
_TOLERANCE = 0.02
_OURS = {"sampler": ("A2", "A3"), "CAMP2P": ("A3",)}


class MismatchError(Exception):
    """An operator's result differs from its reference's."""


def load_references(folder: Path) -> References:
    """Import the folder's modules, and return their functions by operator name."""
    sys.path.insert(0, str(folder.parent))
    found: dict[str, Callable[..., Any]] = {
        "linear": lambda input, weight: input @ weight.T,
    }
    for file in sorted(folder.glob("*.py")):
        found |= vars(importlib.import_module(f"{folder.name}.{file.stem}"))
    return found


def _map_tensors(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _map_tensors(change, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_map_tensors(change, item) for item in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor.float() if tensor.is_floating_point() else tensor).clone()


def _outputs(call: upstream_calls.Call, function: Any, arguments: dict[str, Any]) -> list[Any]:
    returned = function(**arguments)
    results = returned if isinstance(returned, tuple | list) else [returned]
    return [(results[k] if isinstance(k, int) else arguments[k]).cpu() for k in call.compared]


def _error(found: torch.Tensor, due: torch.Tensor) -> float:
    if found.shape != due.shape:
        raise MismatchError(f"shape {tuple(found.shape)}, where {tuple(due.shape)} is due")
    if not due.is_floating_point():
        if wrong := int((found != due).sum()):
            raise MismatchError(f"{wrong} of {due.numel()} integers differ")
        return 0
    # Rows much shorter than the usual one come from cancellation, and keep its error.
    lengths = due.norm(dim=-1)
    error = float(((found.float() - due).norm(dim=-1) / lengths.clamp(min=lengths.mean())).max())
    if not error <= _TOLERANCE:
        raise MismatchError(f"a row is off by {error:.2%}, above the limit of {_TOLERANCE:.0%}")
    return error


def _compare(call: upstream_calls.Call, references: References, device: torch.device) -> str:
    namespace, name = call.operator.split(".")
    if (
        namespace == "_C_ascend"
        and not importlib.import_module("vllm_ascend.utils").enable_custom_op()
    ):
        raise MismatchError("vllm-ascend cannot load its own kernels")
    reference = references[name]
    absent = dict.fromkeys(inspect.signature(reference).parameters)
    due = _outputs(call, reference, absent | _map_tensors(_widened, call.arguments))
    operator = getattr(getattr(torch.ops, namespace), name)
    found = _outputs(call, operator, _map_tensors(lambda x: x.to(device), call.arguments))
    return f"largest row error {max(map(_error, found, due)):.2%}"


def _check_ours(name: str) -> str:
    selfcheck.check(name)
    return "agrees with its reference"


def run(references: References) -> Iterator[dict[str, str]]:
    """Yield the outcome of each operator, whatever became of the others."""
    device, chip = npu.bind(0), npu.chip()
    dtype = torch.float16 if chip == "310P" else torch.bfloat16
    checks = [
        *(
            (c.title, c.chips, partial(_compare, c, references, device))
            for c in upstream_calls.calls(dtype)
        ),
        *((f"AscendC {name}", chips, partial(_check_ours, name)) for name, chips in _OURS.items()),
        ("AscendC sampler, timed", _OURS["sampler"], partial(sampler_timing.compare, device)),
    ]
    for name, chips, check in checks:
        outcome, detail = "skipped", f"not used on {chip}"
        if chip in chips:
            try:
                outcome, detail = "passed", check()
            except Exception as error:  # One operator's failure must not hide the others'.
                outcome, detail = "failed", " ".join(str(error).split())[:400] or repr(error)
        yield {"name": name, "outcome": outcome, "detail": detail}


if __name__ == "__main__":
    for result in run(load_references(Path(sys.argv[1]))):
        print_result(result)
