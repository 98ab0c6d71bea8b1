"""The model cache in pods: what engines mount, and the pods that fill and list it."""

from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.api.spec import ModelCache, SecretKey
from ascend_operator.plan import command, names, weights
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import common, limits, proxy
from ascend_operator.render.merge import merge
from ascend_runtime import contract

VOLUME: Final = "ais-model-cache"
COMPILED_MOUNT_POINT: Final = "/var/cache/compiled"
# The cache's entries that a pod uses, with spaces between.
ENTRIES_ANNOTATION: Final = f"{contract.GROUP}/cache-entries"
_COMMAND = ["python3", "-m", "ascend_operator.model_cache"]
_ROOT = "/cache"
_COMPILED = "compiled/"
_REPOSITORY_FLAGS = ("--tokenizer", "--hf-config-path", "--generation-config", "--lora-modules")
_COMPILE_VARIABLES = {
    "VLLM_CACHE_ROOT": f"{COMPILED_MOUNT_POINT}/vllm",
    "TRITON_CACHE_DIR": f"{COMPILED_MOUNT_POINT}/triton",
    # CANN takes only a folder that exists.
    "ASCEND_CACHE_PATH": COMPILED_MOUNT_POINT,
}


def _volume(cache: ModelCache) -> Object:
    if cache.claim_name:
        return {"name": VOLUME, "persistentVolumeClaim": {"claimName": cache.claim_name}}
    return {"name": VOLUME, "hostPath": {"path": cache.host_path, "type": "DirectoryOrCreate"}}


def _add_volume(pod_spec: Object, cache: ModelCache) -> str:
    """Return its name. A pod cannot hold one claim as two volumes."""
    for volume in pod_spec["volumes"]:
        claim = volume.get("persistentVolumeClaim", {})
        if cache.claim_name and claim.get("claimName") == cache.claim_name:
            claim["readOnly"] = False
            return str(volume["name"])
    pod_spec["volumes"].append(_volume(cache))
    return VOLUME


def _security(pod_spec: Object) -> Object:
    """Run as the engines do: as root without capabilities, unless the pod names a user."""
    given = pod_spec.get("securityContext", {})
    names_user = "runAsUser" in given or given.get("runAsNonRoot")
    return common.UNPRIVILEGED_CONTAINER | ({} if names_user else {"runAsUser": 0})


def _compiled_entry(service: ResolvedService, role: str, pod_spec: Object) -> str:
    """Of the pod template only the user counts, so `aisctl restart` finds what was compiled."""
    engine, variables = pod_spec["containers"][0], service.roles[role].variables
    # One user could not add to the folders that another has made.
    users = [part.get("securityContext", {}).get("runAsUser") for part in (pod_spec, engine)]
    return _COMPILED + names.digest([engine["image"], engine["args"], variables, users], 16)


def entries_of(template: Object, namespace: str) -> list[str]:
    """The entries that a pod of this stored template uses."""
    entries = template["metadata"].get("annotations", {}).get(ENTRIES_ANNOTATION, "").split()
    return [f"{each}-{namespace}" if each.startswith(_COMPILED) else each for each in entries]


def keep_to_namespace(template: Object, namespace: str) -> None:
    """Give a new pod its namespace's own compile cache, since engines run what they find there.

    This happens when the pod is made, so that it holds for every stored revision.
    """
    if not (entries := entries_of(template, namespace)):
        return
    template["metadata"]["annotations"][ENTRIES_ANNOTATION] = " ".join(entries)
    for mount in template["spec"]["containers"][0]["volumeMounts"]:
        if mount["mountPath"] == COMPILED_MOUNT_POINT and (folder := mount.get("subPath")):
            mount["subPath"] = f"{folder}-{namespace}"


def read_from(models: Object, engine: Object, service: ResolvedService, role: str) -> None:
    """Give the engine a cache's folder of models, which `models` names as a mount does."""
    mount = models | {"readOnly": True, "mountPath": weights.CACHE_MOUNT_POINT}
    engine["volumeMounts"] = [*engine["volumeMounts"], mount]
    given = service.roles[role]
    named = [*map(given.settings.get, _REPOSITORY_FLAGS), (given.speculation or {}).get("model")]
    # Unless a flag still names a repository, the engine has no use for ModelScope's client.
    if not any("/" in str(value) for value in named):
        engine["env"] = [each for each in engine["env"] if each["name"] != "VLLM_USE_MODELSCOPE"]


