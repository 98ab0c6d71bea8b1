"""The rule modules, in the order of the rules page.

A module's docstring is its heading there. It has `Rule` constants, and any of three functions:

- `check(service)`, for what no layout affects;
- `check_layout(service, role)`, which looks at no other role's layout;
- `check_layouts(service)`, for what the roles' layouts must have in common.
"""

from collections.abc import Callable
from typing import Final

from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.admission.rules import (
    adapters,
    arguments,
    ascend_options,
    basics,
    engine_limits,
    expert_dispatch,
    exposure,
    ffn,
    kv_pool,
    kv_transfer,
    layer_partition,
    memory,
    model,
    model_cache,
    nodes,
    operations,
    parallelism,
    pod_templates,
    pooling,
    quantization,
    runtime,
    schema,
    speculation,
    variables,
    waivers,
)
from ascend_operator.plan.resolved import ResolvedService

MODULES: Final = (
    *(schema, basics, model, model_cache, quantization, adapters, pooling),
    *(parallelism, layer_partition),
    *(memory, kv_transfer, kv_pool, ffn, expert_dispatch, speculation, arguments, engine_limits),
    *(ascend_options, variables, pod_templates, nodes, runtime, operations, exposure, waivers),
)
RULES: Final = {
    module: [rule for rule in vars(module).values() if isinstance(rule, Rule)] for module in MODULES
}
BY_ID: Final = {rule.id: rule for rules in RULES.values() for rule in rules}


def _functions(name: str) -> list[Callable[..., Findings]]:
    return [vars(module)[name] for module in MODULES if name in vars(module)]


_CHECKS = _functions("check")
_ROLE_CHECKS = _functions("check_layout")
_JOINT_CHECKS = _functions("check_layouts")


def check_role_layout(service: ResolvedService, role: str) -> Findings:
    """What one role's layout decides, so that each role's candidates can be sifted alone."""
    for check in _ROLE_CHECKS:
        yield from check(service, service.roles[role])


def check_layouts_together(service: ResolvedService) -> Findings:
    """What the roles' layouts decide together."""
    for check in _JOINT_CHECKS:
        yield from check(service)


def check_all(service: ResolvedService) -> Findings:
    """Every rule that reads a resolved service."""
    for role in service.roles:
        yield from check_role_layout(service, role)
    yield from check_layouts_together(service)
    for check in _CHECKS:
        yield from check(service)
