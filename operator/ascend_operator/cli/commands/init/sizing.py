"""A layout from memory alone: the smallest instance that holds the model."""

from collections.abc import Iterator
from itertools import takewhile

from ascend_operator.admission import topics
from ascend_operator.api.base import Object
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE, Parallelism
from ascend_operator.cli.commands.init.request import Request, count, errors
from ascend_operator.cli.errors import CommandError
from ascend_operator.plan import memory
from ascend_operator.plan.resolved import ResolvedService

# An instance is roomy if a rank's KV cache holds this many longest requests.
_ROOMY_REQUESTS = 4
# Of the memory budget, what is left for weights and KV cache beside activations.
_USABLE = 0.9
# Upstream's guides prefer TP4 for an MoE model's attention.
_MOE_TENSOR_SIZES = (4, 8, 2, 16, 1)


class NoRoomError(CommandError):
    """The nodes cannot hold the instances."""


def holds(service: ResolvedService, requests: int) -> bool:
    """Whether each rank has room for its weights and for this many longest requests."""
    needs = (memory.of(service, role) for role in service.roles.values())
    return all(
        need and need.weights.estimate + requests * need.cache.estimate <= need.budget * _USABLE
        for need in needs
    )


def _layouts(service: ResolvedService) -> Iterator[Parallelism]:
    """From the fewest devices up. Tensor parallelism never leaves a node."""
    per_node = service.pool.devices_per_node
    parts = [part for part in range(1, per_node) if per_node % part == 0]
    for devices in (*parts, *range(per_node, MAX_DEVICES_PER_ROLE + 1, per_node)):
        if service.shape.experts:
            for tensor in _MOE_TENSOR_SIZES:
                if devices % tensor == 0 and per_node % tensor == 0:
                    yield Parallelism(data=devices // tensor, tensor=tensor, expert=True)
            continue
        for tensor in (per_node, *reversed(parts)):
            if devices % tensor == 0 and devices // tensor <= (service.shape.layers or 1):
                yield Parallelism(tensor=tensor, pipeline=devices // tensor)


def _passing(service: ResolvedService, requests: int, most_devices: int) -> Iterator[Parallelism]:
    for sizes in takewhile(lambda sizes: sizes.devices <= most_devices, _layouts(service)):
        trial = service.with_layouts(dict.fromkeys(service.roles, sizes))
        if holds(trial, requests) and not errors(topics.check_all(trial)):
            yield sizes


def _nodes_for(service: ResolvedService, sizes: Parallelism) -> int:
    return -(-len(service.roles) * sizes.devices // service.pool.devices_per_node)


def _no_room(request: Request, service: ResolvedService, need: memory.Footprint) -> NoRoomError:
    larger = next(_passing(service, 1, MAX_DEVICES_PER_ROLE), None)
    nodes = larger and _nodes_for(service, larger)
    twice = ", once for prefill and once for decode" if service.spec.prefill else ""
    return NoRoomError(
        f"The model does not fit {count(request.nodes, f'{service.pool.accelerator} node')}: its "
        f"weights take about {need.weights.estimate / memory.GIB:,.0f} GiB{twice}, beside the KV "
        f"cache of one request of {need.tokens} tokens. "
        + (f"It fits {nodes} nodes: give --nodes {nodes}." if nodes else "No layout holds it.")
        + " A quantised checkpoint or a shorter --max-length needs less."
    )


def smallest(request: Request, spec: Object) -> Object:
    """The spec with a layout, which is the same for each of its roles."""
    service = request.resolved(spec)
    if (need := memory.of(service, service.roles["decode"])) is None:
        raise CommandError(
            "The model's files do not say how large it is. Give its whole folder as --model-config."
        )
    available = request.nodes * service.pool.devices_per_node // len(service.roles)
    experts = service.shape.experts or 0
    ample = _passing(service, _ROOMY_REQUESTS, available)
    roomy = next((sizes for sizes in ample if experts % sizes.devices == 0), None)
    if not (sizes := roomy or next(_passing(service, 1, available), None)):
        raise _no_room(request, service, need)
    requests = count(_ROOMY_REQUESTS if roomy else 1, "longest request")
    why = f"An instance has {count(sizes.devices, 'device')}: the fewest that hold the weights "
    why += f"and, on each rank, the KV cache of {requests}."
    if sizes.expert:
        why += f" The experts are spread {'evenly ' if roomy else ''}over all of them."
    request.remarks.append(f"{why} Tensor parallelism stays within a node.")
    parallelism = sizes.model_dump(exclude_defaults=True)
    layout = {"parallelism": parallelism} if parallelism else {}
    return spec | {role: layout | spec[role] for role in service.roles}
