"""The key that a service's engines ask for, and what makes a pod ask for it.

It is added to a pod as its instance starts, and is no part of a stored template. So it changes no
hash, and the pods of a revision that an earlier release stored gain it too.
"""

import json
import secrets
from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.engines import images
from ascend_operator.plan import names, sources
from ascend_operator.render import common, limits, stock_image
from ascend_runtime import contract
from ascend_runtime.guard import export, fingerprint, key, redaction

CONTAINER: Final = "bring-guard"
KEY_VOLUME: Final = "ais-engine-key"
CODE_VOLUME: Final = "ais-guard"
KEY_ENTRY: Final = "key"
# On a pod that was running when its deleted key was made anew.
KEY_MADE_ANNOTATION: Final = f"{contract.GROUP}/key-made-at"
# This version's routers send no key, and its images hold no guard.
KEYLESS_VERSION: Final = "0.1.0"
# vLLM's Rust server loads no Python middleware. The second variable turns it on in 0.23.
RUST_SERVER_VARIABLES: Final = ("VLLM_USE_RUST_FRONTEND", "VLLM_RUST_FRONTEND_PATH")
_KEY_FOLDER = "/var/run/ascend-inference/engine-key"
_CODE_FOLDER = "/opt/ais-guard"
# Routers fetch all media. No host has this name, so an engine fetches none, in whatever field.
_NO_MEDIA = "--allowed-media-domains=fetched-by-the-router.invalid"
# Our image sets this. In any other, vLLM would report the model and the hardware to its project.
_NO_USAGE_REPORTS = "VLLM_NO_USAGE_STATS"


def secret(service: str) -> Object:
    """A Secret with a new key. The operator creates it once, and can never read it."""
    return {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": names.engine_key(service)},
        "stringData": {KEY_ENTRY: secrets.token_hex(32)},
    }


def mount_key(pod_spec: Object, container: Object, service: str) -> None:
    """Give one of the pod's containers the key, as a file, which the kubelet refreshes."""
    entry = {"key": KEY_ENTRY, "path": KEY_ENTRY}
    source = {"secretName": names.engine_key(service), "items": [entry]}
    pod_spec.setdefault("volumes", []).append({"name": KEY_VOLUME, "secret": source})
    mount = {"name": KEY_VOLUME, "mountPath": _KEY_FOLDER, "readOnly": True}
    container.setdefault("volumeMounts", []).append(mount)
    variable = common.plain({key.FILE_VARIABLE: f"{_KEY_FOLDER}/{KEY_ENTRY}"})
    container.setdefault("env", []).extend(variable)


def knows_keys(image: str, site: Site) -> bool:
    """Whether one of the project's images is certainly of a version that has the guard."""
    version = images.version_in_tag(image)
    return image == site.operator_image or version not in (None, KEYLESS_VERSION)


def uses_rust_server(variable: Object) -> bool:
    """Whether this variable of an engine may replace vLLM's Python server."""
    return variable["name"] in RUST_SERVER_VARIABLES and variable.get("value") != "0"


def _launcher_image(pod_spec: Object, engine: Object) -> str:
    copiers = (c for c in pod_spec.get("initContainers", ()) if c["name"] == stock_image.CONTAINER)
    return str(next(copiers, engine)["image"])


def _wrap_launcher(pod_spec: Object, engine: Object, site: Site) -> None:
    copier = stock_image.copier(CONTAINER, export.__name__, CODE_VOLUME, _CODE_FOLDER, site)
    limits.set_default(copier, cpu="1", memory="256Mi")
    pod_spec["initContainers"] = [copier, *pod_spec.get("initContainers", ())]
    pod_spec["volumes"].append({"name": CODE_VOLUME, "emptyDir": {}})
    engine["volumeMounts"].append({**copier["volumeMounts"][0], "readOnly": True})
    python, *launcher = engine["command"]
    engine["command"] = [python, _CODE_FOLDER, *launcher]


def _ask_for_fingerprint(pod: Object, engine: Object, model: Object, package: str) -> None:
    """Only engines that exchange KV need one, and only for weights that no hub's commit pins."""
    folders = {
        scheme: [each.path for each in sources.in_identity(model) if each.location.scheme == scheme]
        for scheme in ("pvc", "hostpath")
    }
    if contract.PAIRING_LABEL in pod["metadata"]["labels"] and any(folders.values()):
        engine["env"] += common.plain({fingerprint.FOLDERS_VARIABLE: json.dumps(folders)})
        engine["args"].append(f"--middleware={package}.fingerprint.Report")
        pod["metadata"]["annotations"][contract.FINGERPRINTED_ANNOTATION] = "true"


def protect(
    pod: Object, engine: Object, service: str, model: Object, site: Site, *, key_is_sent: bool
) -> None:
    """Give an engine pod the guard. If it can, it also asks for the key and fetches no media.

    `model` is that part of the role's stored identity.
    """
    pod_spec, package = pod["spec"], "ascend_runtime.guard"
    if not knows_keys(_launcher_image(pod_spec, engine), site):
        _wrap_launcher(pod_spec, engine, site)
        package = export.PACKAGE
    from_secrets = [v["name"] for v in engine["env"] if "secretKeyRef" in v.get("valueFrom", {})]
    if from_secrets:
        engine["env"] += common.plain({redaction.SECRET_VARIABLES: ",".join(from_secrets)})
    if all(variable["name"] != _NO_USAGE_REPORTS for variable in engine["env"]):
        engine["env"] += common.plain({_NO_USAGE_REPORTS: "1"})
    if not key_is_sent or any(map(uses_rust_server, engine["env"])):
        return
    mount_key(pod_spec, engine, service)
    if contract.HTTP_PORTS_ANNOTATION in pod["metadata"]["annotations"]:
        engine["args"] += [_NO_MEDIA, f"--middleware={package}.middleware.RequireKey"]
        _ask_for_fingerprint(pod, engine, model, package)
    pod["metadata"]["annotations"][contract.GUARDED_ANNOTATION] = "true"