def attach(pod: Object, service: ResolvedService, role: str) -> None:
    """Give an engine pod, with the user's template merged, its weights and its compile cache."""
    pod_spec, cache, uris = pod["spec"], service.model_cache, weights.cached_uris(service)
    assert cache is not None
    engine, volume = pod_spec["containers"][0], _add_volume(pod_spec, cache)
    compiled = _compiled_entry(service, role, pod_spec)
    pod["metadata"]["annotations"][ENTRIES_ANNOTATION] = " ".join([*uris, compiled])
    mount = {"name": volume, "mountPath": COMPILED_MOUNT_POINT, "subPath": compiled}
    engine["volumeMounts"] = [*engine["volumeMounts"], mount]
    engine["env"] = merge(common.plain(_COMPILE_VARIABLES), engine["env"], "env")
    if uris:
        models = {"name": volume, "subPath": "models", "readOnly": True}
        read_from(models, engine, service, role)
        gate = {
            "name": contract.AWAIT_MODEL_CONTAINER,
            "image": service.site.operator_image,
            # A pod on a claim gives its NPUs back, and does not wait for a download.
            "command": [*_COMMAND, "check" if cache.claim_name else "await", *uris],
            "volumeMounts": [models | {"mountPath": f"{_ROOT}/models"}],
            "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
            "securityContext": _security(pod_spec),
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        limits.set_default(gate, cpu="1", memory="256Mi")
        pod_spec["initContainers"] = [*pod_spec.get("initContainers", ()), gate]


def download(service: ResolvedService) -> Object | None:
    """What a revision stores of its download. The site's settings are added at each attempt."""
    cache, uris = service.model_cache, weights.cached_uris(service)
    # A claim is tried out even with nothing to download, since engines cannot start without it.
    if cache is None or not (uris or cache.claim_name):
        return None
    pod_spec, variables = common.like_decode(service.spec)
    if cache.claim_name:
        # A volume may be bound to the zone or the node of the first pod that uses it.
        common.keep_within(pod_spec, service.pool)
    else:
        pod_spec.pop("nodeSelector", None)
        pod_spec["tolerations"] = [{"operator": "Exists"}]
    token = service.spec.model.token_secret
    return {
        "cache": cache.dump(),
        "uris": uris,
        "tokenSecret": token and token.dump(),
        "env": variables,
        "podSpec": pod_spec,
    }


def task_container(
    arguments: list[str], place: Object, site: Site, *, fields: Object, access: common.Access
) -> Object:
    """Runs one command on the cache that `place` mounts, in a pod with these `fields`."""
    return {
        "name": contract.MODEL_CACHE_CONTAINER,
        "image": site.operator_image,
        "command": _COMMAND,
        "args": list(map(command.escape, arguments)),
        "env": access.variables,
        "volumeMounts": [*access.mounts, place | {"mountPath": _ROOT}],
        "resources": {
            "requests": {"cpu": "250m", "memory": "512Mi"},
            "limits": {"cpu": "4", "memory": "8Gi"},
        },
        "securityContext": _security(fields),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def task_pod(
    cache: ModelCache,
    arguments: list[str],
    node: str | None,
    site: Site,
    *,
    fields: Object,
    access: common.Access,
) -> Object:
    """The spec of a pod without NPUs that works on the whole cache."""
    container = task_container(arguments, {"name": VOLUME}, site, fields=fields, access=access)
    ours = {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [*access.volumes, _volume(cache)],
        **({"nodeName": node} if node else {"tolerations": proxy.LEAVE_A_LOST_NODE}),
        **common.pull_secrets(site),
    }
    pod_spec: Object = merge(ours, fields)
    return pod_spec


def download_pod(name: str, stored: Object, node: str | None, site: Site) -> Object:
    """The pod that carries out a stored `download`."""
    token = stored["tokenSecret"] and SecretKey.model_validate(stored["tokenSecret"])
    access = common.hub_access({uri.partition(":")[0] for uri in stored["uris"]}, token, site)
    access = common.with_variables(access, stored["env"])
    cache, arguments = ModelCache.model_validate(stored["cache"]), ["download", *stored["uris"]]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name, "labels": {common.TASK_LABEL: "download"}},
        "spec": task_pod(cache, arguments, node, site, fields=stored["podSpec"], access=access),
    }
