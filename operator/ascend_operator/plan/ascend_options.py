"""The keys of --additional-config that the operator sets where the manifest does not."""

from ascend_operator.facts import chips
from ascend_operator.plan.layout import Member
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

LARGEST_FUSED_BATCH = 1024


def _frees_prefill_weights(service: ResolvedService, role: ResolvedRole) -> bool:
    """Whether decode would die on a prompt that it computes itself, as after a preemption.

    The fused MLA preprocess frees the weights for that on a KV consumer with small batches. The
    recompute scheduler hands such a request back to the router, so it needs none.
    """
    batch = role.count("--max-num-batched-tokens")
    return (
        role.name == "decode"
        and service.spec.prefill is not None
        and service.quantization is not None
        and role.shape.latent_rank is not None
        and (role.option("enable_mlapo") is None or role.is_on("enable_mlapo"))
        and batch is not None
        and batch <= LARGEST_FUSED_BATCH
        and not role.is_on("recompute_scheduler_enable")
    )


def defaults(service: ResolvedService, member: Member) -> dict[str, bool]:
    """The options for one pod, among those that the engine's release has."""
    role, options = service.roles[member.role], {}
    if _frees_prefill_weights(service, role):
        options["mlapo_keep_prefill_weights"] = True
    # A3's binder divides all CPUs among the devices that a container sees, so two pods on one
    # node would pin the same cores.
    slices = chips.can(service.spec.accelerator).binds_cpus_by_slice
    if slices and member.devices < service.pool.devices_per_node:
        options["enable_cpu_binding"] = False
    return {
        key: value
        for key, value in options.items()
        if key in service.profile.additional_config and role.option(key) is None
    }
