"""Step 3: DBO against no DBO, token for token. GSM8K is asked of the same services."""

from collections.abc import AsyncIterator, Sequence

from ascend_operator.qualify import gsm8k, tokens
from ascend_operator.qualify.backend import GateError
from ascend_operator.qualify.cases import Case
from ascend_operator.qualify.report import Check
from ascend_operator.qualify.runs import Run, Runs

STEP = "dbo"


def _judge(case: Case, split: Run, plain_case: Case, plain: Run, margin: float) -> Check:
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
    runs: Runs, cases: Sequence[Case], problems: Sequence[gsm8k.Problem], *, compare_tokens: bool
) -> AsyncIterator[Check]:
    """Yield a check for each case if `compare_tokens`, and GSM8K's for the first."""
    workload = runs.workload
    baseline: tuple[Case, Run] | None = None
    for index, case in enumerate(cases if compare_tokens else cases[:1]):
        asked = () if index else problems
        try:
            if baseline is None or workload.time_every_case:
                baseline = case, await runs.of(case, "plain", asked)
            split = await runs.of(case, "dbo", asked)
        except GateError as error:
            if compare_tokens:
                yield Check(STEP, str(case), "failed", str(error))
            if asked:
                yield Check(gsm8k.STEP, str(case), "failed", str(error))
            continue
        if compare_tokens:
            yield _judge(case, split, *baseline, workload.tie_margin)
        if asked:
            plain = baseline[1].solutions
            yield gsm8k.judge(str(case), asked, plain, split.solutions, workload.min_accuracy)
