"""Expert dispatch by MC2

The limits and the buffer's formulas are those of CANN's kernels, and have not been measured on a
device.
"""

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.facts.chips import Mc2
from ascend_operator.plan import batches, hccl
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

BUFFER = Rule(
    "mc2-buffer",
    "`HCCL_BUFFSIZE`, where the manifest sets it, holds a full decode step's rows.",
    "warning",
)
FFN_BUFFER = Rule(
    "ffn-mc2-buffer",
    "An FFN role's `HCCL_BUFFSIZE`, where the manifest sets it, holds all its peers' decode rows.",
    waivable=True,
)
ROWS = Rule(
    "mc2-rows",
    "On A2, the engine gives MC2 at most 256 rows on a rank. It uses MC2 from 16 expert ranks, "
    "with at most 24 experts each.",
    waivable=True,
)
FFN_ROWS = Rule(
    "ffn-mc2-rows",
    "An FFN rank gets no more decode rows at once than MC2 takes: 256 on A2, and otherwise 512.",
    "warning",
)


def _buffer(service: ResolvedService, role: ResolvedRole) -> Findings:
    size, needed = hccl.buffer_mib(role), hccl.mc2_buffer_mib(service, role)
    if size and needed and size < needed:
        rule, limited = (FFN_BUFFER, "decode") if role.name == "ffn" else (BUFFER, role.name)
        yield rule.at(
            f"spec.{role.name}.env",
            f"MC2 needs {needed} MiB for {hccl.mc2_rows(service, role)} rows on a rank, and "
            f"HCCL_BUFFSIZE is {size}.",
            f"Remove HCCL_BUFFSIZE, which the operator then derives, or lower {limited}'s "
            "--max-num-seqs.",
        )


def _rows(service: ResolvedService, role: ResolvedRole, chip: Mc2) -> Findings:
    if (rows := hccl.mc2_rows(service, role)) <= chip.most_rows:
        return
    message = (
        f"The engine would give MC2 {rows} rows on a rank as it starts, and on "
        f"{service.spec.accelerator} that kernel takes {chip.most_rows}."
    )
    if role.is_on("enable_prefill_mc2"):
        yield ROWS.at(role.field("--additional-config"), message, "Remove enable_prefill_mc2.")
        return
    tokens = chip.most_rows * role.layout.tensor
    fix = (
        f"Capture no size above {tokens} tokens, in prefill or decode."
        if batches.chooses_capture_sizes(role) and service.spec.graph_mode(role.name) != "Eager"
        else f"Set --max-num-seqs to {max(1, tokens // batches.step_tokens(role))}."
    )
    yield ROWS.at(role.field(batches.SEQUENCES), message, fix)


def _ffn_rows(service: ResolvedService, chip: Mc2) -> Findings:
    decode, rows = service.roles["decode"], batches.ffn_limits(service)[1]
    at_once = -(-rows // 2) if service.spec.decode.dbo.enabled else rows
    if at_once > chip.most_rows:
        slower_way = (
            "gathers every rank's rows"
            if chip.over_roce
            else "dispatches by all-to-all, which waits for its device and fits in no graph"
        )
        sequences = max(1, batches.limits(decode)[1] * chip.most_rows // at_once)
        yield FFN_ROWS.at(
            decode.field(batches.SEQUENCES),
            f"An FFN rank can get {at_once} decode rows at once. Above {chip.most_rows} it "
            f"{slower_way}.",
            f"Set --max-num-seqs to {sequences}, or add FFN ranks.",
        )


def check(service: ResolvedService) -> Findings:
    """Check the buffer and the rows of each role that dispatches by MC2."""
    for role in service.roles.values():
        if chip := hccl.mc2_of(service, role):
            yield from _buffer(service, role)
            yield from _rows(service, role, chip)
            if role.name == "ffn":
                yield from _ffn_rows(service, chip)
