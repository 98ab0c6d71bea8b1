"""The KV pool"""

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.admission.rules import pooling
from ascend_operator.facts import chips
from ascend_operator.plan import kv_pool
from ascend_operator.plan.resolved import ResolvedService
from ascend_runtime.guard.kv_pool import CONFIG_VARIABLE, SEED_VARIABLE

SUPPORT = Rule(
    "kv-pool-support",
    "A KV pool is on a chip that has KV connectors, and holds the prompts of a generating model. "
    "Beside an FFN role it needs a prefill role.",
)
OWNED = Rule("kv-pool-owned", "No variable sets the pool's keys, master or size.")

_OWNERS = {
    SEED_VARIABLE: "It keeps revisions from reading each other's entries.",
    CONFIG_VARIABLE: "The operator writes the store's configuration.",
    "MOONCAKE_MASTER": "The operator runs the pool's master.",
    "MOONCAKE_GLOBAL_SEGMENT_SIZE": "spec.kvPool.memoryGiPerDevice sets the size.",
}
_REMOVE = "Remove spec.kvPool."


def check(service: ResolvedService) -> Findings:
    """The rules for a service with `kvPool`."""
    spec, name = service.spec, kv_pool.role_in(service.spec)
    if name is None:
        return
    role = service.roles[name]
    if not chips.can(spec.accelerator).kv_transfer:
        yield SUPPORT.at("spec.kvPool", f"{spec.accelerator} has no KV connector.", _REMOVE)
    if kv_pool.CONNECTOR not in service.profile.kv_connectors:
        message = f"vllm-ascend {service.profile.release} has no {kv_pool.CONNECTOR}."
        yield SUPPORT.at("spec.kvPool", message, _REMOVE)
    if pooling.asked_for(role) or pooling.is_default(service, role):
        yield SUPPORT.at("spec.kvPool", "A pooling model keeps no KV cache to share.", _REMOVE)
    if spec.ffn and name == "decode":
        message = "A decode role whose FFN runs apart cannot save to the pool."
        yield SUPPORT.at("spec.kvPool", message, f"Add spec.prefill. Or: {_REMOVE}")
    given = {*role.variables, *(variable.name for variable in role.engine.env)}
    for variable in sorted(given & _OWNERS.keys()):
        yield OWNED.at(f"spec.{name}.env", f"{variable} is set. {_OWNERS[variable]}", "Remove it.")
