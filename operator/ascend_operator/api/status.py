"""What the operator reports, which is also all that it remembers."""

from typing import Literal

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from ascend_operator.api.base import Model
from ascend_operator.api.spec import Autoscale, Repair, Replicas, Rollout, Scaling

Phase = Literal["Waiting", "Starting", "Ready", "Unready", "Restarting", "Draining", "Failed"]


class Stored(Model):
    """The base of what is read back from a cluster, where a later release may have added fields."""

    model_config = ConfigDict(extra="ignore")


class Condition(Stored):
    """One aspect of a service's state, in Kubernetes' usual form."""

    type: str
    """Accepted, Ready, Progressing, RolledOut, ModelCached, KvPoolReady or EnginesGuarded."""
    status: Literal["True", "False", "Unknown"]
    """Whether the condition holds."""
    reason: str
    """The cause, as one word."""
    message: str = ""
    """The cause, for people."""
    observed_generation: int = 0
    """The generation that this describes."""
    last_transition_time: str = ""
    """When the status last changed."""


class AvoidedNode(Stored):
    """A node on which an instance has just failed, for a cause that lies with the node."""

    name: str
    """The node's name."""
    required: bool = False
    """Never run there while the fault lasts. Otherwise another node is only preferred."""


class Instance(Stored):
    """One prefill replica, or one decode replica with its FFN pods."""

    role: Literal["prefill", "decode"]
    """FFN pods belong to their decode instance."""
    index: int
    """The instance's number within its role."""
    epoch: int
    """Part of its pods' names. Every start takes a new one."""
    revision: str
    """The ControllerRevision that its pods come from."""
    phase: Phase = "Starting"
    """Waiting: backing off. Unready: it was ready before. Restarting and Draining: its pods
    are stopping, to return or for good. Failed: kept for inspection."""
    since: int = 0
    """When the phase began, in Unix seconds."""
    complete: bool = False
    """All pods of this epoch have existed, so a missing one was lost."""
    message: str | None = None
    """What keeps it from being ready."""
    reason: str | None = None
    """The cause in message, as one word."""
    warning: str | None = None
    """A fault of one of its devices that does not stop it."""
    has_served: bool | None = None
    """It has been ready on this revision, so it comes back on it while a rollout is stalled."""
    restarts: int = 0
    """How often it was restarted."""
    failures: int = 0
    """Failures in a row, which set the back-off."""
    delay_seconds: int = 0
    """The back-off before its next start."""
    last_failure: str | None = None
    """The cause of the last restart."""
    last_failure_reason: str | None = None
    """The cause in lastFailure, as one word."""
    avoided_nodes: list[AvoidedNode] | None = None
    """Nodes that its next pods keep off."""

    @property
    def name(self) -> str:
        """The value of its pods' instance label, such as decode-0."""
        return f"{self.role}-{self.index}"


class Download(Stored):
    """The filling of the model cache: once for a claim, or once for each node."""

    key: str
    """A hash of what is downloaded, and where to."""
    node: str | None = None
    """The node, if the cache is a host path."""
    attempt: int = 0
    """Part of its pod's name."""
    phase: Literal["Pending", "Downloading", "Failed", "Complete"] = "Pending"
    """Failed: it is tried again, and goes on from the files that it has."""
    since: int = 0
    """When the phase began, in Unix seconds."""
    bytes_done: int = 0
    """Bytes in the cache."""
    bytes_total: int = 0
    """Bytes of all files, once the hub has listed them."""
    message: str | None = None
    """Why it failed."""


