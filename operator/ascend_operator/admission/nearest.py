"""The layout nearest to a refused one that every rule accepts."""

import heapq
import itertools
import json
import math
from collections.abc import Iterable, Iterator

from ascend_operator.admission import topics
from ascend_operator.admission.findings import Finding
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE, MAX_REPLICAS, Parallelism, Scaling
from ascend_operator.plan.resolved import ResolvedRole, ResolvedService

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128)
_WIDEST_TENSOR = 32
_MOST_COMBINATIONS = 2000
# The cost of doubling or halving each size. A new pipeline changes the most about a service.
_COSTS = {
    "data": 1.0,
    "tensor": 1.0,
    "pipeline": 2.5,
    "prefill_context": 1.0,
    "decode_context": 1.0,
}
_DEVICES_COST = 0.5
_EXPERT_COST = 0.4
# Of two equally near layouts, change prefill's or the FFN's: decode's sets the token rate.
_DECODE_WEIGHT = 1.01
# A layout that only just passes is a poor thing to advise.
_TIGHT_COST = 2.0
# A model with experts gets a layout that is slow for it only if no other passes: one without
# expert parallelism, or whose tensor ranks talk across nodes in every layer.
_SLOW_COST = 100.0
# Running every rule is much slower than running those about layouts.
_MOST_FULL_CHECKS = 40
_Option = tuple[float, Parallelism]


def _candidates(service: ResolvedService, role: ResolvedRole) -> list[_Option]:
    given, shape = role.layout, role.shape
    attention = service.spec.decode.parallelism.data * service.spec.decode.parallelism.tensor
    sharing = [n for n in range(1, 65) if attention % n == 0] if role.name == "ffn" else []
    widths = range(1, _WIDEST_TENSOR + 1)
    tensors = [n for n in widths if (shape.heads or _WIDEST_TENSOR) % n == 0]
    choices = {
        "data": {given.data, *_POWERS, *sharing} if not shape.dense else {1},
        "tensor": {given.tensor, *tensors} if role.name != "ffn" else {1},
        "pipeline": {given.pipeline, 1, 2, 4},
        "prefill_context": {given.prefill_context, 1},
        "decode_context": {given.decode_context, 1},
    }
    found = []
    for sizes in itertools.product(*map(sorted, choices.values())):
        changes = dict(zip(choices, sizes, strict=True))
        cost = sum(_COSTS[k] * abs(math.log2(n / getattr(given, k))) for k, n in changes.items())
        for expert in {given.expert, bool(shape.experts), False}:
            layout = given.model_copy(update={**changes, "expert": expert})
            if layout.devices <= MAX_DEVICES_PER_ROLE:
                total = cost + _DEVICES_COST * abs(math.log2(layout.devices / given.devices))
                if expert != given.expert:
                    total += _EXPERT_COST
                if shape.experts and total:
                    if not expert and layout.devices > 1:
                        total += _SLOW_COST
                    if layout.tensor > service.pool.devices_per_node:
                        total += _SLOW_COST
                found.append((total * (_DECODE_WEIGHT if role.name == "decode" else 1), layout))
    return sorted(found, key=lambda option: option[0])


class _Options:
    """One role's layouts that pass on their own, nearest first, checked only when asked for."""

    def __init__(
        self, service: ResolvedService, role: ResolvedRole, known: set[tuple[str, str]]
    ) -> None:
        self._found: list[_Option] = []
        self._rest = self._passing(service, role, known)

    @staticmethod
    def _passing(
        service: ResolvedService, role: ResolvedRole, known: set[tuple[str, str]]
    ) -> Iterator[_Option]:
        tight: list[_Option] = []
        for cost, layout in _candidates(service, role):
            while tight and tight[0][0] <= cost:
                yield tight.pop(0)
            changed = service.with_layouts({role.name: layout})
            findings = list(topics.check_role_layout(changed, role.name))
            if not _passes(service, findings, known):
                continue
            if cost and any(finding.severity == "warning" for finding in findings):
                tight.append((cost + _TIGHT_COST, layout))
            else:
                yield cost, layout
        yield from tight

    def at(self, index: int) -> _Option | None:
        self._found += itertools.islice(self._rest, max(0, index + 1 - len(self._found)))
        return self._found[index] if index < len(self._found) else None


def _passes(
    service: ResolvedService, findings: Iterable[Finding], known: set[tuple[str, str]]
) -> bool:
    """Errors that were there before, and that no layout causes, have fixes of their own."""
    return all(
        finding.severity == "warning"
        or (finding.rule in service.spec.waive and topics.BY_ID[finding.rule].waivable)
        or (finding.rule, finding.field) in known
        for finding in findings
    )


def layouts(service: ResolvedService, errors: list[Finding]) -> dict[str, Parallelism] | None:
    """The nearest layout of every role, since a change to one can force a change to another."""
    known = {(e.rule, e.field) for e in errors if not topics.BY_ID[e.rule].about_layout}
    options = [_Options(service, role, known) for role in service.roles.values()]
    waiting: list[tuple[float, tuple[int, ...], list[Parallelism]]] = []
    seen = set()

    def consider(indices: tuple[int, ...]) -> None:
        chosen = [o for role, index in zip(options, indices, strict=True) if (o := role.at(index))]
        if len(chosen) == len(options) and indices not in seen:
            seen.add(indices)
            heapq.heappush(waiting, (sum(c for c, _ in chosen), indices, [p for _, p in chosen]))

    consider((0,) * len(options))
    full_checks = 0
    while waiting and len(seen) < _MOST_COMBINATIONS and full_checks < _MOST_FULL_CHECKS:
        _, indices, chosen = heapq.heappop(waiting)
        found = dict(zip(service.roles, chosen, strict=True))
        changed = service.with_layouts(found)
        if _passes(service, topics.check_layouts_together(changed), known):
            if _passes(service, topics.check_all(changed), known):
                return found
            full_checks += 1
        for place in range(len(indices)):
            consider(tuple(index + (at == place) for at, index in enumerate(indices)))
    return None


def advice(service: ResolvedService, errors: list[Finding]) -> str:
    """The fix for every error about a layout."""
    found = layouts(service, errors)
    if found is None:
        return "No layout nearby passes: use devices with more memory, or fewer features."
    steps = []
    for name, layout in found.items():
        role = service.roles[name]
        if layout == role.layout:
            continue
        sizes = layout.model_dump(exclude_defaults=True) or {"tensor": 1}
        written = json.dumps(sizes).replace('"', "")
        steps.append(f"{role.layout_field} to {written}")
        unbounded = service.spec.scaling == Scaling()
        if role.shape.dense and role.layout.data > 1 and name != "ffn" and unbounded:
            replicas = (getattr(role.engine, "replicas", None) or 1) * role.layout.data
            steps.append(f"spec.{name}.replicas to {min(replicas, MAX_REPLICAS)}")
    return f"Set {' and '.join(steps)}, the nearest layout that passes."
