"""Step 3: DBO against no DBO, token for token. GSM8K is asked of the same services."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.qualify import gsm8k, tokens
from ascend_operator.qualify.backend import Backend, GateError, Service
from ascend_operator.qualify.report import Check
from ascend_operator.qualify.workload import Workload

STEP = "dbo"
CONNECTORS: Final = ("P2P", "CAMP2P")
# Attention's parallelism; there is one FFN rank.
LAYOUTS: Final[dict[str, Object]] = {"1A1F": {}, "DP2": {"data": 2}, "TP2": {"tensor": 2}}
_WARM_UP_TOKENS = 2


@dataclass(frozen=True)
class Case:
    connector: str
    layout: str

    def __str__(self) -> str:
        return f"{self.connector} {self.layout}"


@dataclass(frozen=True)
class _Run:
    answers: list[tokens.Answer]
    seconds: float
    split_steps: float
    solutions: list[str]


def _prompts(count: int) -> list[str]:
    """Of unequal lengths, so that a split falls inside a prompt."""
    return [
        f"Count on by {n + 2}: "
        + ", ".join(str(7 + (n + 2) * i) for i in range(4 + 5 * (n % 7)))
        + ","
        for n in range(count)
    ]


def _spec(case: Case, workload: Workload, *, dbo: bool) -> Object:
    # A cached prefix would spare the timed run its prefill.
    args = [*workload.engine_args, "--no-enable-prefix-caching"]
    decode = {"parallelism": LAYOUTS[case.layout], "args": args, "dbo": workload.dbo if dbo else {}}
    return {"model": workload.text_model, "decode": decode, "ffn": {"connector": case.connector}}


async def _measure(service: Service, workload: Workload, problems: Sequence[gsm8k.Problem]) -> _Run:
    async def answers(length: int) -> list[tokens.Answer]:
        prompts = _prompts(workload.requests)
        return await asyncio.gather(*(tokens.complete(service, p, length) for p in prompts))

    async def split_steps() -> float:
        return await service.metric("ffn", "ais_afd_steps_total", split="true")

    await answers(_WARM_UP_TOKENS)
    before, began = await split_steps(), time.monotonic()
    found = await answers(workload.tokens)
    seconds = time.monotonic() - began
    split = await split_steps() - before
    return _Run(found, seconds, split, await gsm8k.solve(service, problems, workload))


async def _serve(
    backend: Backend,
    case: Case,
    workload: Workload,
    problems: Sequence[gsm8k.Problem],
    *,
    dbo: bool,
) -> _Run:
    name = f"{case.connector}-{case.layout}-{'dbo' if dbo else 'plain'}"
    async with backend.serving(name, _spec(case, workload, dbo=dbo)) as service:
        run = await _measure(service, workload, problems)
    if bool(run.split_steps) != dbo:
        raise GateError(
            f"With DBO {'on' if dbo else 'off'}, {run.split_steps:.0f} steps were split."
        )
    return run


def _judge(case: Case, split: _Run, plain_case: Case, plain: _Run, margin: float) -> Check:
    try:
        equal = tokens.compare(split.answers, plain.answers, margin)
    except GateError as error:
        return Check(STEP, str(case), "failed", str(error))
    figures = {"split_steps": split.split_steps, "seconds_with_dbo": split.seconds}
    speed = f"compared with {plain_case}, so no speed-up was measured"
    if plain_case == case:
        figures |= {"seconds_without_dbo": plain.seconds, "speed_up": plain.seconds / split.seconds}
        speed = f"speed-up {figures['speed_up']:.2f}x"
    detail = f"{equal}; {split.split_steps:.0f} steps split; {speed}"
    return Check(STEP, str(case), "passed", detail, figures)


async def run(
    backend: Backend,
    workload: Workload,
    cases: Sequence[Case],
    problems: Sequence[gsm8k.Problem],
    *,
    compare_tokens: bool,
) -> AsyncIterator[Check]:
    baseline: tuple[Case, _Run] | None = None
    for index, case in enumerate(cases if compare_tokens else cases[:1]):
        asked = () if index else problems
        try:
            if baseline is None or workload.time_every_case:
                baseline = case, await _serve(backend, case, workload, asked, dbo=False)
            split = await _serve(backend, case, workload, asked, dbo=True)
        except GateError as error:
            for step in [STEP] * compare_tokens + [gsm8k.STEP] * bool(asked):
                yield Check(step, str(case), "failed", str(error))
            continue
        if compare_tokens:
            yield _judge(case, split, *baseline, workload.tie_margin)
        if asked:
            plain = baseline[1].solutions
            yield gsm8k.judge(str(case), asked, plain, split.solutions, workload.min_accuracy)
