"""Expert dispatch by MC2

The buffer's formula is that of CANN's kernel, and has not been measured on a device.
"""

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.plan import batches, command, hccl
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

BUFFER = Rule("mc2-buffer", "`HCCL_BUFFSIZE` holds a full decode step's rows.", "warning")
FFN_BUFFER = Rule(
    "ffn-mc2-buffer",
    "An FFN role's `HCCL_BUFFSIZE`, where the manifest sets it, holds all its peers' decode rows.",
    waivable=True,
)
FFN_ROWS = Rule(
    "ffn-mc2-rows", f"An FFN rank gets at most {hccl.MOST_MC2_ROWS} decode rows at once.", "warning"
)


def _buffer(
    service: ResolvedService, role: ResolvedRole, rule: Rule, rows: int, size: int
) -> Findings:
    needed = hccl.mc2_buffer_mib(service, role, rows)
    if needed and size < needed:
        rows, limited = min(rows, hccl.MOST_MC2_ROWS), "decode" if role.name == "ffn" else role.name
        yield rule.at(
            f"spec.{role.name}.env",
            f"MC2 needs {needed} MiB for {rows} rows on a rank, and HCCL_BUFFSIZE is {size}.",
            f"Set HCCL_BUFFSIZE to {needed}, or lower {limited}'s --max-num-seqs.",
        )


def _ffn(service: ResolvedService, ffn: ResolvedRole) -> Findings:
    rows = command.ffn_limits(service)[1]["--max-num-seqs"]
    # Where the manifest gives no size, the operator sets one that is enough.
    if size := hccl.buffer_mib(ffn):
        yield from _buffer(service, ffn, FFN_BUFFER, rows, size)
    at_once = -(-rows // 2) if service.spec.decode.dbo.enabled else rows
    if at_once > hccl.MOST_MC2_ROWS:
        sequences = command.ffn_limits(service)[0]["--max-num-seqs"]
        yield FFN_ROWS.at(
            service.roles["decode"].field("--max-num-seqs"),
            f"An FFN rank can get {at_once} decode rows at once. Above {hccl.MOST_MC2_ROWS} it "
            "dispatches by all-to-all, and waits for its device in every layer.",
            f"Set --max-num-seqs to {max(1, sequences * hccl.MOST_MC2_ROWS // at_once)}, or add "
            "FFN ranks.",
        )


def check(service: ResolvedService) -> Findings:
    """Check the buffer and the rows of each role that dispatches by MC2."""
    for role in (role for role in service.roles.values() if hccl.uses_mc2(service, role)):
        if role.name == "ffn":
            yield from _ffn(service, role)
        else:
            rows = -(-batches.largest_step(service, role) // role.layout.tensor)
            size = hccl.buffer_mib(role) or hccl.DEFAULT_BUFFER_MIB
            yield from _buffer(service, role, BUFFER, rows, size)
