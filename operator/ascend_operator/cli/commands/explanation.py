"""What `aisctl explain` says of a service: its nodes, roles, pods and memory."""

from collections.abc import Iterable
from itertools import groupby

from ascend_operator.api.base import Object
from ascend_operator.api.roles import ROLES
from ascend_operator.api.spec import Parallelism
from ascend_operator.cli import terminal
from ascend_operator.lifecycle import scaling
from ascend_operator.plan import identity, layout, memory
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService
from ascend_operator.render import engine_pod


def instances(service: ResolvedService, role: str) -> int:
    """How many instances of a role a new service starts."""
    wanted = scaling.at_start(identity.controls(service.spec), service.roles)
    return wanted[ROLES[role].leader]


def nodes_needed(service: ResolvedService) -> int:
    """How many of the pool's nodes hold all pods, if the largest pods are placed first."""
    pool = service.pool
    pods = [
        member
        for role in service.roles
        for member in layout.members(service.spec, role, pool) * instances(service, role)
    ]
    nodes = 0
    # The free devices and the roles of each node that is not yet full.
    with_room: list[tuple[int, set[str]]] = []
    for pod in sorted(pods, key=lambda member: -member.devices):
        # On the host's network, two pods of one role would take the same ports.
        fitting = (
            node
            for node in with_room
            if node[0] >= pod.devices and not (pool.host_network and pod.role in node[1])
        )
        if node := next(fitting, None):
            with_room.remove(node)
        else:
            nodes, node = nodes + 1, (pool.devices_per_node, set())
        if node[0] > pod.devices:
            with_room.append((node[0] - pod.devices, node[1] | {pod.role}))
    return nodes


def cache_tokens(service: ResolvedService, role: ResolvedRole) -> int | None:
    """The most tokens that one data-parallel rank's KV cache can hold, or None if unknown."""
    need = memory.of(service, role)
    if need is None or not need.cache.estimate:
        return None
    room = role.count("--kv-cache-memory-bytes") or need.budget - need.weights.estimate
    return max(0, int(room * need.tokens / need.cache.estimate))


def parallelism_words(sizes: Parallelism) -> str:
    """Write a layout as `data 2, tensor 8, expert`."""
    given = {"data": 1, "tensor": 1} | sizes.model_dump(exclude_defaults=True)
    return ", ".join(key if size is True else f"{key} {size}" for key, size in given.items())


def _memory(service: ResolvedService, role: ResolvedRole) -> Object | None:
    if (need := memory.of(service, role)) is None:
        return None
    return {
        "weightBytes": round(need.weights.estimate),
        "minimumWeightBytes": round(need.weights.floor),
        "longestRequestTokens": need.tokens,
        "longestRequestBytes": round(need.cache.estimate),
        "budgetBytes": round(need.budget),
        "kvCacheTokens": cache_tokens(service, role),
    }


def _host_memory(service: ResolvedService, member: layout.Member) -> str:
    """What the engine's container requests, with the user's podTemplate."""
    containers = engine_pod.template(service, member, [member])["spec"]["containers"]
    (engine,) = (c for c in containers if c["name"] == engine_pod.CONTAINER)
    return str(engine.get("resources", {}).get("requests", {}).get("memory", "-"))


def _role(service: ResolvedService, role: ResolvedRole) -> Object:
    spec = service.spec
    return {
        "instances": instances(service, role.name),
        "devicesPerInstance": role.layout.devices,
        "graphMode": spec.graph_mode(role.name),
        "parallelism": role.layout.dump(),
        "pods": [
            {
                "devices": member.devices,
                "hostMemory": _host_memory(service, member),
                "dataRanks": list(member.ranks),
                "podsPerRank": member.pods_per_rank,
                "ports": {
                    use: at for use, at in layout.listening_ports(spec, member).items() if at
                },
            }
            for member in layout.members(spec, role.name, service.pool)
        ],
        "memoryPerDevice": _memory(service, role),
    }


