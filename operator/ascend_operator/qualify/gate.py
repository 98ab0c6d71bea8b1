"""Runs the chosen steps that the chip allows, and records every outcome."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Final

from ascend_operator.qualify import gsm8k, operators, overlap, transfer
from ascend_operator.qualify.backend import OUTPUT_MOUNT, Backend, GateError
from ascend_operator.qualify.report import Check, Report
from ascend_operator.qualify.workload import Workload
from ascend_runtime.device.description import Description, results_in

STEPS: Final = (operators.STEP, transfer.STEP, overlap.STEP, gsm8k.STEP)


@dataclass(frozen=True)
class Choice:
    steps: Sequence[str] = STEPS
    modes: Sequence[str] = transfer.MODES
    connectors: Sequence[str] = overlap.CONNECTORS
    layouts: Sequence[str] = tuple(overlap.LAYOUTS)
    problems: Sequence[gsm8k.Problem] = ()
    # Where to make the emulator's small models, if they are used.
    small_models: Path | None = None


async def _describe(backend: Backend, accelerator: str) -> Description:
    found = results_in(await backend.run_pod("device", ["python3", "-m", "ascend_runtime.device"]))
    device = Description(**found[0]) if found else None
    if device is None or not device.count:
        raise GateError("A pod that asked for one NPU sees none. Check the device plugin.")
    if device.chip != accelerator:
        raise GateError(f"The pool is for {accelerator}, and its node has {device.soc}.")
    return device


async def _serving_steps(
    backend: Backend, accelerator: str, workload: Workload, choice: Choice
) -> AsyncIterator[Check]:
    steps = [step for step in STEPS[1:] if step in choice.steps]
    if accelerator == "310P":
        for step in steps:
            yield Check(step, "all", "skipped", "310P has no KV transfer and no FFN role")
        return
    if gsm8k.STEP in steps and not choice.problems:
        steps.remove(gsm8k.STEP)
        yield Check(gsm8k.STEP, "all", "skipped", "give the data with --gsm8k")
    if steps and choice.small_models:
        command = ["python3", "-m", "ascend_sandbox.npu.small_models", OUTPUT_MOUNT]
        await backend.run_pod("models", command, output=choice.small_models)
    if transfer.STEP in steps:
        steps.remove(transfer.STEP)
        async for check in transfer.run(backend, workload, choice.modes):
            yield check
    connectors = [name for name in choice.connectors if name != "CAMP2P" or accelerator == "A3"]
    if steps and len(connectors) < len(choice.connectors):
        yield Check(steps[0], "CAMP2P", "skipped", "it needs an A3")
    cases = [overlap.Case(name, layout) for name in connectors for layout in choice.layouts]
    if steps:
        problems = choice.problems if gsm8k.STEP in steps else ()
        tokens = overlap.STEP in steps
        async for check in overlap.run(backend, workload, cases, problems, compare_tokens=tokens):
            yield check


async def run(
    backend: Backend, workload: Workload, choice: Choice, report: Report
) -> AsyncIterator[Check]:
    """Fills in the report, and yields each check as it is made."""

    async def checks() -> AsyncIterator[Check]:
        try:
            report.device = await _describe(backend, report.accelerator)
            if operators.STEP in choice.steps:
                async for check in operators.run(backend):
                    yield check
            async for check in _serving_steps(backend, report.accelerator, workload, choice):
                yield check
        except GateError as error:
            yield Check("set-up", "pod", "failed", str(error))

    models = {transfer.STEP: {"Image model": workload.image_model["uri"]}}
    models[overlap.STEP] = models[gsm8k.STEP] = {"Text model": workload.text_model["uri"]}
    async for check in checks():
        report.checks.append(check)
        if check.outcome != "skipped":
            report.models |= models.get(check.step, {})
        yield check
    report.finished = True
