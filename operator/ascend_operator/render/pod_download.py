"""Without a model cache, an init container fetches the weights that vLLM cannot pin itself."""

from pathlib import PurePosixPath
from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.plan import weights
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import common, model_cache

CONTAINER: Final = "download-model"
_FOLDER_VARIABLES = {"hf": ("HF_HUB_CACHE", "HF_HOME"), "modelscope": ("MODELSCOPE_CACHE",)}
# The hubs' clients keep their own layouts in the same folder.
_SUBFOLDER = "ais"


def _place(service: ResolvedService, role: str, engine: Object, hub: str) -> Object:
    """The volume and the path within it to which the engine itself would have downloaded."""
    given = service.roles[role]
    folders = [
        given.settings.get("--download-dir"),
        *(given.variables.get(name) for name in _FOLDER_VARIABLES[hub]),
        common.HUB_CACHE,
    ]
    writable = [m for m in engine["volumeMounts"] if not (m.get("readOnly") or "subPathExpr" in m)]
    innermost_first = sorted(writable, key=lambda mount: -len(mount["mountPath"]))
    for folder in (PurePosixPath(folder) for folder in folders if isinstance(folder, str)):
        for mount in innermost_first:
            if folder.is_relative_to(mount["mountPath"]) and ".." not in folder.parts:
                within = folder.relative_to(mount["mountPath"])
                path = PurePosixPath(mount.get("subPath", ""), within, _SUBFOLDER)
                return {"name": mount["name"], "subPath": str(path)}
    return {"name": common.HUB_CACHE_VOLUME, "subPath": _SUBFOLDER}


def attach(pod: Object, service: ResolvedService, role: str) -> None:
    """Add it to an engine pod, with the user's template merged, if any weights need it."""
    if not (uris := weights.cached_uris(service)):
        return
    pod_spec, hub = pod["spec"], uris[0].partition(":")[0]
    engine = pod_spec["containers"][0]
    place = _place(service, role, engine, hub)
    access = common.hub_access([hub], service.spec.model.token_secret, service.site)
    access = common.with_variables(access, common.hub_variables(engine["env"]))
    container = model_cache.task_container(
        ["download", *uris], place, service.site, fields=pod_spec, access=access
    )
    pod_spec["initContainers"] = [
        *pod_spec.get("initContainers", ()),
        container | {"name": CONTAINER},
    ]
    models = place | {"subPath": f"{place['subPath']}/models"}
    model_cache.read_from(models, engine, service, role)
