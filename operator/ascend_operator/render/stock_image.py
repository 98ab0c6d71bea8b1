"""Brings the launcher and the plugin into an engine image that is not ours."""

from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.engines.images import is_our_image
from ascend_operator.render import common

CONTAINER: Final = "bring-launcher"
_FOLDER = "/opt/ais-launcher"
_VOLUME = "ais-launcher"


def copier(name: str, module: str, volume: str, folder: str, site: Site) -> Object:
    """An init container in which `module` copies code from the operator's image to a volume."""
    return {
        "name": name,
        "image": site.operator_image,
        "command": ["python3", "-m", module, folder],
        "volumeMounts": [{"name": volume, "mountPath": folder}],
        "resources": {"requests": {"cpu": "100m", "memory": "64Mi"}},
        "securityContext": common.UNPRIVILEGED_POD | common.UNPRIVILEGED_CONTAINER,
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }


def bring_launcher(pod_spec: Object, site: Site) -> None:
    """Add an init container that copies them from the operator's image, where that is needed."""
    (engine,) = pod_spec["containers"]
    if is_our_image(engine["image"]):
        return
    module = "ascend_runtime.launch.export"
    pod_spec["initContainers"] = [copier(CONTAINER, module, _VOLUME, _FOLDER, site)]
    pod_spec["volumes"].append({"name": _VOLUME, "emptyDir": {}})
    engine["volumeMounts"].append({"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True})
    # Setting PYTHONPATH in the pod instead would hide the image's, which has CANN's modules.
    engine["command"] = ["python3", _FOLDER]
