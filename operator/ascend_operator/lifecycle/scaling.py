"""How many instances each role should have."""

import math
from collections.abc import Container, Mapping

from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.spec import MAX_REPLICAS
from ascend_operator.api.status import Controls, Instance

_ROUNDING = 1e-9


def pinned(controls: Controls) -> dict[str, int | None]:
    """Each role's count in the manifest, or None where it is left to a scaler."""
    return {"prefill": controls.prefill_replicas, "decode": controls.decode_replicas}


def asked(
    controls: Controls, roles: Container[str], scaled: Mapping[str, int], instances: list[Instance]
) -> dict[str, int]:
    """The count that is asked of each role, before any bound.

    The manifest's count wins over the one in `scaled`, which is the AscendInferenceRole's, or was.
    Without either, a role stays as large as it is, and a new one has one instance.
    """
    return {
        role: _nearest(
            _allowed(controls, role), scaled.get(role, len(staying(instances, role)) or 1)
        )
        for role in INSTANCE_ROLES
        if role in roles
    }


def staying(instances: list[Instance], role: str) -> list[Instance]:
    """The instances that count toward a role's replicas: all that are not draining."""
    return [record for record in instances if record.role == role and record.phase != "Draining"]


def wanted(controls: Controls, asked: dict[str, int]) -> dict[str, int]:
    """The count that each role runs, once suspension and the ratio bounds apply to `asked`.

    A ratio bound is met by adding to the role that is short. If the manifest allows
    that role no more, the other one is held back instead.
    """
    if controls.suspend:
        return dict.fromkeys(asked, 0)
    if "prefill" not in asked:
        return asked
    prefill, decode = asked["prefill"], asked["decode"]
    fewest, most = controls.scaling.min_prefill_per_decode, controls.scaling.max_prefill_per_decode
    prefills, decodes = _allowed(controls, "prefill"), _allowed(controls, "decode")
    if most is not None and prefill > most * decode + _ROUNDING:
        decode = _nearest(decodes, math.ceil(prefill / most - _ROUNDING))
        prefill = _nearest(prefills, min(prefill, math.floor(most * decode + _ROUNDING)))
    if fewest is not None and prefill < fewest * decode - _ROUNDING:
        prefill = _nearest(prefills, math.ceil(fewest * decode - _ROUNDING))
        decode = _nearest(decodes, min(decode, math.floor(prefill / fewest + _ROUNDING)))
    return {"prefill": prefill, "decode": decode}


def _allowed(controls: Controls, role: str) -> tuple[int, int]:
    """The fewest and the most instances that the manifest allows."""
    if (fixed := pinned(controls)[role]) is not None:
        return fixed, fixed
    bounds = (controls.autoscale or {}).get(role)
    return (bounds.min, bounds.max) if bounds else (0, MAX_REPLICAS)


def _nearest(allowed: tuple[int, int], count: int) -> int:
    return min(max(count, allowed[0]), allowed[1])


def at_start(controls: Controls, roles: Container[str]) -> dict[str, int]:
    """The instances of a new service, before any autoscaler has asked for more."""
    return wanted(controls, asked(controls, roles, {}, []))
