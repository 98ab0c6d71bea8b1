"""When a role's experts are reached by MC2, and the HCCL buffer that this needs.

The conditions are vllm-ascend's, in `select_moe_comm_method`. The formulas are those of
`moe_distribute_dispatch_v2` in CANN's ops-transformer.
"""

from typing import Final

from ascend_operator.engines import values
from ascend_operator.facts import chips
from ascend_operator.plan import batches, memory
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

BUFFER_VARIABLE: Final = "HCCL_BUFFSIZE"
DEFAULT_BUFFER_MIB: Final = 200
# vllm-ascend gives MC2 no more rows than this on a rank, whatever the chip takes.
_MOST_ENGINE_ROWS = 512
_MIB = 2**20
_BLOCK = 512
# fullmesh_v2 keeps the rest of each block for a flag.
_FULLMESH_V2_PAYLOAD = 480
_ROW_HEADER = 64


def _in_blocks(size: int, payload: int = _BLOCK) -> int:
    return -(-size // payload) * _BLOCK


def buffer_mib(role: ResolvedRole) -> int | None:
    """The role's HCCL_BUFFSIZE, if the manifest gives it as a number."""
    return values.as_integer(role.variables.get(BUFFER_VARIABLE))


def _expert_ranks(role: ResolvedRole) -> int:
    return role.layout.devices // role.layout.pipeline if role.layout.expert else 1


def _has_another_way(service: ResolvedService, role: ResolvedRole, chip: chips.Mc2) -> bool:
    """The fused and hierarchical kernels have limits of their own, and LoRA uses all-to-all."""
    algorithm = role.option("mc2_comm_alg")
    links = [role.variables.get(f"HCCL_INTRA_{link}_ENABLE") for link in ("PCIE", "ROCE")]
    return bool(
        values.as_integer(role.option("enable_fused_mc2"))
        or role.is_on("enable_fused_mc2")
        or values.as_integer(role.variables.get("VLLM_ASCEND_ENABLE_FUSED_MC2"))
        or role.is_on("enable_mc2_hierarchy_comm")
        or algorithm == "hierarchy"
        or (chip.over_roce and not algorithm and links == ["1", "0"])
        or role.settings.get("--enable-lora")
        or service.spec.model.adapters
    )


def mc2_of(service: ResolvedService, role: ResolvedRole) -> chips.Mc2 | None:
    """The chip's MC2, if this role's decode steps reach their experts by its plain kernels."""
    chip, experts, ranks = (
        chips.can(service.spec.accelerator).mc2,
        role.shape.experts,
        _expert_ranks(role),
    )
    if chip is None or not experts or not memory.loads_experts(service, role):
        return None
    fits = ranks >= chip.fewest_ranks and experts // ranks <= (chip.most_local_experts or experts)
    return chip if fits and not _has_another_way(service, role, chip) else None


def ffn_decode_rows(service: ResolvedService) -> int:
    """An FFN rank's --max-num-seqs, which is the most rows that its engine gives to MC2."""
    rows, chip = batches.ffn_limits(service)[1], mc2_of(service, service.roles["ffn"])
    return min(rows, chip.most_rows) if chip else rows


def mc2_rows(service: ResolvedService, role: ResolvedRole) -> int:
    """The most rows that the engine gives to MC2 on one rank. It tries that many at start-up."""
    with_prompts = role.is_on("enable_prefill_mc2")
    if role.name == "ffn":
        tokens = batches.ffn_limits(service)[0] if with_prompts else ffn_decode_rows(service)
    else:
        tokens = batches.limits(role)[0] if with_prompts else batches.largest_step(service, role)
    return min(-(-tokens // role.layout.tensor), _MOST_ENGINE_ROWS)


def mc2_buffer_mib(service: ResolvedService, role: ResolvedRole) -> int | None:
    """The HCCL_BUFFSIZE below which MC2 cannot take the role's largest step.

    None if the role does not use MC2, or the model is not known well enough.
    """
    shape, chip = role.shape, mc2_of(service, role)
    hidden, choices = shape.expert_hidden or shape.hidden, shape.experts_per_token
    if not (chip and hidden and shape.experts and choices):
        return None
    copies = role.option("eplb_config.num_redundant_experts")
    copies = copies or role.key("--eplb-config", "num_redundant_experts")
    experts, ranks = shape.experts + (values.as_integer(copies) or 0), _expert_ranks(role)
    rows = mc2_rows(service, role)
    if chip.over_roce:
        needed = rows * ranks * min(-(-experts // ranks), choices) * hidden * 4 + 4 * _MIB
    else:
        payload = _FULLMESH_V2_PAYLOAD if role.option("mc2_comm_alg") == "fullmesh_v2" else _BLOCK
        dispatched = experts * _in_blocks(2 * hidden + _ROW_HEADER, payload)
        needed = 2 * rows * (dispatched + choices * _in_blocks(2 * hidden))
    return -(-needed // _MIB)
