"""The template of one prefill, decode or FFN pod: all but its instance's name and epoch."""

import math
from collections.abc import Sequence

from ascend_operator.api.base import Object
from ascend_operator.api.site import HostMount
from ascend_operator.engines.profile import DEFAULT_MEMORY_USE
from ascend_operator.facts import volcano
from ascend_operator.facts.chips import CHIPS
from ascend_operator.plan import command, kv_pool, layout, names, ports, sources
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import common, limits, model_cache, placement, pod_download, stock_image
from ascend_operator.render.kv_pool import engine_patch
from ascend_operator.render.merge import merge
from ascend_runtime import contract

CONTAINER = common.ENGINE_CONTAINER
LAUNCHER = ["python3", "-m", "ascend_runtime.launch"]
SHARED_MEMORY_GI_PER_DEVICE = 1
_PROBE_SECONDS = 2
# After draining, for the engine itself to stop.
_STOP_SECONDS = 45
# Beside the weights, a download holds tokenizers and adapters, and the pod writes caches and logs.
_DOWNLOAD_MARGIN, _SCRATCH_GI = 1.1, 2
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_CACHE")


def _host_memory_gi(service: ResolvedService, member: layout.Member) -> int:
    pool = service.pool
    each = pool.memory_gi_per_device + SHARED_MEMORY_GI_PER_DEVICE
    each += kv_pool.host_memory_gi(service.spec, member.role)
    if member.role == "decode" and service.kv_connector and service.kv_connector.through_host:
        # Each worker pins as much host memory as its KV cache has on the device.
        given = service.roles["decode"].settings
        fixed, share = given.get("--kv-cache-memory-bytes"), given.get("--gpu-memory-utilization")
        share = share if isinstance(share, int | float) else DEFAULT_MEMORY_USE
        each += fixed / 2**30 if isinstance(fixed, int) else pool.device_memory_gi * share
    return math.ceil(each * member.devices)


def _container_ports(service: ResolvedService, member: layout.Member) -> list[Object]:
    """On a node's network these keep two pods of one role from being placed together."""
    used = layout.listening_ports(service.spec, member)
    named = {"health": "health", "http": "http", "afd-metrics": "afd"}
    return [
        {"name": f"{name}-{index}" if index else name, "containerPort": port}
        for use, name in named.items()
        for index, port in enumerate(used.get(use, ()))
    ]


def _container(
    service: ResolvedService, member: layout.Member, mounts: list[Object], access: list[Object]
) -> Object:
    spec, pool = service.spec, service.pool
    devices = {pool.resource_name: str(member.devices)}
    ready = {"httpGet": {"path": "/ready", "port": "health"}, "timeoutSeconds": 5}
    variables = [
        common.from_field(contract.POD_ADDRESS, "status.podIP"),
        common.from_field("HCCL_IF_IP", "status.podIP"),
        *common.plain(command.variables(service, member)),
        *access,
    ]
    return {
        "name": CONTAINER,
        "image": service.image,
        "command": LAUNCHER,
        "args": command.engine_command(service, member),
        "env": merge(variables, common.user_variables(spec.engines()[member.role].env), "env"),
        "ports": _container_ports(service, member),
        "resources": {
            "requests": {
                "cpu": f"{pool.cpu_per_device * member.devices:g}",
                "memory": f"{_host_memory_gi(service, member)}Gi",
                **devices,
            },
            "limits": devices,
        },
        "volumeMounts": mounts,
        "startupProbe": {
            **ready,
            "periodSeconds": _PROBE_SECONDS,
            "failureThreshold": math.ceil(spec.timeouts.startup_seconds / _PROBE_SECONDS),
        },
        "readinessProbe": {**ready, "periodSeconds": _PROBE_SECONDS, "failureThreshold": 3},
    }


def gang_annotations(service: ResolvedService, members: list[layout.Member]) -> dict[str, str]:
    """What the Ascend plugin of Volcano reads, from both the PodGroup and its pods."""
    found = {"huawei.com/schedule_minAvailable": str(len(members))}
    if policy := service.pool.policy:
        found |= volcano.annotations(policy, [member.devices for member in members])
    return found


def gang_labels(service: ResolvedService) -> dict[str, str]:
    """Return the labels that MindCluster reads, from both the PodGroup and its pods."""
    # The operator restarts whole instances; the scheduler's own rescheduling would race it.
    return {
        "ring-controller.atlas": CHIPS[service.spec.accelerator].ring_controller,
        "fault-scheduling": "off",
        "pod-rescheduling": "off",
    }


