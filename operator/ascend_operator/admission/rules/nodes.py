"""Nodes and their scheduler"""

from ascend_operator.admission.findings import Findings, Rule, correction, one_of, quote
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE
from ascend_operator.facts.chips import CHIPS
from ascend_operator.facts.pools import NodePool
from ascend_operator.facts.volcano import POLICIES
from ascend_operator.plan import layout
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import engine_pod

POLICY = Rule(
    "volcano-policy",
    "A pool under Volcano has a `policy` that MindCluster's plugin knows.",
    waivable=True,
)
PRIVILEGED = Rule(
    "privileged-part-of-node", "A privileged engine pod takes a whole node.", waivable=True
)


def _policy(pool: NodePool) -> Findings:
    chip = CHIPS[pool.accelerator]
    if not (pool.volcano and chip.sized_by_policy):
        return
    setting = f"pools.{pool.name}.policy in the Helm values"
    if pool.policy is None and chip.needs_policy and pool.resource_name == chip.resource_name:
        message = f"Pool {pool.name} has no policy, which Volcano needs for {pool.accelerator}."
        yield POLICY.at("spec.pool", message, f"Set {setting}, such as chip8-node8.")
    elif pool.policy is not None and pool.policy not in POLICIES:
        message = f"Pool {pool.name} has the unknown policy {quote(pool.policy)}."
        choice = correction(pool.policy, POLICIES, f"Use {one_of(POLICIES)}.")
        yield POLICY.at("spec.pool", message, f"Change {setting}. {choice}")


def _privileged_container(template: object) -> int | None:
    """The template may have any shape here, since another rule reports a wrong one."""
    match template:
        case {"spec": {"containers": list(containers)}}:
            for index, container in enumerate(containers):
                match container:
                    case {"name": engine_pod.CONTAINER, "securityContext": {"privileged": True}}:
                        return index
    return None


def _role(service: ResolvedService, name: str) -> Findings:
    role, pool = service.roles[name], service.pool
    members = layout.members(service.spec, name, pool)
    index, devices = _privileged_container(role.engine.pod_template), members[0].devices
    if index is not None and devices < pool.devices_per_node:
        yield PRIVILEGED.at(
            f"spec.{name}.podTemplate.spec.containers[{index}].securityContext.privileged",
            f"A privileged container sees all {pool.devices_per_node} NPUs of its node. This pod "
            f"holds {devices}, and its ranks would use those of other pods.",
            "Remove it: the Ascend container runtime gives the pod its devices.",
        )


def check(service: ResolvedService) -> Findings:
    """Judge the pool's Volcano policy, and how each role's pods lie on nodes."""
    yield from _policy(service.pool)
    for name, role in service.roles.items():
        if role.layout.devices <= MAX_DEVICES_PER_ROLE:
            yield from _role(service, name)
