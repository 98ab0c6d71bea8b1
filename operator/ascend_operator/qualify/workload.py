"""The models that the gate serves, and how hard it drives them."""

from dataclasses import dataclass
from pathlib import Path

from ascend_operator.api.base import Object
from ascend_operator.qualify.backend import SERVED_NAME


@dataclass(frozen=True)
class Workload:
    """The models, batch sizes and tolerances of one run of the gate."""

    text_model: Object
    image_model: Object
    engine_args: tuple[str, ...]
    dbo: Object
    requests: int
    tokens: int
    # Two tokens whose log-probabilities are this close may swap places through rounding.
    tie_margin: float
    # Whether every DBO case is timed against a service of its own without DBO.
    time_every_case: bool
    questions: int
    shots: int
    answer_tokens: int
    min_accuracy: float


def _model(uri: str, **more: object) -> Object:
    return {"uri": uri, "servedName": SERVED_NAME, "maxLength": 4096, **more}


def for_hardware() -> Workload:
    """Return the workload for real NPUs, on models from the hub."""
    return Workload(
        # The engine has classes of its own for this model, so the repository's code never runs.
        text_model=_model("hf://deepseek-ai/DeepSeek-V2-Lite"),
        image_model=_model("hf://Qwen/Qwen2.5-VL-7B-Instruct"),
        engine_args=(),
        dbo={"enabled": True},
        requests=128,
        tokens=64,
        # bfloat16 logits between 16 and 32 are 0.125 apart.
        tie_margin=0.25,
        time_every_case=True,
        questions=500,
        shots=5,
        answer_tokens=256,
        min_accuracy=0.25,
    )


def for_emulator(folder: Path) -> Workload:
    """`folder` is where `ascend_sandbox.npu.small_models` writes."""
    return Workload(
        text_model=_model(f"hostpath://{folder}/text", dtype="float32"),
        image_model=_model(f"hostpath://{folder}/image", dtype="float32"),
        engine_args=("--max-num-batched-tokens=512", "--max-num-seqs=8"),
        dbo={"enabled": True, "decodeTokenThreshold": 2, "prefillTokenThreshold": 2},
        requests=6,
        tokens=8,
        tie_margin=0.02,
        time_every_case=False,
        questions=6,
        shots=1,
        answer_tokens=8,
        # Random weights answer nothing rightly.
        min_accuracy=0,
    )
