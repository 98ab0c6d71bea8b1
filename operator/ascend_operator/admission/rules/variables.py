"""Environment variables

These hold in `env` and in a `podTemplate`'s container alike.
"""

import re
from itertools import islice

from ascend_operator.admission import other_releases, pod_shape
from ascend_operator.admission.findings import MOST_OF_A_KIND, Findings, Rule, quote
from ascend_operator.api.base import Object
from ascend_operator.api.roles import ROLES
from ascend_operator.engines import images, values
from ascend_operator.engines.profile import named
from ascend_operator.engines.releases import SYNONYMS
from ascend_operator.plan import ports, sources
from ascend_operator.plan.resolved import ResolvedService
from ascend_runtime import contract

SYNTAX = Rule("env-syntax", "A variable has a valid name, is given once, and has one source.")
OWNED = Rule("env-owned", "No variable sets what the operator or the node sets.")
SECRET = Rule("env-secret", "No token, key or password is a literal value.")
PORTS = Rule("env-ports", "HCCL's and Mooncake's ports are not moved onto ports that are in use.")
CONFLICT = Rule(
    "env-conflict",
    "Graphs go without `TASK_QUEUE_ENABLE=2`, and an FFN role without `RANK_TABLE_FILE`.",
)
LITERAL = Rule("env-not-expanded", "A library path does not count on a shell.", "warning")
REPLACED = Rule("env-replaced", "No variable has a value that the engine replaces.", "warning")
IGNORED = Rule(
    "env-ignored",
    f"No variable is one that {images.FIRST_RELEASE} reads and the service's release does not.",
    waivable=True,
)
UNREAD = Rule("env-unread", "The engine reads each variable that is named like its own.", "warning")

_OURS = "Remove it."
_OWNERS = {
    contract.VISIBLE_DEVICES: "Remove it. Devices are numbered from 0 in each container.",
    "ASCEND_VISIBLE_DEVICES": "Remove it. The device plugin chooses the devices.",
    "SOC_VERSION": "Set spec.accelerator; its image sets this.",
    **dict.fromkeys((contract.POD_ADDRESS, "HCCL_IF_IP"), "Remove it. It is the pod's address."),
    **dict.fromkeys(contract.INTERFACE_VARIABLES, "Set the pool's interface in the Helm values."),
    "VLLM_USE_V2_MODEL_RUNNER": "Set spec.runtime.modelRunner.",
    "VLLM_ENGINE_READY_TIMEOUT_S": "Set spec.timeouts.startupSeconds.",
    "VLLM_API_KEY": "Set spec.router.apiKeySecret; only the router checks keys.",
    "VLLM_PLUGINS": "Remove it. A list would leave out plugins that vllm-ascend needs.",
    "VLLM_PORT": "Remove it. The engines of one pod would share these ports.",
}
_OWNED_PREFIXES = ("AIS_", "ASCEND_SANDBOX_", "VLLM_DP_")
_SECRET_NAME = re.compile(r"(^|_)(TOKEN|API_KEY|PASSWORD|SECRET|SECRET_KEY|SECRET_ACCESS_KEY)$")
_HUB_TOKENS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "MODELSCOPE_API_TOKEN")
# How many ports each takes, from the one that it names.
_PORT_SPANS = {"HCCL_IF_BASE_PORT": 32, "HCCL_HOST_SOCKET_PORT_RANGE": 1, "ASCEND_BASE_PORT": 1700}
_SHORTEST_STEP_TIMEOUT = 1836


def _is_owned(name: str) -> bool:
    """Whether the operator or the node sets this variable."""
    return name in _OWNERS or name.startswith(_OWNED_PREFIXES)


def _unread(service: ResolvedService, name: str, field: str) -> Findings:
    profile = service.profile
    engines_own = name.startswith("VLLM_") or any(name in names for names in SYNONYMS)
    if not engines_own or profile.has(name):
        return
    fix = other_releases.fix(profile, name)
    # Any other has had no effect on any of our images, and upstream's own tests still set some.
    rule = IGNORED if named(images.FIRST_RELEASE).has(name) else UNREAD
    message = f"vllm-ascend {profile.release} does not read {quote(name)}."
    yield rule.at(field, message, fix or "Remove it, or check its spelling.")


