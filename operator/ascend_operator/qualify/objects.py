"""The Kubernetes objects that the gate creates."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ascend_operator.api.base import API_VERSION, SERVICE_KIND, Object
from ascend_operator.api.site import Site
from ascend_operator.engines.images import Image
from ascend_operator.plan import layout
from ascend_operator.plan.command import escape
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.qualify.backend import FILES_MOUNT, OUTPUT_MOUNT
from ascend_operator.qualify.target import Target, bare_spec
from ascend_operator.render import common, engine_pod, guard
from ascend_runtime import contract

LABEL = f"{contract.GROUP}/qualify"


def _object(api_version: str, kind: str, name: str, **body: object) -> Object:
    metadata = {"name": name, "labels": {LABEL: "true"}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def files(name: str, texts: dict[str, str]) -> Object:
    """Return the ConfigMap that carries files into the task pod of the same name."""
    return _object("v1", "ConfigMap", name, data=texts)


def task_pod(
    name: str, target: Target, command: Sequence[str], *, has_files: bool, output: Path | None
) -> Object:
    """Return a pod placed as an engine would be, with another command and no model."""
    spec = bare_spec(target.pool.accelerator, target.pool.name)
    members = layout.instance(spec, "decode", target.pool)
    service = ResolvedService.of(name, spec, target.site, None)
    service = dataclasses.replace(service, engine_image=Image.named(target.image))
    template = engine_pod.template(service, members[0], members)
    pod_spec, (container,) = template["spec"], template["spec"]["containers"]
    for field in ("ports", "startupProbe", "readinessProbe"):
        del container[field]
    del pod_spec["subdomain"]
    pod_spec["terminationGracePeriodSeconds"] = 1
    container["args"] = ["--exec", *command]
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"

    volumes = [volume for volume in pod_spec["volumes"] if volume["name"] != "model"]
    mounts = [mount for mount in container["volumeMounts"] if mount["name"] != "model"]
    if has_files:
        volumes.append({"name": "files", "configMap": {"name": name}})
        mounts.append({"name": "files", "mountPath": FILES_MOUNT, "readOnly": True})
    if output:
        volumes.append({"name": "output", "hostPath": {"path": str(output), "type": "Directory"}})
        mounts.append({"name": "output", "mountPath": OUTPUT_MOUNT})
    pod_spec["volumes"], container["volumeMounts"] = volumes, mounts

    pod = _object("v1", "Pod", name, spec=pod_spec)
    pod["metadata"]["labels"] |= engine_pod.gang_labels(service)
    if target.pool.volcano:
        pod["metadata"]["annotations"] = engine_pod.gang_annotations(service, members)
        if target.pool.queue:
            pod["metadata"]["annotations"]["scheduling.volcano.sh/queue-name"] = target.pool.queue
    return pod


def service(name: str, target: Target, spec: Object) -> Object:
    """Return a service on the target's pool that fails at its first fault."""
    no_second_chances = {"repair": {"maxRestarts": 0}, "timeouts": {"drainSeconds": 0}}
    return _object(
        API_VERSION, SERVICE_KIND, name, spec=spec | target.placement() | no_second_chances
    )


def engine_call(name: str, service_name: str, site: Site, arguments: Sequence[str]) -> Object:
    """Return a pod of the service that makes one call to an engine, and ends."""
    container = {
        "name": engine_pod.CONTAINER,
        "image": site.operator_image,
        "command": ["python3", "-m", "ascend_operator.qualify.engine_call"],
        "args": [escape(argument) for argument in arguments],
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
        "securityContext": common.UNPRIVILEGED_CONTAINER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod_spec = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 1,
        "securityContext": common.UNPRIVILEGED_POD,
        "containers": [container],
        **common.pull_secrets(site),
    }
    guard.mount_key(pod_spec, container, service_name)
    pod = _object("v1", "Pod", name, spec=pod_spec)
    pod["metadata"]["labels"] |= common.labels(service_name)
    return pod