class Controls(Stored):
    """The accepted values of the fields that change no pod."""

    prefill_replicas: int | None = None
    """spec.prefill.replicas"""
    decode_replicas: int | None = None
    """spec.decode.replicas"""
    router_replicas: int = 1
    """spec.router.replicas"""
    autoscale: dict[str, Autoscale] | None = None
    """spec.prefill.autoscale and spec.decode.autoscale, by role"""
    suspend: bool = False
    """spec.suspend"""
    rollout: Rollout = Field(default_factory=Rollout)
    """spec.rollout"""
    repair: Repair = Field(default_factory=Repair)
    """spec.repair"""
    scaling: Scaling = Field(default_factory=Scaling)
    """spec.scaling"""

    def replicas_asked(self, role: str, otherwise: int = 1) -> int:
        """A role's count in the manifest, or `otherwise` where the manifest leaves it open."""
        pinned = self.prefill_replicas if role == "prefill" else self.decode_replicas
        return otherwise if pinned is None else pinned

    @field_validator("rollout", "repair", "scaling", mode="before")
    @classmethod
    def _known_fields(cls, stored: object, info: ValidationInfo) -> object:
        """These are the spec's own types, which refuse a field that a later release added."""
        if not isinstance(stored, dict):
            return stored
        fields = cls.model_fields[str(info.field_name)].annotation.model_fields  # type: ignore[union-attr]
        known = {*fields, *(field.alias for field in fields.values())}
        return {key: value for key, value in stored.items() if key in known}


class Trial(Stored):
    """What has been learnt of the latest revision's pods while they replace others."""

    templates: str = ""
    """A hash of the pod templates that are being tried."""
    in_place: dict[str, int] = Field(default_factory=dict)
    """Roles whose new instance found no room beside the old ones, with their replicas then."""
    failures: dict[str, str] = Field(default_factory=dict)
    """By role, why a new instance failed before any had served."""
    reverted_at: int | None = None
    """When the new instances gave way to servedRevision, in Unix seconds."""


class Autoscaling(Stored):
    """What the scaler has learned, as of its last change or the last few minutes of traffic."""

    load: str | None = None
    """The traffic that was measured."""
    capacity: str | None = None
    """What one instance has been seen to do."""
    next_step: str | None = None
    """What each role will do if the traffic stays as it is."""
    start_seconds: dict[str, int] | None = None
    """By role, how long its last start took."""
    headroom: float | None = None
    """The room that is kept for bursts, as a multiple of the forecast."""


class Status(Stored):
    """The status of an AscendInferenceService."""

    observed_generation: int = 0
    """The generation that the operator last looked at."""
    conditions: list[Condition] = Field(default_factory=list)
    """Accepted: the spec can work. Ready: requests are served. Progressing: a change is under
    way. RolledOut: the latest spec runs everywhere, and is ready."""
    revision: str | None = None
    """The ControllerRevision of the last accepted spec. A refused edit leaves it in force."""
    served_revision: str | None = None
    """The last revision that was rolled out and served. Instances come from it while a later one
    is untried, held or has failed."""
    trial: Trial | None = None
    """Set while a rollout has found no free devices, or its new instances fail."""
    unaccepted_spec: str | None = None
    """A hash of the latest spec without the fields that change no pod, while it is not accepted."""
    replicas: dict[str, int] | None = None
    """The count last asked of each role, with which a deleted AscendInferenceRole returns."""
    controls: Controls | None = None
    """The last accepted values of the fields that change no pod."""
    url: str | None = None
    """Where clients in the cluster reach the service."""
    prefill: str | None = None
    """Ready and wanted prefill instances."""
    decode: str | None = None
    """Ready and wanted decode instances."""
    instances: list[Instance] = Field(default_factory=list)
    """Every instance, with the cause of its last failure."""
    downloads: list[Download] | None = None
    """With a model cache, how far it is filled."""
    autoscaling: Autoscaling | None = None
    """With autoscale, the figures behind the counts."""
    last_epoch: int = 0
    """The highest epoch given out."""

    def condition(self, kind: str) -> Condition | None:
        """The condition of this type, if it has been reported."""
        return next((found for found in self.conditions if found.type == kind), None)


class RoleSpec(Model):
    """The spec of an AscendInferenceRole."""

    replicas: Replicas = 1
    """How many instances run, unless the service's manifest sets the role's replicas."""


class RoleStatus(Stored):
    """The status of an AscendInferenceRole, which its scale subresource reads."""

    replicas: int = 0
    """Instances that exist and are not draining."""
    ready_replicas: int = 0
    """Instances that take requests."""
    selector: str = ""
    """Selects one pod of each instance."""
