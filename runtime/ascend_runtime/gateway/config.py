"""What the operator tells a gateway's pods, through a ConfigMap that they watch.

During an upgrade, old pods read what a new operator wrote. So a new field needs a default, and
unknown fields are ignored.
"""

from dataclasses import dataclass, field
from typing import Final

CONFIG_KEY: Final = "gateway.json"
# The variable that holds the password of the shared counters.
COUNTERS_PASSWORD: Final = "AIS_COUNTERS_PASSWORD"


@dataclass(frozen=True, slots=True)
class ServiceConfig:
    """An AscendInferenceService, as its routers' Service and what its status says."""

    host: str
    port: int
    is_ready: bool = True
    # The requests that it can work on at once, from all of the gateway's replicas together.
    capacity: int = 2048
    # It is idle, and a request wakes it.
    is_asleep: bool = False


@dataclass(frozen=True, slots=True)
class SideConfig:
    """One service's part in a model."""

    # "namespace/name", a key of `Config.services`.
    service: str
    served_name: str
    weight: int = 1


@dataclass(frozen=True, slots=True)
class TenantConfig:
    """A tenant. A limit of 0 is none."""

    # Under the folder of keys: "secret/entry".
    key_file: str
    models: tuple[str, ...] | None = None
    requests_per_minute: int = 0
    tokens_per_minute: int = 0
    concurrent_requests: int = 0
    weight: int = 1
    cache_group: str | None = None


@dataclass(frozen=True, slots=True)
class Config:
    """All that can change while a gateway runs."""

    services: dict[str, ServiceConfig] = field(default_factory=dict)
    models: dict[str, tuple[SideConfig, ...]] = field(default_factory=dict)
    # Without any, callers need no key.
    tenants: dict[str, TenantConfig] = field(default_factory=dict)
    replicas: int = 1
    max_body_bytes: int = 32 * 2**20
    max_buffered_bytes: int = 512 * 2**20
    queue_seconds: float = 60
