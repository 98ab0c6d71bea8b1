"""The kinds of object that a service owns. Watches, writes and pruning all follow this table."""

from collections.abc import Callable
from functools import partial
from typing import Any, Final, NamedTuple

from ascend_operator.api.base import API_VERSION, ROLE_KIND, Object
from ascend_operator.lifecycle import observed, routes
from ascend_operator.lifecycle.causes import Cause, one_line
from ascend_operator.render import http_route
from ascend_operator.render.common import TASK_LABEL
from ascend_operator.render.objects import VOLCANO_API
from ascend_operator.render.revision import Revision, UnknownFormatError
from ascend_runtime import contract
from ascend_runtime.kube import resource_path

REVISION_KIND: Final = "ControllerRevision"
# What reading an object of the wrong shape raises.
MALFORMED: Final = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class StoredRevision(NamedTuple):
    """A ControllerRevision, or why this operator cannot read it."""

    number: int
    revision: Revision | UnknownFormatError


class RoleState(NamedTuple):
    """An AscendInferenceRole."""

    replicas: int
    status: Object


class DeploymentState(NamedTuple):
    """How far a Deployment has got."""

    # All its pods are of the latest template, and ready.
    complete: bool
    ready_replicas: int
    # Why it cannot create pods.
    failure: str | None


def _condition_message(raw: Object, kind: str) -> str | None:
    conditions = raw.get("status", {}).get("conditions", ())
    holding = (c for c in conditions if c["type"] == kind and c["status"] == "True")
    return next((one_line(condition.get("message", kind)) for condition in holding), None)


def _revision(raw: Object) -> StoredRevision:
    try:
        stored = Revision.from_data(raw["metadata"]["name"], raw.get("data") or {})
    except UnknownFormatError as error:
        return StoredRevision(raw["revision"], error)
    # Most of a revision is parsed only when it is needed, which is too late to set it aside.
    _ = stored.identity().kv_layout
    return StoredRevision(raw["revision"], stored)


def _role(raw: Object) -> RoleState:
    return RoleState(raw["spec"].get("replicas", 1), raw.get("status", {}))


def _deployment(raw: Object) -> DeploymentState:
    status = raw.get("status", {})
    counts = {status.get(count, 0) for count in ("replicas", "updatedReplicas", "readyReplicas")}
    observed_latest = status.get("observedGeneration") == raw["metadata"]["generation"]
    complete = observed_latest and counts == {raw["spec"]["replicas"]}
    failure = _condition_message(raw, "ReplicaFailure")
    return DeploymentState(complete, status.get("readyReplicas", 0), failure)


def _is_of_a_start(raw: Object) -> bool:
    labels = raw["metadata"]["labels"]
    return contract.EPOCH_LABEL in labels or labels.get(TASK_LABEL) in ("inspect", "download")


def _is_a_log(raw: Object) -> bool:
    metadata = raw["metadata"]
    return contract.INSTANCE_LABEL in metadata["labels"] and metadata["name"].endswith("-log")


def _has_our_format(raw: Object) -> bool:
    return "format" in (raw.get("data") or {})


class Kind(NamedTuple):
    """One owned kind."""

    api_version: str
    plural: str
    # Reduces an object to what decisions need of it.
    detail: Callable[[Object], Any] = lambda _raw: None
    # Whether a labelled object without an owner is certainly one that an operator made. Others
    # are adopted only when their very name is rendered, since users put the label on their own.
    is_adoptable: Callable[[Object], bool] = lambda _raw: False
    # If a cluster may lack its CRD: the reason that status then gives, and the fix.
    optional: Cause | None = None

    def path(self, namespace: str | None, name: str = "") -> str:
        """The URL path of one object, or of all in a namespace or the cluster."""
        return resource_path(self.api_version, self.plural, namespace, name)


_why_unschedulable = partial(_condition_message, kind="Unschedulable")
_NO_VOLCANO = Cause("SchedulerMissing", "Install Volcano, or use a pool that does not need it.")
_NO_GATEWAY_API = Cause("WriteRefused", "Install the Gateway API's CRDs, or remove parentRefs.")

KINDS: Final = {
    "Pod": Kind("v1", "pods", observed.pod, _is_of_a_start),
    "ConfigMap": Kind("v1", "configmaps", is_adoptable=_is_a_log),
    "Service": Kind("v1", "services"),
    "ServiceAccount": Kind("v1", "serviceaccounts"),
    REVISION_KIND: Kind("apps/v1", "controllerrevisions", _revision, _has_our_format),
    "Deployment": Kind("apps/v1", "deployments", _deployment),
    "NetworkPolicy": Kind("networking.k8s.io/v1", "networkpolicies"),
    "PodDisruptionBudget": Kind("policy/v1", "poddisruptionbudgets"),
    "Role": Kind("rbac.authorization.k8s.io/v1", "roles"),
    "RoleBinding": Kind("rbac.authorization.k8s.io/v1", "rolebindings"),
    ROLE_KIND: Kind(API_VERSION, "ascendinferenceroles", _role, lambda _raw: True),
    "PodGroup": Kind(VOLCANO_API, "podgroups", _why_unschedulable, _is_of_a_start, _NO_VOLCANO),
    "HTTPRoute": Kind(
        http_route.API_VERSION, "httproutes", routes.routed, optional=_NO_GATEWAY_API
    ),
}
