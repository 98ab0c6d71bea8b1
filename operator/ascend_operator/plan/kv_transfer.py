"""The --kv-transfer-config of each role."""

from typing import Any

from ascend_operator.api.roles import ROLES
from ascend_operator.api.spec import KvTransfer, Parallelism
from ascend_operator.facts import chips
from ascend_operator.plan import kv_pool, ports
from ascend_operator.plan.resolved import ResolvedService
from ascend_runtime import contract


def _pull(service: ResolvedService, role: str) -> dict[str, Any] | None:
    """The connector by which decode pulls from prefill."""
    spec, connector = service.spec, service.kv_connector
    if spec.prefill is None or connector is None or not ROLES[role].kv_role:
        return None

    def sizes(parallelism: Parallelism) -> dict[str, int]:
        pipeline = {"pp_size": parallelism.pipeline} if parallelism.pipeline > 1 else {}
        return {"dp_size": parallelism.data, "tp_size": parallelism.tensor, **pipeline}

    extra = dict((spec.kv_transfer or KvTransfer()).extra_config)
    if folder := chips.can(spec.accelerator).link_folder:
        extra.setdefault("ascend_local_comm_res_path", folder)
    if connector.through_host:
        extra["d2rh_zmq_port"] = ports.D2H_WORKERS
        extra["d2rh_scheduler_ready_port"] = ports.D2H_SCHEDULERS
    for side, engine in (("prefill", spec.prefill), ("decode", spec.decode)):
        given = extra.get(side)
        extra[side] = {**(given if isinstance(given, dict) else {}), **sizes(engine.parallelism)}
    from_plugin = connector.through_host and service.profile.behaviour.d2h_needs_plugin
    return {
        "kv_connector": spec.kv_connector,
        **({"kv_connector_module_path": contract.D2H_CONNECTOR_MODULE} if from_plugin else {}),
        "kv_role": ROLES[role].kv_role,
        "kv_port": ports.BY_ROLE[role].kv,
        "kv_connector_extra_config": extra,
    }


def config(service: ResolvedService, role: str) -> dict[str, Any] | None:
    """None for a role that moves no KV."""
    pull = _pull(service, role)
    if role != kv_pool.role_in(service.spec):
        return pull
    kv_role = pull["kv_role"] if pull else "kv_both"
    store = {
        "kv_connector": kv_pool.CONNECTOR,
        "kv_role": kv_role,
        # A step that loads saves nothing, so only load_async shares a chat's later turns.
        "kv_connector_extra_config": {"backend": "mooncake", "load_async": True},
    }
    # Blocks go with the instance that held them. vllm-ascend cannot recompute a hybrid model's.
    policy = {} if service.roles[role].shape.hybrid else {"kv_load_failure_policy": "recompute"}
    if pull is None:
        return store | policy
    # vllm-ascend reads the roles' sizes from the outer configuration too.
    sizes = {side: pull["kv_connector_extra_config"][side] for side in ("prefill", "decode")}
    return {
        "kv_connector": "MultiConnector",
        "kv_role": kv_role,
        "kv_connector_extra_config": {"connectors": [pull, store], **sizes},
        **policy,
    }
