"""An AscendInferenceGateway's spec and status. Descriptions are written for `kubectl explain`."""

from typing import Annotated, Literal

from pydantic import Field

from ascend_operator.api.base import Model, Object
from ascend_operator.api.spec import (
    MAX_REPLICAS,
    Count,
    Hostnames,
    Label,
    Name,
    ParentRefs,
    RouterService,
    SecretKey,
)
from ascend_operator.api.status import Condition, Stored

SideState = Literal["Ready", "NotReady", "Missing", "NotAllowed", "NeedsTenants", "NameTaken"]


class Side(Model):
    name: Label
    """An AscendInferenceService."""
    namespace: Label | None = None
    """Default: the gateway's. A service of another must name the gateway in router.gateways."""
    adapter: Name | None = None
    """One of its model.adapters. Default: the one that has the model's name, or else none."""
    weight: Annotated[int, Field(ge=0, le=10**6)] = 1
    """Its share of the model's conversations. With 0 it gets none."""


class GatewayModel(Model):
    name: Name
    """The model name that clients ask for."""
    services: Annotated[list[Side], Field(min_length=1, max_length=16)]
    """The services that share its requests."""


class TenantLimits(Model):
    requests_per_minute: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """Requests in any minute."""
    tokens_per_minute: Annotated[int, Field(ge=1, le=2 * 10**9)] | None = None
    """Prompt and completion tokens in any minute, with what running requests have reserved."""
    concurrent_requests: Count | None = None
    """Requests that run or wait at once."""


class Tenant(Model):
    name: Label
    """Its name in metrics and the access log."""
    api_key_secret: SecretKey
    """Its keys, one on each line. Many tenants can share a Secret, each with its own entry."""
    models: Annotated[list[Name], Field(max_length=1024)] | None = None
    """The models that it may use. Default: all."""
    limits: TenantLimits = Field(default_factory=TenantLimits)
    """What it may use of all its models together. Default: no limit."""
    weight: Annotated[int, Field(ge=1, le=10**6)] = 1
    """Its share of a full service, against the other tenants that wait."""
    cache_group: Label | None = None
    """Tenants of one group share cached prefixes, and so can tell each other's prompts. Default:
    it shares with none."""


class Counters(Model):
    address: Annotated[str, Field(min_length=1, max_length=260)]
    """A Valkey or Redis server, as host:port."""
    password_secret: SecretKey | None = None
    """Its password, which a pod reads when it starts."""


class GatewayLimits(Model):
    max_body_bytes: Annotated[int, Field(ge=1, le=2**30)] = 32 * 2**20
    """The size of one request body. A larger one gets 413."""
    max_buffered_bytes: Annotated[int, Field(ge=2**16, le=2**36)] = 512 * 2**20
    """The size of all requests and unstreamed answers that one pod holds at once. A request counts
    as at least 32 KiB. A tenant gets at most half of what the others leave, and then 429."""
    queue_seconds: Annotated[int, Field(ge=0, le=3600)] = 60
    """How long a tenant's request may wait for a full service, before it gets 429."""


class GatewaySpec(Model):
    replicas: Annotated[int, Field(ge=1, le=MAX_REPLICAS)] = 1
    """How many gateway pods run."""
    models: Annotated[list[GatewayModel], Field(max_length=1024)] = Field(default_factory=list)
    """Default: every service of the namespace, under its served name and its adapters' names."""
    tenants: Annotated[list[Tenant], Field(max_length=2048)] = Field(default_factory=list)
    """Who may call. With none, callers need no key, and services that have keys are left out."""
    counters: Counters | None = None
    """Where replicas count together. Without it, each admits its share of every limit."""
    limits: GatewayLimits = Field(default_factory=GatewayLimits)
    """What one pod accepts, and how long it waits."""
    service: RouterService = Field(default_factory=RouterService)
    """The Service that clients use. It has the resource's name."""
    parent_refs: ParentRefs = Field(default_factory=list)
    """Gateways of the Gateway API. With any, an HTTPRoute attaches the Service to them."""
    hostnames: Hostnames = Field(default_factory=list)
    """The HTTPRoute's host names. Default: all of its listeners'."""
    allow_anonymous: bool = False
    """Let a gateway without tenants be reached from outside the cluster."""
    drain_seconds: Annotated[int, Field(ge=0, le=86400)] = 300
    """How long a stopping pod may go on with the requests that it has."""
    pod_template: Object = Field(default_factory=dict)
    """Pod metadata and spec, merged over the rendered pod. Its container is named "gateway"."""


class SideStatus(Stored):
    """One service's part in a model."""

    service: str
    """Its namespace and name."""
    weight: int = 1
    """Its share of the model's conversations."""
    state: str
    """Ready or NotReady. Or why it is left out: Missing, NotAllowed, NeedsTenants or NameTaken."""
    message: str | None = None
    """What to do about a service that is left out."""


class ModelStatus(Stored):
    """A name that clients can ask for."""

    name: str
    """The model's name."""
    services: list[SideStatus] = Field(default_factory=list)
    """The services that serve it, or should."""


class GatewayStatus(Stored):
    """The status of an AscendInferenceGateway."""

    observed_generation: int = 0
    """The generation that the operator last looked at."""
    conditions: list[Condition] = Field(default_factory=list)
    """Accepted: the spec can work. Ready: a pod takes requests. RolledOut: all pods are of the
    latest spec, and ready. ModelsResolved: no service is left out. Routed: its HTTPRoute works."""
    url: str | None = None
    """Where clients in the cluster reach the gateway."""
    pods: str | None = None
    """Ready and wanted pods."""
    models: list[ModelStatus] = Field(default_factory=list)
    """Every model, with the state of its services."""
    public_keys: list[str] = Field(default_factory=list)
    """By these, routers know the gateway. The last is in force; another is being replaced."""

    def condition(self, kind: str) -> Condition | None:
        """The condition of this type, if it has been reported."""
        return next((found for found in self.conditions if found.type == kind), None)