def _ports(name: str, value: str, field: str) -> Findings:
    for part in value.split(","):
        ends = [int(number) for number in re.findall(r"\d{1,9}", part)]
        if not ends:
            continue
        first, last = ends[0], ends[-1] + _PORT_SPANS[name] - 1
        taken = {"the operator's plan": ports.PLANNED, **ports.RESERVED}
        del taken["Mooncake's Ascend transport" if name == "ASCEND_BASE_PORT" else "HCCL"]
        for user, used in taken.items():
            if first < used.stop and last >= used.start:
                message = f"Ports {first} to {last} overlap {used.start} to {used[-1]}, of {user}."
                yield PORTS.at(field, message, f"Remove {name}, or choose ports from 61000 up.")
                return


def _literal(service: ResolvedService, name: str, value: str, field: str) -> Findings:
    if _SECRET_NAME.search(name.upper()) and value and values.as_integer(value) is None:
        fix = "set spec.model.tokenSecret" if name in _HUB_TOKENS else "use valueFrom.secretKeyRef"
        message = f"{quote(name)} would show the secret to whoever can read the pod."
        yield SECRET.at(field, message, f"Put it in a Secret, and {fix}.")
    elif name in _PORT_SPANS:
        yield from _ports(name, value, field)
    elif name in ("LD_PRELOAD", "LD_LIBRARY_PATH", "PATH", "PYTHONPATH") and "$" in value:
        yield LITERAL.at(field, f"No shell expands the $ in {name}.", "Write the whole value.")
    elif name == "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS":
        if (values.as_integer(value) or 0) < _SHORTEST_STEP_TIMEOUT:
            message = f"vllm-ascend replaces a value under {_SHORTEST_STEP_TIMEOUT} with 3000."
            yield REPLACED.at(field, message, "Raise it, or use spec.timeouts.stallSeconds.")
    elif name == "VLLM_USE_MODELSCOPE":
        hubs = {source.location.scheme for source in sources.every(service.spec)}
        if ("hf" if value.lower() == "true" else "modelscope") in hubs:
            yield OWNED.at(field, f"{name} names another hub than the model's URI.", _OURS)


def _conflicts(service: ResolvedService, role: str, variable: Object, field: str) -> Findings:
    spec, name = service.spec, variable["name"]
    queues_deeply = name == "TASK_QUEUE_ENABLE" and str(variable.get("value")).strip() == "2"
    if queues_deeply and spec.graph_mode(role) != "Eager":
        message = "torch-npu captures no graph with TASK_QUEUE_ENABLE=2."
        owner = ROLES[role].leader
        yield CONFLICT.at(field, message, f"Set it to 1, or spec.{owner}.graphMode to Eager.")
    if name == "RANK_TABLE_FILE" and spec.uses_ffn_connector(role):
        message = "HCCL would build the groups of attention and FFN ranks from that rank table."
        yield CONFLICT.at(field, message, "Remove it. The ranks find each other without one.")


def check_list(service: ResolvedService, role: str, variables: list[Object], path: str) -> Findings:
    """Check one list of variables of an engine role or of the router."""
    seen = set()
    for index, variable in enumerate(variables):
        field, name, value = f"{path}[{index}]", variable["name"], variable.get("value")
        if _is_owned(name):
            yield OWNED.at(field, f"{quote(name)} is set for the pod.", _OWNERS.get(name, _OURS))
        elif name in seen:
            yield SYNTAX.at(field, f"{quote(name)} is given twice.", "Keep one.")
        elif value is not None:
            yield from _literal(service, name, value, field)
        if role in service.roles and not _is_owned(name):
            yield from _conflicts(service, role, variable, field)
            yield from _unread(service, name, field)
        seen.add(name)


def check(service: ResolvedService) -> Findings:
    """Check each role's `env`."""
    for role in service.roles.values():
        path, variables = f"spec.{role.name}.env", [item.dump() for item in role.engine.env]
        for fault in islice(pod_shape.faults(variables, "[]V1EnvVar", path), MOST_OF_A_KIND):
            yield SYNTAX.at(*fault)
        yield from check_list(service, role.name, variables, path)
