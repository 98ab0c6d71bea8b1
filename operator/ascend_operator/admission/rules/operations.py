"""Rollouts, scaling and the router"""

import math

from ascend_operator.admission import hostnames
from ascend_operator.admission.findings import Findings, Rule
from ascend_operator.api.spec import MAX_REPLICAS, Spec
from ascend_operator.plan.resolved import ResolvedService

ROLLOUT_STUCK = Rule("rollout-stuck", "`maxSurge` or `maxUnavailable` is above 0.")
NO_PATH = Rule("no-serving-path", "No role is fixed at 0 replicas while others run.", "warning")
SCALING = Rule("scaling-bounds", "`scaling` has a prefill role, and some replica counts meet it.")
BUFFER = Rule("router-buffer", "`maxBufferedBytes` holds one body of `maxBodyBytes`.")

_ROUNDING = 1e-9


def _rollout(service: ResolvedService) -> Findings:
    spec, rollout = service.spec, service.spec.rollout
    if rollout.max_surge == rollout.max_unavailable == 0:
        message = "maxSurge and maxUnavailable are both 0, so no instance could be replaced."
        yield ROLLOUT_STUCK.at("spec.rollout", message, "Set one of them to 1.")
    roles = (("prefill", spec.prefill), ("decode", spec.decode))
    counts = {name: role.replicas for name, role in roles if role is not None}
    if spec.suspend:
        return
    if 0 in counts.values():
        for name in (name for name in counts if counts[name] == 0 and set(counts.values()) != {0}):
            message = (
                f"With no {name} instance nothing is served, yet the other role holds devices."
            )
            yield NO_PATH.at(f"spec.{name}.replicas", message, "Raise it, or set spec.suspend.")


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
    low, high = (prefill, prefill) if prefill else (1, MAX_REPLICAS)
    if not any(
        max(low, math.ceil((fewest or 0) * count - _ROUNDING))
        <= min(high, math.floor((most or MAX_REPLICAS) * count + _ROUNDING))
        for count in ([decode] if decode else range(1, MAX_REPLICAS + 1))
    ):
        yield SCALING.at(
            "spec.scaling",
            f"No whole numbers of instances meet these bounds with {prefill or 'any'} prefill "
            f"and {decode or 'any'} decode replicas.",
            "Widen the bounds, or leave a role's replicas out.",
        )


def check(service: ResolvedService) -> Findings:
    """Check the fields that steer rollouts, scaling and the router."""
    yield from _rollout(service)
    yield from _scaling(service.spec)
    router, limits = service.spec.router, service.spec.router.limits
    yield from hostnames.check(router.parent_refs, router.hostnames, "spec.router")
    if (held := limits.max_buffered_bytes) < (body := limits.max_body_bytes):
        message = f"It is {held}, so a body of maxBodyBytes, {body}, could never be held."
        fix = f"Set it to {body} or more, or maxBodyBytes to {held}."
        yield BUFFER.at("spec.router.limits.maxBufferedBytes", message, fix)