def _host_mounts(service: ResolvedService, instance: list[layout.Member]) -> Sequence[HostMount]:
    """A node that lacks a mounted file holds the pod up for good, so mount only what is used."""
    has_peers = len(instance) > 1 or service.spec.prefill or service.spec.kv_pool
    return service.pool.host_mounts if has_peers or not service.pool.mounts_only_for_peers else ()


def _reserve_disk(pod_spec: Object, service: ResolvedService, engine: Object) -> None:
    """Request the disk that a download takes, unless the user has sized it or sent it elsewhere."""
    spec, facts = service.spec, service.facts
    on_node_disk = {"name": common.HUB_CACHE_VOLUME, "emptyDir": {}} in pod_spec["volumes"]
    is_mounted = {"name": common.HUB_CACHE_VOLUME, "mountPath": common.HUB_CACHE}
    is_moved = any(
        variable["name"] in _CACHE_VARIABLES and variable.get("value") != common.HUB_CACHE
        for variable in engine["env"]
    )
    resources = engine["resources"]
    is_sized = any("ephemeral-storage" in resources[part] for part in ("requests", "limits"))
    if (
        not (facts and on_node_disk and is_mounted in engine["volumeMounts"])
        or is_moved
        or is_sized
    ):
        return
    size = sum(
        checkpoint.weight_bytes or 0
        for source, checkpoint in ((sources.model(spec), facts), (sources.draft(spec), facts.draft))
        if source and source.location.on_hub and checkpoint
    )
    if size:
        gibibytes = math.ceil(size * _DOWNLOAD_MARGIN / 2**30) + _SCRATCH_GI
        resources["requests"] = {**resources["requests"], "ephemeral-storage": f"{gibibytes}Gi"}


def template(
    service: ResolvedService, member: layout.Member, instance: list[layout.Member]
) -> Object:
    """One member's pod, with the role's podTemplate merged over it."""
    spec, pool, site = service.spec, service.pool, service.site
    volumes, mounts, access = common.model_access(spec, site)
    shared_memory = f"{SHARED_MEMORY_GI_PER_DEVICE * member.devices}Gi"
    volumes.append({"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shared_memory}})
    mounts.append({"name": "shm", "mountPath": "/dev/shm"})
    for index, mount in enumerate(_host_mounts(service, instance)):
        volumes.append({"name": f"host-{index}", "hostPath": mount.dump()})
        mounts.append({"name": f"host-{index}", "mountPath": mount.path, "readOnly": True})
    access += common.plain({contract.ROUTERS: f"{names.router(service.name)}:{ports.ROUTER_ADMIN}"})

    labels = {
        **common.labels(service.name, member.role),
        contract.MEMBER_LABEL: str(member.number),
        **gang_labels(service),
    }
    annotations = {contract.INSTANCE_SIZE_ANNOTATION: str(len(instance))}
    if member.request_ports:
        annotations[contract.HTTP_PORTS_ANNOTATION] = ",".join(map(str, member.request_ports))
    pod_spec: Object = {
        "restartPolicy": "Never",
        "subdomain": names.peers(service.name),
        "automountServiceAccountToken": False,
        # A Service named "vllm" would otherwise set VLLM_PORT, which vLLM reads.
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": spec.timeouts.drain_seconds + _STOP_SECONDS,
        "containers": [_container(service, member, mounts, access)],
        "volumes": volumes,
        **common.pull_secrets(site),
    }
    stock_image.bring_launcher(pod_spec, site)
    if pool.host_network:
        pod_spec |= {"hostNetwork": True, "dnsPolicy": "ClusterFirstWithHostNet"}
    if pool.volcano:
        pod_spec["schedulerName"] = "volcano"
        annotations |= gang_annotations(service, instance)
    ours = {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod_spec}
    ours = merge(ours, engine_patch(service, member.role, CONTAINER))
    pod: Object = merge(ours, spec.engines()[member.role].pod_template)
    for container in pod["spec"].get("initContainers", ()):
        if container["name"] == stock_image.CONTAINER:
            limits.set_default(container, cpu="1", memory="256Mi")
    if service.model_cache:
        model_cache.attach(pod, service, member.role)
    else:
        pod_download.attach(pod, service, member.role)
        if "--download-dir" not in service.roles[member.role].settings:
            _reserve_disk(pod["spec"], service, pod["spec"]["containers"][0])
    placement.constrain(pod["spec"], service, instance)
    return pod
