"""A stored revision made into the objects of one service, with their names and owner."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Final

from ascend_operator.api.base import API_VERSION, OWNER_LABELS, ROLE_KIND, SERVICE_KIND, Object
from ascend_operator.api.roles import INSTANCE_ROLES
from ascend_operator.api.site import Site
from ascend_operator.api.status import AvoidedNode, Controls, Instance
from ascend_operator.plan import command, names
from ascend_operator.render import (
    common,
    engine_pod,
    guard,
    kv_pool,
    model_cache,
    placement,
    traits,
)
from ascend_operator.render.revision import Revision, Template
from ascend_operator.render.router import scaler_policy, sends_key
from ascend_runtime import contract

VOLCANO_API: Final = "scheduling.volcano.sh/v1beta1"
# By these, other tools would take a child for an object of their own, and prune or hold it.
_TRACKING_LABEL = re.compile(
    r"app\.kubernetes\.io/(instance|managed-by)$|(.*\.)?(applyset\.kubernetes\.io|argoproj\.io"
    r"|fluxcd\.io|helm\.sh|k14s\.io|kueue\.x-k8s\.io|velero\.io|ascend-inference\.dev)/"
)


@dataclass(frozen=True)
class Owner:
    """The service, or the gateway, that objects belong to."""

    name: str
    namespace: str
    # Empty for a service that is only being rendered.
    uid: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    kind: str = SERVICE_KIND

    @property
    def label(self) -> str:
        """The key of the label by which its objects name it."""
        return OWNER_LABELS[self.kind]

    @property
    def reference(self) -> Object:
        """The owner reference that makes an object this service's."""
        return {
            "apiVersion": API_VERSION,
            "kind": self.kind,
            "name": self.name,
            "uid": self.uid,
            "controller": True,
            "blockOwnerDeletion": True,
        }

    def adopt(self, child: Object) -> Object:
        """A rendered object in this service's namespace, with its label and owner reference."""
        metadata = {**child["metadata"], "namespace": self.namespace}
        metadata["labels"] = {**metadata.get("labels", {}), self.label: self.name}
        if self.uid:
            metadata["ownerReferences"] = [self.reference]
        child = {**child, "metadata": metadata}
        return self.labelled(child) if child["kind"] in ("Pod", "Service") else child

    def labelled(self, item: Object) -> Object:
        """Add the service's own labels, under those that the item has."""
        shared = {key: text for key, text in self.labels.items() if not _TRACKING_LABEL.match(key)}
        metadata = item["metadata"]
        return item | {"metadata": metadata | {"labels": shared | metadata["labels"]}}


def stored_revision(owner: Owner, revision: Revision, number: int) -> Object:
    """The ControllerRevision that keeps an accepted spec."""
    return owner.adopt(
        {
            "apiVersion": "apps/v1",
            "kind": "ControllerRevision",
            "metadata": {"name": revision.name},
            "revision": number,
            "data": revision.data(),
        }
    )


def router(owner: Owner, revision: Revision, site: Site, controls: Controls) -> list[Object]:
    """The routers' Deployment and all else that a service has once."""
    found = revision.router_objects(owner.name, site)
    if controls.autoscale and site.network_policy:
        found.append(scaler_policy(owner.name, site))
    found = list(map(owner.adopt, found))
    for item in found:
        if item["kind"] == "Deployment":
            is_router = item["metadata"]["name"] == names.router(owner.name)
            item["spec"]["replicas"] = controls.router_replicas if is_router else 1
            # A new label would replace the KV pool's master too, and so empty the pool.
            if is_router:
                item["spec"]["template"] = owner.labelled(item["spec"]["template"])
        for subject in item.get("subjects", ()):
            subject["namespace"] = owner.namespace
    return found


def scalable_role(owner: Owner, role: str, replicas: int) -> Object:
    """The AscendInferenceRole that autoscalers and `kubectl scale` act on."""
    metadata = {
        "name": names.scalable_role(owner.name, role),
        "labels": {contract.ROLE_LABEL: role},
    }
    return owner.adopt(
        {
            "apiVersion": API_VERSION,
            "kind": ROLE_KIND,
            "metadata": metadata,
            "spec": {"replicas": replicas},
        }
    )