def data(service: ResolvedService) -> Object:
    """The explanation for -o json. The text is made from it."""
    spec = service.spec
    roles = {name: _role(service, role) for name, role in service.roles.items()}
    return {
        "name": service.name,
        "model": spec.model.uri,
        "accelerator": spec.accelerator,
        "pool": service.pool.name,
        "devices": sum(role["instances"] * role["devicesPerInstance"] for role in roles.values()),
        "nodes": nodes_needed(service),
        "kvConnector": spec.kv_connector,
        "ffnConnector": spec.ffn and spec.ffn.connector,
        "dbo": spec.decode.dbo.enabled,
        "roles": roles,
    }


def _spans(numbers: Iterable[int]) -> str:
    runs = groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0])
    ends = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in ends)


def _roles_table(roles: Object) -> str:
    header = ("ROLE", "INSTANCES", "PODS EACH", "DEVICES EACH", "DEVICES IN ALL", "GRAPH MODE")
    rows = []
    for name, role in roles.items():
        count, each = role["instances"], role["devicesPerInstance"]
        sizes = parallelism_words(Parallelism.model_validate(role["parallelism"]))
        rows.append((name, count, len(role["pods"]), each, count * each, role["graphMode"], sizes))
    return terminal.table((*header, "PARALLELISM"), rows)


def _pods_table(roles: Object) -> str:
    rows = []
    for name, role in roles.items():
        for number, pod in enumerate(role["pods"]):
            ports = ", ".join(f"{use} {_spans(numbers)}" for use, numbers in pod["ports"].items())
            ranks, parts = _spans(pod["dataRanks"]), pod["podsPerRank"]
            if parts > 1:
                ranks += f" (part {number % parts + 1} of {parts})"
            rows.append((f"{name} {number}", pod["devices"], pod["hostMemory"], ranks, ports))
    return terminal.table(("POD", "DEVICES", "HOST MEMORY", "DATA RANKS", "PORTS"), rows)


def _memory_table(roles: Object, lacking: str) -> str:
    def gib(size: float) -> str:
        return f"{size / memory.GIB:.1f}"

    rows = []
    for name, role in roles.items():
        if (need := role["memoryPerDevice"]) is None:
            return f"Memory per device is unknown: {lacking}."
        weights, request = need["weightBytes"], need["longestRequestBytes"]
        budget, tokens = need["budgetBytes"], need["kvCacheTokens"]
        longest = f"{gib(request)} ({need['longestRequestTokens']} tokens)"
        rows.append(
            (
                name,
                f"{gib(weights)} (at least {gib(need['minimumWeightBytes'])})",
                longest if ROLES[name].serves else "-",
                gib(budget),
                gib(budget - weights - request),
                "-" if tokens is None else f"at most {tokens:,}",
            )
        )
    header = ("GiB PER DEVICE", "WEIGHTS", "ONE LONGEST REQUEST", "BUDGET", "LEFT")
    return terminal.table((*header, "KV TOKENS PER DATA RANK"), rows)


def text(service: ResolvedService) -> str:
    """The explanation for people: a heading and three tables."""
    found = data(service)
    roles, nodes = found["roles"], found["nodes"]
    heading = (
        f"{found['name']}: {found['model']} on {found['devices']} x {found['accelerator']}, "
        f"in {nodes} node{'' if nodes == 1 else 's'} of pool {found['pool']}"
    )
    if found["kvConnector"]:
        heading += f", KV by {found['kvConnector']}"
    if found["ffnConnector"]:
        heading += f", FFN over {found['ffnConnector']}{' with DBO' if found['dbo'] else ''}"
    lacking = "the model's files do not say" if service.facts else "give --model-config"
    tables = (_roles_table(roles), _pods_table(roles), _memory_table(roles, lacking))
    return "\n\n".join((heading, *tables)) + "\n"
