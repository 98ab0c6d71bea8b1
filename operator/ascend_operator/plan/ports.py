"""The fixed ports of a service.

Those of engine pods lie below Linux's ephemeral range and outside what upstream picks at random.
"""

from typing import Final

from ascend_operator.api.roles import ROLES
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE

ROUTER_HTTP: Final = 8000
ROUTER_ADMIN: Final = 9000
KV_POOL: Final = 50088
KV_POOL_METRICS: Final = 9003
AFD: Final = 7400
AFD_METRICS: Final = 7600
D2H_WORKERS: Final = 18200
D2H_SCHEDULERS: Final = 18800

RESERVED: Final = {
    "Mooncake's transfer engine": range(15000, 17001),
    "Mooncake's Ascend transport": range(20000, 36000),
    "HCCL": range(60000, 60032),
}

BY_ROLE: Final = {name: kind.ports for name, kind in ROLES.items()}

# Every port of an engine pod lies in this range.
PLANNED: Final = range(7100, D2H_SCHEDULERS + MAX_DEVICES_PER_ROLE)
_MOST_DEVICES_PER_POD = 64


def of_role(role: str) -> dict[str, range]:
    """All that a pod of this role may bind, in any layout."""
    own = BY_ROLE[role]
    found = {
        "the engines": range(own.http, own.health + 1),
        "the ranks' rendezvous": range(own.data_parallel, own.master + 1),
    }
    if ROLES[role].uses_ffn_connector:
        found["the FFN connector"] = range(AFD, AFD_METRICS + _MOST_DEVICES_PER_POD)
    if ROLES[role].kv_role:
        end = PLANNED.stop if role == "decode" else own.kv + 2 * MAX_DEVICES_PER_ROLE
        found["the KV connector"] = range(own.kv, end)
    return found