def disruption_budget(owner: Owner, role: str, pods: int, controls: Controls) -> Object:
    """The PodDisruptionBudget of a role that should have `pods` pods.

    One evicted pod takes its instance down, so each instance counts as one pod of the budget.
    """
    instances_at_once = max(1, controls.rollout.max_unavailable)
    roles = list(INSTANCE_ROLES[role])
    selector = {
        "matchLabels": common.labels(owner.name),
        "matchExpressions": [{"key": contract.ROLE_LABEL, "operator": "In", "values": roles}],
    }
    spec = {
        "selector": selector,
        "minAvailable": max(0, pods - instances_at_once),
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    metadata = {"name": names.child(owner.name, role)}
    return owner.adopt(
        {
            "apiVersion": "policy/v1",
            "kind": "PodDisruptionBudget",
            "metadata": metadata,
            "spec": spec,
        }
    )


def failure_logs(owner: Owner, record: Instance, logs: dict[str, str]) -> Object:
    """The ConfigMap that keeps the end of a failed instance's logs, by pod."""
    metadata = {
        "name": names.child(owner.name, f"{record.name}-log"),
        "labels": {contract.ROLE_LABEL: record.role, contract.INSTANCE_LABEL: record.name},
    }
    return owner.adopt(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": logs}
    )


def _keep_off(pod_spec: Object, nodes: list[AvoidedNode]) -> None:
    def elsewhere(required: bool) -> list[Object]:
        # A field requirement takes one value.
        return [
            {"key": "metadata.name", "operator": "NotIn", "values": [node.name]}
            for node in nodes
            if node.required == required
        ]

    affinity = pod_spec.setdefault("affinity", {}).setdefault("nodeAffinity", {})
    if barred := elsewhere(required=True):
        selector = affinity.setdefault("requiredDuringSchedulingIgnoredDuringExecution", {})
        selector["nodeSelectorTerms"] = [
            {**term, "matchFields": [*term.get("matchFields", ()), *barred]}
            for term in selector.get("nodeSelectorTerms") or [{}]
        ]
    if disliked := elsewhere(required=False):
        preferences = affinity.setdefault("preferredDuringSchedulingIgnoredDuringExecution", [])
        preferences += [{"weight": 100, "preference": {"matchFields": [f]}} for f in disliked]


def instance(
    owner: Owner, template: Template, record: Instance, site: Site, *, guarded: bool
) -> list[Object]:
    """One epoch's pods, after their PodGroup if they have one."""
    stored, service = template.load(), owner.name
    identity = {contract.INSTANCE_LABEL: record.name, contract.EPOCH_LABEL: str(record.epoch)}
    group_name = names.pod_group(service, record.role, record.index, record.epoch)
    roles = [pod["metadata"]["labels"][contract.ROLE_LABEL] for pod in stored["pods"]]

    def host(role: str, member: int) -> str:
        pod_name = names.pod(service, role, record.index, record.epoch, member)
        return f"{pod_name}.{names.peers(service)}.{owner.namespace}.svc"

    found = []
    if group := stored.get("podGroup"):
        group["metadata"]["name"] = group_name
        group["metadata"]["labels"] |= identity
        found.append({"apiVersion": VOLCANO_API, "kind": "PodGroup", **group})
    for role, pod in zip(roles, stored["pods"], strict=True):
        metadata = pod["metadata"]
        member = int(metadata["labels"][contract.MEMBER_LABEL])
        name = names.pod(service, role, record.index, record.epoch, member)
        metadata["name"] = pod["spec"]["hostname"] = name
        metadata["labels"] |= identity | {contract.REVISION_LABEL: record.revision}
        if group:
            metadata["annotations"]["scheduling.k8s.io/group-name"] = group_name
        variables = {
            contract.INSTANCE: f"{record.name}/{record.epoch}",
            command.LEADER_VARIABLE: host(role, 0),
        }
        if "ffn" in roles:
            variables[contract.FFN_HOSTS] = ",".join(
                host("ffn", n) for n in range(roles.count("ffn"))
            )
        (container,) = (c for c in pod["spec"]["containers"] if c["name"] == engine_pod.CONTAINER)
        container["env"] += common.plain(variables)
        metadata["annotations"] |= traits.annotations_of(pod)
        model_cache.keep_to_namespace(pod, owner.namespace)
        placement.fill_in_epoch(pod["spec"], record.epoch)
        kv_pool.name_weights(pod, container, stored)
        guard.protect(
            pod, container, service, stored["meaning"]["model"], site, key_is_sent=guarded
        )
        if record.avoided_nodes:
            _keep_off(pod["spec"], record.avoided_nodes)
        found.append({"apiVersion": "v1", "kind": "Pod", **pod})
    return [owner.adopt(item) for item in found]


def everything(
    owner: Owner, revision: Revision, site: Site, controls: Controls, wanted: dict[str, int]
) -> list[Object]:
    """What a new service has once it is up, with `wanted` instances of each role.

    The Secret with the engines' key is left out, since it is random.
    """
    found = router(owner, revision, site, controls)
    epoch, guarded = 0, sends_key(owner.name, found, site)
    for role, template in revision.templates.items():
        found.append(scalable_role(owner, role, controls.replicas_asked(role)))
        found.append(disruption_budget(owner, role, wanted[role] * template.size, controls))
        for index in range(wanted[role]):
            epoch += 1
            record = Instance.model_validate(
                {"role": role, "index": index, "epoch": epoch, "revision": revision.name}
            )
            found += instance(owner, template, record, site, guarded=guarded)
    return found
