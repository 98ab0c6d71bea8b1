"""Rollouts, scaling and the router"""

import math

from ascend_operator.admission import hostnames
from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.api.spec import MAX_REPLICAS, Role, Spec, Targets
from ascend_operator.plan.resolved import ResolvedService

ROLLOUT_STUCK = Rule("rollout-stuck", "`maxSurge` or `maxUnavailable` is above 0.")
NO_PATH = Rule("no-serving-path", "No role is fixed at 0 replicas while others run.", "warning")
SCALING = Rule("scaling-bounds", "`scaling` has a prefill role, and some replica counts meet it.")
AUTOSCALE = Rule(
    "autoscale",
    "A role has `autoscale` or `replicas`, its `min` is at most its `max`, and `scaling.targets` "
    "and `idleSeconds` have a role to act on.",
)
BUFFER = Rule("router-buffer", "`maxBufferedBytes` holds one body of `maxBodyBytes`.")

_ROUNDING = 1e-9


def _rollout(service: ResolvedService) -> Findings:
    spec, rollout = service.spec, service.spec.rollout
    if rollout.max_surge == rollout.max_unavailable == 0:
        message = "maxSurge and maxUnavailable are both 0, so no instance could be replaced."
        yield ROLLOUT_STUCK.at("spec.rollout", message, "Set one of them to 1.")
    counts = {name: role.replicas for name, role in spec.scaled_roles().items()}
    if spec.suspend:
        return
    if 0 in counts.values():
        for name in (name for name in counts if counts[name] == 0 and set(counts.values()) != {0}):
            message = (
                f"With no {name} instance nothing is served, yet the other role holds devices."
            )
            yield NO_PATH.at(f"spec.{name}.replicas", message, "Raise it, or set spec.suspend.")


def _autoscale(spec: Spec) -> Findings:
    scaled = {name: role for name, role in spec.scaled_roles().items() if role.autoscale}
    for name, role in scaled.items():
        assert role.autoscale is not None
        if role.replicas is not None:
            message = "autoscale sets this role's count."
            yield AUTOSCALE.at(f"spec.{name}.replicas", message, "Remove one of the two.")
        if role.autoscale.min > role.autoscale.max:
            message = f"min, {role.autoscale.min}, is above max, {role.autoscale.max}."
            yield AUTOSCALE.at(f"spec.{name}.autoscale", message, "Swap them.")
    targets = spec.scaling.targets or Targets()
    for field, value, acts_on in (
        ("idleSeconds", spec.scaling.idle_seconds, "decode" if not scaled else next(iter(scaled))),
        ("targets.firstTokenSeconds", targets.first_token_seconds, spec.prompt_role),
        ("targets.tokenSeconds", targets.token_seconds, "decode"),
    ):
        if value is not None and acts_on not in scaled:
            message = "It acts only through autoscale."
            fix = f"Remove it, or add spec.{acts_on}.autoscale."
            yield AUTOSCALE.at(f"spec.scaling.{field}", message, fix)


def _counts(role: Role) -> range:
    """The counts that a role can have while it serves."""
    if role.autoscale:
        return range(max(role.autoscale.min, 1), role.autoscale.max + 1)
    return range(role.replicas or 1, (role.replicas or MAX_REPLICAS) + 1)


def _text(role: Role) -> str:
    counts = _counts(role)
    return (
        f"{counts[0]} to {counts[-1]}" if role.autoscale and counts else str(role.replicas or "any")
    )


def _scaling(spec: Spec) -> Findings:
    fewest, most = spec.scaling.min_prefill_per_decode, spec.scaling.max_prefill_per_decode
    if fewest is None and most is None:
        return
    if spec.prefill is None:
        message = "It bounds prefill instances, and there is no prefill role."
        yield SCALING.at("spec.scaling", message, "Remove it, or add spec.prefill.")
        return
    if fewest and most and fewest > most:
        message = f"The minimum, {fewest:g}, is above the maximum, {most:g}."
        yield SCALING.at("spec.scaling", message, "Swap them.")
        return
    prefill, decode = spec.prefill.replicas, spec.decode.replicas
    if 0 in (prefill, decode):
        return
    low, high = _counts(spec.prefill).start, _counts(spec.prefill).stop - 1
    if not any(
        max(low, math.ceil((fewest or 0) * count - _ROUNDING))
        <= min(high, math.floor((most or MAX_REPLICAS) * count + _ROUNDING))
        for count in _counts(spec.decode)
    ):
        yield SCALING.at(
            "spec.scaling",
            f"No whole numbers of instances meet these bounds with {_text(spec.prefill)} prefill "
            f"and {_text(spec.decode)} decode replicas.",
            "Widen the bounds, or leave a role's replicas out.",
        )


def check(service: ResolvedService) -> Findings:
    """Check the fields that steer rollouts, scaling and the router."""
    yield from _rollout(service)
    yield from _autoscale(service.spec)
    yield from _scaling(service.spec)
    router, limits = service.spec.router, service.spec.router.limits
    yield from hostnames.check(router.parent_refs, router.hostnames, "spec.router")
    if (held := limits.max_buffered_bytes) < (body := limits.max_body_bytes):
        message = f"It is {held}, so a body of maxBodyBytes, {body}, could never be held."
        fix = f"Set it to {body} or more, or maxBodyBytes to {held}."
        yield BUFFER.at("spec.router.limits.maxBufferedBytes", message, fix)
