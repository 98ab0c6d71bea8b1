"""What the operator reports, which is also all that it remembers."""

from typing import Literal

from pydantic import ConfigDict, Field

from ascend_operator.api.base import Model
from ascend_operator.api.spec import Repair, Replicas, Rollout, Scaling

Phase = Literal["Waiting", "Starting", "Ready", "Unready", "Restarting", "Draining", "Failed"]


class Stored(Model):
    # A later release may have added fields.
    model_config = ConfigDict(extra="ignore")


class Condition(Stored):
    type: str
    """Accepted, Ready or Progressing."""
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


class Instance(Stored):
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
    restarts: int = 0
    """How often it was restarted."""
    failures: int = 0
    """Failures in a row, which set the back-off."""
    delay_seconds: int = 0
    """The back-off before its next start."""
    last_failure: str | None = None
    """The cause of the last restart."""

    @property
    def name(self) -> str:
        return f"{self.role}-{self.index}"


class Controls(Stored):
    """The accepted values of the fields that change no pod."""

    prefill_replicas: int | None = None
    """spec.prefill.replicas"""
    decode_replicas: int | None = None
    """spec.decode.replicas"""
    router_replicas: int = 1
    """spec.router.replicas"""
    suspend: bool = False
    """spec.suspend"""
    rollout: Rollout = Field(default_factory=Rollout)
    """spec.rollout"""
    repair: Repair = Field(default_factory=Repair)
    """spec.repair"""
    scaling: Scaling = Field(default_factory=Scaling)
    """spec.scaling"""


class Status(Stored):
    observed_generation: int = 0
    """The generation that the operator last looked at."""
    conditions: list[Condition] = Field(default_factory=list)
    """Accepted: the spec can work. Ready: requests are served. Progressing: a change is under
    way."""
    revision: str | None = None
    """The ControllerRevision of the last accepted spec. A refused edit leaves it in force."""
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
    last_epoch: int = 0
    """The highest epoch given out."""

    def condition(self, kind: str) -> Condition | None:
        return next((found for found in self.conditions if found.type == kind), None)


class RoleSpec(Model):
    replicas: Replicas = 1
    """How many instances run, unless the service's manifest sets the role's replicas."""


class RoleStatus(Stored):
    replicas: int = 0
    """Instances that exist and are not draining."""
    ready_replicas: int = 0
    """Instances that take requests."""
    selector: str = ""
    """Selects one pod of each instance."""
