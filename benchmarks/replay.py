"""The host's work in one decode step: `aisctl sandbox run -- python -m benchmarks.replay`.

It counts Python calls in vLLM, vllm-ascend, torch's modules and our runtime, and the times that
the host waits for the device. Attention's step ends before sampling. The model is the small
DeepSeek-V2, or the test model that an argument names, such as `glm-5.2`. It has 27 layers and
random weights, and the batch has 8 requests.
"""

import json
import os
import shutil
import sys
import tempfile
import threading
from pathlib import Path
from types import FrameType
from typing import Any

os.environ["VLLM_USE_BREAKABLE_CUDAGRAPH"] = "1"

from ascend_runtime.afd import ffn
from ascend_runtime.afd.ffn_session import FfnSession
from ascend_sandbox.npu import waits
from tests.engine.instance import Instance, Layout, Processes, Request, engine_arguments
from tests.support import models

LAYERS, REQUESTS, STEPS = 27, 8, 4
_DENSE_ATTENTION = "deepseek-v2"
# The others build more metadata, which a split step does for each half.
MOST_TIMES_STOCK, MOST_FOR_OTHER_FAMILIES, MOST_FFN_CALLS = 1.25, 1.5, 100
_COUNTED = ("/vllm/", "/vllm_ascend/", "/torch/nn/modules/", "/ascend_runtime/")
# Another thread encodes the step before, at no fixed moment.
_NOT_COUNTED = "/vllm/v1/serial_utils.py"
_FFN_PREFIX = "cost: "
_GRAPHS = {
    "cudagraph_mode": "FULL_DECODE_ONLY",
    "decode_cudagraph_capture_request_sizes": [REQUESTS],
}
Cost = tuple[int, int]


def _count_calls_of(owner: Any, name: str, report: Any) -> None:
    """Report the Python calls and host waits of all threads during each call of a method."""
    method = getattr(owner, name)

    def counted(*args: Any, **kwargs: Any) -> Any:
        files: list[str] = []

        def note(frame: FrameType, event: str, _argument: Any) -> None:
            if event == "call" and not frame.f_code.co_filename.endswith(_NOT_COUNTED):
                files.append(frame.f_code.co_filename)

        with waits.counted() as seen:
            threading.setprofile_all_threads(note)
            try:
                result = method(*args, **kwargs)
            finally:
                threading.setprofile_all_threads(None)
        report((sum(any(part in file for part in _COUNTED) for file in files), len(seen)))
        return result

    setattr(owner, name, counted)


class StepCosts:
    """A worker extension that counts for each step."""

    model_runner: Any

    def start_counting(self) -> None:
        self.costs: list[Cost] = []
        _count_calls_of(self.model_runner, "execute_model", self.costs.append)

    def take_costs(self) -> list[Cost]:
        taken, self.costs[:] = list(self.costs), []
        return taken

    def use_graphs(self, used: bool) -> None:
        self.model_runner.cudagraph_manager._graphs_captured = used


def _counting_ffn(flags: list[str]) -> int:
    def report(cost: Cost) -> None:
        print(f"\n{_FFN_PREFIX}{json.dumps(cost)}", flush=True)

    _count_calls_of(FfnSession, "_run", report)
    return ffn.run(flags)


def _last_decode_step(engine: Processes, *, graphs: bool) -> Cost:
    engine.rpc("use_graphs", graphs)
    results = engine.generate([Request([5 + n, 6], STEPS) for n in range(REQUESTS)])
    assert [len(result.tokens) for result in results] == [STEPS] * REQUESTS
    calls, host_waits = engine.rpc("take_costs")[0][STEPS - 1]
    return calls, host_waits


def _last_ffn_step(instance: Instance) -> Cost:
    # The last step may not be reported yet, but the one before it has the same shape.
    lines = [line for line in instance.log("ffn-0").splitlines() if line.startswith(_FFN_PREFIX)]
    calls, host_waits = json.loads(lines[-1].removeprefix(_FFN_PREFIX))
    return calls, host_waits


def _measure(model: Path, dtype: str) -> dict[str, list[Cost]]:
    """Return each side's cost of an eager step and of a replay."""
    options = {
        "load_format": "dummy",
        "dtype": dtype,
        "skip_tokenizer_init": not (model / "processor_config.json").exists(),
        "enforce_eager": False,
        "compilation_config": _GRAPHS,
        "worker_extension_cls": "benchmarks.replay.StepCosts",
    }
    costs: dict[str, list[Cost]] = {}
    with Processes() as stock:
        stock.start_engine(engine_arguments(model, **options), {})
        stock.wait_until_started().rpc("start_counting")
        costs["Stock"] = [_last_decode_step(stock, graphs=graphs) for graphs in (False, True)]
    layout = Layout(model, dtype=dtype, engine=options, ffn_flags=("--load-format=dummy",))
    with Instance(layout, ffn_main=_counting_ffn) as instance:
        instance.wait_until_started().rpc("start_counting")
        for name, thresholds in (("", ()), (" with DBO", (2, 2))):
            instance.rpc("set_thresholds", *thresholds)
            for graphs in (False, True):
                attention = _last_decode_step(instance, graphs=graphs)
                costs.setdefault(f"Attention{name}", []).append(attention)
                costs.setdefault(f"FFN{name}", []).append(_last_ffn_step(instance))
        assert instance.metric("ffn", "graph_replays_total", split="true") == STEPS - 1
    return costs


def _deepened(model: Path, folder: Path) -> str:
    """Write the model's settings with `LAYERS` layers, and return the data type that it needs."""
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*", "quant_*"))
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    # The kernels of DeepSeek-V4 and of linear attention take only 16 bits.
    dtype = "bfloat16" if text.keys() & {"compress_ratios", "linear_num_key_heads"} else "float32"
    text["num_hidden_layers"] = LAYERS
    # transformers derives the lists of each layer's kind again.
    for name in [name for name in text if name.endswith("_types")]:
        del text[name]
    if "compress_ratios" in text:
        text["compress_ratios"] = [0, 0, *[4, 128] * LAYERS][:LAYERS]
    (folder / "config.json").write_text(json.dumps(config))
    return dtype


def main(model: str = _DENSE_ATTENTION) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, model)
        costs = _measure(folder, _deepened(models.folder() / model, folder))
    print(f"{'Python calls (host waits)':26}{'Eager':>14}{'Replay':>14}")
    for side, both in costs.items():
        print(f"{side:26}" + "".join(f"{f'{calls:,} ({count})':>14}" for calls, count in both))
    stock, attention, on_ffn = (
        costs[side][1] for side in ("Stock", "Attention with DBO", "FFN with DBO")
    )
    ratio = attention[0] / stock[0]
    print(f"A split replay makes {ratio:.2f} times the calls of a stock replay")
    most = MOST_TIMES_STOCK if model == _DENSE_ATTENTION else MOST_FOR_OTHER_FAMILIES
    if ratio > most or on_ffn[0] > MOST_FFN_CALLS or attention[1] > stock[1]:
        sys.exit(
            f"The limits are {most} times the stock calls and no more waits on "
            f"attention, and {MOST_FFN_CALLS} calls on the FFN."
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
