"""Pod templates"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from ascend_operator.admission import pod_shape
from ascend_operator.admission.findings import MOST_OF_A_KIND, Findings, Rule, quote
from ascend_operator.admission.pod_shape import Fault
from ascend_operator.admission.rules import variables
from ascend_operator.api.base import Object
from ascend_operator.api.quantity import amount
from ascend_operator.api.spec import MAX_DEVICES_PER_ROLE
from ascend_operator.facts import location
from ascend_operator.facts.pools import NodePool
from ascend_operator.plan import layout, ports, sources
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import engine_pod, model_cache, router
from ascend_operator.render.merge import MERGE_KEYS
from ascend_runtime import contract

SHAPE = Rule("pod-shape", "A `podTemplate` has a pod's fields and types, and valid names.")
OWNED = Rule("pod-owned", "A `podTemplate` sets or removes nothing that the operator decides.")
MERGED = Rule(
    "pod-merged",
    "In the merged pod, containers have images, mounts have volumes, limits cover requests "
    "and ports are free.",
)
LABELS = Rule("label-syntax", "`topologyKey` and the Service's annotations have valid keys.")

_REMOVE = "Remove it."
_POOL = "Set it on the pool, in the Helm values."
_POD_OWNERS = {
    **dict.fromkeys(("restartPolicy", "ephemeralContainers"), _REMOVE),
    "terminationGracePeriodSeconds": "Set spec.timeouts.drainSeconds.",
}
_ENGINE_POD_OWNERS = {
    **dict.fromkeys(("hostname", "hostnameOverride", "subdomain", "setHostnameAsFQDN"), _REMOVE),
    "hostNetwork": _POOL,
    "dnsPolicy": "Remove it. Peers find each other through the cluster's DNS.",
    "nodeName": "Use nodeSelector, so that the scheduler still assigns the devices.",
}
_ROUTER_POD_OWNERS = dict.fromkeys(
    (
        "serviceAccountName",
        "serviceAccount",
        "automountServiceAccountToken",
        "activeDeadlineSeconds",
    ),
    _REMOVE,
)
_CONTAINER_OWNERS = {"command": _REMOVE, "args": "Use the role's args.", "restartPolicy": _REMOVE}
_SCHEDULER_KEYS = (
    "fault-scheduling",
    "huawei.com/schedule_minAvailable",
    "huawei.com/schedule_policy",
    "pod-rescheduling",
    "ring-controller.atlas",
    "scheduling.k8s.io/group-name",
    "sp-block",
)
# A null would remove all that the operator put there.
_STRUCTURE = (
    *("metadata", "labels", "annotations", "spec", "containers", "volumes"),
    *("env", "ports", "volumeMounts", "resources", "limits", "requests", "readinessProbe"),
)
_MODEL_VOLUMES = (*sources.VOLUMES, model_cache.VOLUME)
_PROBE_ACTIONS = ("exec", "grpc", "httpGet", "tcpSocket")


def _set_in(part: Object, owners: dict[str, str], path: str) -> Iterator[Fault]:
    for key in (key for key in owners if key in part):
        yield f"{path}.{key}", "The operator decides it.", owners[key]
    for key in (key for key in _STRUCTURE if key in part and part[key] is None):
        yield f"{path}.{key}", "A null would remove what the operator put there.", _REMOVE


def _containers(pod_spec: Object, path: str) -> Iterator[tuple[str, Object]]:
    for kind in ("initContainers", "containers"):
        for index, container in enumerate(pod_spec.get(kind) or ()):
            yield f"{path}.{kind}[{index}]", container


def _owned_metadata(metadata: Object, path: str) -> Iterator[Fault]:
    others = {k: _REMOVE for k, v in metadata.items() if v and k not in ("labels", "annotations")}
    yield from _set_in(metadata, others, path)
    for kind in ("labels", "annotations"):
        for key in metadata.get(kind) or ():
            if key.startswith(f"{contract.GROUP}/") or key in _SCHEDULER_KEYS:
                yield f"{path}.{kind}.{key}", "The operator decides it.", _REMOVE


def _owned_in_container(container: Object, own: str, devices: str, path: str) -> Iterator[Fault]:
    resources = container.get("resources") or {}
    for kind in ("limits", "requests"):
        for name in resources.get(kind) or ():
            if name == devices or name.startswith("huawei.com/"):
                yield f"{path}.resources.{kind}", f"It asks for {name}.", "Set parallelism."
    if container["name"] != own:
        return
    image = {"image": "Set spec.runtime.image." if own == engine_pod.CONTAINER else _REMOVE}
    replaceable = own == router.CONTAINER and container.get("image")
    yield from _set_in(container, _CONTAINER_OWNERS | ({} if replaceable else image), path)
    yield from _set_in(resources, {}, f"{path}.resources")
    actions = dict.fromkeys(_PROBE_ACTIONS, "Change only the probe's timing.")
    yield from _set_in(container.get("readinessProbe") or {}, actions, f"{path}.readinessProbe")
    for index, mount in enumerate(container.get("volumeMounts") or ()):
        if mount["mountPath"].rstrip("/") in sources.MOUNT_POINTS:
            yield (
                f"{path}.volumeMounts[{index}]",
                "The model is mounted there.",
                "Use another path.",
            )


def _owned_in_engine_pod(pod_spec: Object, pool: NodePool, path: str) -> Iterator[Fault]:
    scheduler = pod_spec.get("schedulerName", "volcano" if pool.volcano else None)
    if pool.volcano != (scheduler == "volcano"):
        yield f"{path}.schedulerName", f"It differs from pool {pool.name}'s.", _POOL
    for label, value in (pod_spec.get("nodeSelector") or {}).items():
        allowed = pool.node_selector.get(label, [value])
        if value not in ([allowed] if isinstance(allowed, str) else allowed):
            message = f"No node of pool {pool.name} has {label}={value}."
            yield f"{path}.nodeSelector", message, "Remove it, or name another pool."
    for index, volume in enumerate(pod_spec.get("volumes") or ()):
        name = volume["name"]
        if name in (*_MODEL_VOLUMES, *(f"host-{n}" for n in range(len(pool.host_mounts)))):
            yield f"{path}.volumes[{index}]", f"The pod has a volume {name}.", "Use another name."


def _owned(template: Object, role: str, pool: NodePool, path: str) -> Iterator[Fault]:
    pod_spec, is_router = template.get("spec") or {}, role == "router"
    yield from _set_in(template, {}, path)
    yield from _owned_metadata(template.get("metadata") or {}, f"{path}.metadata")
    owners = _POD_OWNERS | (_ROUTER_POD_OWNERS if is_router else _ENGINE_POD_OWNERS)
    yield from _set_in(pod_spec, owners, f"{path}.spec")
    own = router.CONTAINER if is_router else engine_pod.CONTAINER
    for place, container in _containers(pod_spec, f"{path}.spec"):
        yield from _owned_in_container(container, own, pool.resource_name, place)
    if not is_router:
        yield from _owned_in_engine_pod(pod_spec, pool, f"{path}.spec")


def _repeated(pod_spec: Object, path: str) -> Iterator[Fault]:
    """Merging would keep only the last."""
    for place, part in ((path, pod_spec), *_containers(pod_spec, path)):
        for field in ("containers", "initContainers", "volumes", "volumeMounts", "ports"):
            keys = Counter(item[MERGE_KEYS[field]] for item in part.get(field) or ())
            for key in (key for key in keys if keys[key] > 1):
                yield f"{place}.{field}", f"{quote(key)} is there twice.", "Keep one."


def _merged_container(container: Object, volumes: set[str], own: str) -> Iterator[tuple[str, str]]:
    name, resources = container["name"], container.get("resources", {})
    if not container.get("image"):
        yield f"Container {name} has no image.", f"Give it one, or name it {own} to change ours."
    for mount in container.get("volumeMounts", ()):
        if mount["name"] not in volumes:
            yield f"Container {name} mounts {quote(mount['name'])}.", "Add that volume."
    paths = Counter(mount["mountPath"].rstrip("/") for mount in container.get("volumeMounts", ()))
    for path in (path for path in paths if paths[path] > 1):
        yield f"Container {name} has two mounts at {quote(path)}.", "Use another path."
    for resource, limit in resources.get("limits", {}).items():
        request = resources.get("requests", {}).get(resource, 0)
        if (amount(request) or 0) > (amount(limit) or 0):
            message = (
                f"Container {name} requests {request} of {resource}, above its limit, {limit}."
            )
            yield message, "Raise the limit, or set the request too."
    for probe in (key for key in container if key.endswith("Probe")):
        if sum(action in container[probe] for action in _PROBE_ACTIONS) != 1:
            yield f"The {probe} of {name} needs exactly one action.", "Give it httpGet or exec."
    names = Counter(port["name"] for port in container.get("ports", ()) if "name" in port)
    for port_name in (key for key in names if names[key] > 1):
        yield f"Container {name} has two ports named {quote(port_name)}.", "Rename yours."


def _merged(pod_spec: Object, role: str, path: str) -> Iterator[Fault]:
    own = router.CONTAINER if role == "router" else engine_pod.CONTAINER
    volumes = {volume["name"] for volume in pod_spec.get("volumes", ())}
    containers = [container for _, container in _containers(pod_spec, path)]
    if len({container["name"] for container in containers}) < len(containers):
        yield path, "An init container has a container's name.", "Rename it."
    taken: dict[str, range | tuple[int, ...]] = {
        "the router": (ports.ROUTER_HTTP, ports.ROUTER_ADMIN)
    }
    if role != "router":
        taken = {**ports.RESERVED, **ports.of_role(role)}
    for container in containers:
        yield from ((path, *fault) for fault in _merged_container(container, volumes, own))
        for port in container.get("ports", ()) if container["name"] != own else ():
            for user in (user for user in taken if port["containerPort"] in taken[user]):
                yield path, f"Port {port['containerPort']} belongs to {user}.", "Use another port."


def _rendered(service: ResolvedService, role: str, pool: NodePool) -> Object | None:
    """None while other rules keep the pod from being rendered."""
    spec = service.spec
    if role == "router":
        drain_seconds = spec.timeouts.drain_seconds
        made = router.objects(service.name, spec.router, drain_seconds, service.site, pool.name)
        (pod,) = (item["spec"]["template"] for item in made if item["kind"] == "Deployment")
    elif (
        location.parse(spec.model.uri)
        and spec.engines()[role].parallelism.devices <= MAX_DEVICES_PER_ROLE
    ):
        members = layout.members(spec, role, pool)
        # Arguments have their own rules, and change nothing that is checked here.
        bare = {
            name: found.model_copy(update={"args": []}) for name, found in spec.engines().items()
        }
        resolved = ResolvedService.of(
            service.name, spec.model_copy(update=bare), service.site, None
        )
        any_image = replace(resolved.engine_image, reference=resolved.image or "image")
        pod = engine_pod.template(replace(resolved, engine_image=any_image), members[0], members)
    else:
        return None
    pod_spec: Object = pod["spec"]
    return pod_spec


def _template(service: ResolvedService, role: str, template: Object, pool: NodePool) -> Findings:
    path = f"spec.{role}.podTemplate"
    if faults := list(
        islice(pod_shape.faults(template, "V1PodTemplateSpec", path), MOST_OF_A_KIND)
    ):
        yield from (SHAPE.at(*fault) for fault in faults)
        return
    pod_spec = template.get("spec") or {}
    yield from (SHAPE.at(*fault) for fault in _repeated(pod_spec, f"{path}.spec"))
    for place, container in _containers(pod_spec, f"{path}.spec"):
        if container["name"] in (engine_pod.CONTAINER, router.CONTAINER):
            given = container.get("env") or []
            yield from variables.check_list(service, role, given, f"{place}.env")
    if owned := list(_owned(template, role, pool, path)):
        yield from (OWNED.at(*fault) for fault in owned)
    elif merged := _rendered(service, role, pool):
        yield from (MERGED.at(*fault) for fault in _merged(merged, role, f"{path}.spec"))


def _owned_in_proxy(template: Object, own: str, path: str) -> Iterator[Fault]:
    pod_spec = template.get("spec") or {}
    yield from _set_in(template, {}, path)
    yield from _owned_metadata(template.get("metadata") or {}, f"{path}.metadata")
    draining = {"terminationGracePeriodSeconds": "Set spec.drainSeconds."}
    yield from _set_in(pod_spec, _POD_OWNERS | _ROUTER_POD_OWNERS | draining, f"{path}.spec")
    for place, container in _containers(pod_spec, f"{path}.spec"):
        if container["name"] == own:
            yield from _set_in(container, dict.fromkeys(_CONTAINER_OWNERS, _REMOVE), place)
        elif not container.get("image"):
            yield place, "It has no image.", f"Give it one, or name it {own} to change ours."


def check_proxy(template: Object, own: str, path: str) -> Findings:
    """Check the podTemplate of a gateway, whose container is named `own`."""
    if faults := list(
        islice(pod_shape.faults(template, "V1PodTemplateSpec", path), MOST_OF_A_KIND)
    ):
        yield from (SHAPE.at(*fault) for fault in faults)
        return
    yield from (SHAPE.at(*fault) for fault in _repeated(template.get("spec") or {}, f"{path}.spec"))
    yield from (OWNED.at(*fault) for fault in _owned_in_proxy(template, own, path))


def check(service: ResolvedService) -> Findings:
    """Check each podTemplate, alone and merged over the rendered pod."""
    spec = service.spec
    templates = {name: role.engine.pod_template for name, role in service.roles.items()}
    for role, template in (templates | {"router": spec.router.pod_template}).items():
        if template:
            yield from _template(service, role, template, service.pool)
    annotations, path = spec.router.service.annotations, "spec.router.service.annotations"
    yield from (LABELS.at(*f) for f in pod_shape.label_faults(annotations, path, values=False))
    if key := spec.topology_key:
        yield from (LABELS.at(*f) for f in pod_shape.form_faults(key, "key", "spec.topologyKey"))
