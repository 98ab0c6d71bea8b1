"""A service or a gateway with what it owns, as the cache has them when a reconciliation starts."""

from collections.abc import Mapping
from typing import Generic, TypeVar

from ascend_operator.api.base import Object
from ascend_operator.api.gateway import GatewayStatus
from ascend_operator.api.status import Status
from ascend_operator.controller.cache import Child
from ascend_operator.controller.kinds import REVISION_KIND, StoredRevision
from ascend_operator.lifecycle.conditions import Verdict
from ascend_operator.lifecycle.observed import Pod
from ascend_operator.plan import identity, names
from ascend_operator.render.objects import Owner
from ascend_operator.render.revision import Revision, UnknownFormatError

S = TypeVar("S", Status, GatewayStatus)
# By kind and name, the objects that have a service's or a gateway's label.
Labelled = Mapping[tuple[str, str], Child]


class Snapshot(Generic[S]):
    """What services and gateways have in common."""

    def __init__(self, raw: Object, labelled: Labelled, status_type: type[S]) -> None:
        metadata = raw["metadata"]
        self.raw = raw
        place = metadata["name"], metadata["namespace"], metadata["uid"]
        self.owner = Owner(*place, metadata.get("labels", {}), raw["kind"])
        self.generation: int = metadata["generation"]
        self.status: S = status_type.model_validate(raw.get("status", {}))
        readable = {key: child for key, child in labelled.items() if not child.problem}
        self.children = {key: c for key, c in readable.items() if c.owner == self.owner.uid}
        self.labelled_pods: list[Pod] = [c.detail for key, c in readable.items() if key[0] == "Pod"]
        self.deployment_pods = [pod for pod in self.labelled_pods if pod.role and not pod.instance]

    def get(self, kind: str, name: str) -> Child | None:
        """One child, if there is one."""
        return self.children.get((kind, name))

    def child_for(self, item: Object) -> Child | None:
        """The child that a rendered object stands for, if it exists."""
        return self.get(item["kind"], item["metadata"]["name"])

    def is_outdated(self, item: Object) -> bool:
        """Whether the cluster lacks a rendered object, or has it otherwise."""
        return not ((known := self.child_for(item)) and known.is_as_applied(item))

    def is_early(self, item: Object) -> bool:
        """Whether it must wait until the Role is seen, as its RoleBinding and its pods need that.

        For a Role too, the API server reads all of the namespace's RoleBindings. When many services
        come at once, this order spares their Roles that cost.
        """
        return item["kind"] in ("RoleBinding", "Deployment") and not self.details("Role")

    def details(self, kind: str) -> Object:
        """What is known of each child of one kind, by name."""
        return {name: c.detail for (found, name), c in self.children.items() if found == kind}


class ServiceSnapshot(Snapshot[Status]):
    """A service with its children, counting those that it is about to adopt.

    `remembered` holds the revisions that were last in use, in case one has been deleted.
    """

    def __init__(
        self, raw: Object, labelled: Labelled, remembered: Mapping[str, StoredRevision]
    ) -> None:
        super().__init__(raw, labelled, Status)
        ours = "", self.owner.uid
        self.malformed = {
            k: c.problem for k, c in labelled.items() if c.problem and c.owner in ours
        }
        self.children |= {key: child for key, child in labelled.items() if child.adoptable}
        self.pods: list[Pod] = list(self.details("Pod").values())
        # Pods of a deleted namesake may still be draining, and must share no name with ours.
        self.last_epoch = max([self.status.last_epoch, *(pod.epoch for pod in self.labelled_pods)])
        self.stored = dict(remembered)
        self._read_revisions()

    def see_revision(self, live: Object) -> None:
        """Take in a ControllerRevision that the API server has just answered with."""
        if not (child := Child.of(REVISION_KIND, live)).problem:
            self.children[REVISION_KIND, live["metadata"]["name"]] = child
            self._read_revisions()

    def _read_revisions(self) -> None:
        self.stored |= self.details(REVISION_KIND)
        self.last_revision_number = max((entry.number for entry in self.stored.values()), default=0)
        # The oldest comes first.
        self.revisions: dict[str, Revision] = {}
        self.unreadable: UnknownFormatError | None = None
        for name, entry in sorted(self.stored.items(), key=lambda item: item[1].number):
            if isinstance(entry.revision, UnknownFormatError):
                self.unreadable = entry.revision
            else:
                self.revisions[name] = entry.revision

    @property
    def is_observed(self) -> bool:
        """Whether status describes the latest spec."""
        return self.status.observed_generation == self.generation

    @property
    def verdicts(self) -> dict[str, Verdict]:
        """The conditions as status has them, by type."""
        lasting = (c for c in self.status.conditions if c.type != "ObjectsReadable")
        return {c.type: Verdict(c.status, c.reason, c.message) for c in lasting}

    @property
    def hashed_spec(self) -> str:
        """A hash of the latest spec as it is written, without the fields that change no pod."""
        return names.digest(identity.without_controls(self.raw["spec"]))

    @property
    def accepted(self) -> Verdict:
        """The Accepted condition as status has it."""
        return self.verdicts.get("Accepted", Verdict("Unknown", ""))

    @property
    def is_inspecting(self) -> bool:
        """Whether status says that the latest spec's model is being read."""
        return self.is_observed and self.accepted.reason == "Inspecting"

    @property
    def engine_pods(self) -> list[Pod]:
        """The pods of its instances."""
        return [pod for pod in self.pods if pod.instance]

    @property
    def late_pods(self) -> list[Pod]:
        """Engine pods without an owner, though status exists: a slow restore brings them."""
        if not self.status.revision:
            return []
        running = (pod for pod in self.engine_pods if pod.deadline is None)
        return [pod for pod in running if self.children["Pod", pod.name].adoptable]

    @property
    def running_revision(self) -> Revision | None:
        """The revision in force. Where status names none that exists, the latest that pods run."""
        if self.status.revision in self.revisions:
            return self.revisions[self.status.revision]
        running = {pod.template for pod in self.pods}
        latest_first = reversed(self.revisions.values())
        return next((r for r in latest_first if r.templates["decode"].hash in running), None)
