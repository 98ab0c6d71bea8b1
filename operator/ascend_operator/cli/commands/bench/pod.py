"""The pod, without NPUs, that runs vLLM's own serving benchmark against a service."""

import json
from pathlib import PurePosixPath
from typing import Final

from ascend_operator.api.base import API_VERSION, SERVICE_KIND, Object
from ascend_operator.api.spec import SecretKey
from ascend_operator.plan import command
from ascend_operator.render import common, engine_pod, pod_download
from ascend_operator.render.merge import merge
from ascend_operator.render.revision import Revision
from ascend_runtime import contract

LABEL: Final = f"{contract.GROUP}/bench"
CONTAINER: Final = "bench"
RESULT_PREFIX: Final = "aisctl bench result: "
# What `vllm bench serve` calls, once for each list of flags: importing vLLM takes longer than a
# short run. It is passed as text, since a stock image holds none of our code.
_DRIVER = f"""
import json, os, sys
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

lines = map(str.split, os.environ.get("{contract.API_KEY}", "").lstrip("\\ufeff").splitlines())
if keys := [words[0] for words in lines if len(words) == 1 and not words[0].startswith("#")]:
    os.environ["OPENAI_API_KEY"] = keys[0]
parser = FlexibleArgumentParser()
serve.add_cli_args(parser)
for flags in json.loads(sys.argv[1]):
    result = serve.main(parser.parse_args([*flags, "--save-detailed"]))
    kept = {{name: value for name, value in result.items() if isinstance(value, (int, float))}}
    kept["error"] = next(filter(None, result.get("errors", ())), "")[-300:]
    print("\\n{RESULT_PREFIX}" + json.dumps(kept), flush=True)
"""
_SCRATCH = "/tmp"
_VARIABLES = {
    # Both would load the NPU's driver, which this pod does not have.
    "VLLM_PLUGINS": "",
    "TORCH_DEVICE_BACKEND_AUTOLOAD": "0",
    # Otherwise torch looks the user up in /etc/passwd.
    "USER": "bench",
    **dict.fromkeys(("HOME", "HF_HOME", "MODELSCOPE_CACHE"), _SCRATCH),
}
# The pod goes where the engine's image and the model's volume are known to work.
_PLACEMENT = ("nodeSelector", "tolerations", "imagePullSecrets", "securityContext")


def _reaches_hub(variable: str) -> bool:
    hub = variable.startswith(("HF_", "MODELSCOPE_", "VLLM_USE_MODELSCOPE"))
    own_cache = variable.endswith(("_HOME", "_CACHE", "_OFFLINE"))
    return (hub and not own_cache) or variable.upper().endswith("_PROXY")


def _bypassing_proxy(variables: list[Object], host: str) -> list[Object]:
    """A proxy that is meant for the hub must not be measured too."""
    given = [v.get("value", "") for v in variables if v["name"].lower() == "no_proxy"]
    others = [v for v in variables if v["name"].lower() != "no_proxy"]
    return [*others, {"name": "no_proxy", "value": ",".join([*given, host])}]


def render(service: Object, revision: Revision, runs: list[list[str]], seconds: int) -> Object:
    """It has the image and the tokenizer of the decode pods, and one list of flags for each run."""
    metadata, stored = service["metadata"], revision.identity()
    decode = stored.roles["decode"]
    theirs = revision.templates["decode"].load()["pods"][0]["spec"]
    (engine,) = (c for c in theirs["containers"] if c["name"] == engine_pod.CONTAINER)
    model_path = engine["args"][engine["args"].index("serve") + 1].replace("$$", "$")
    settings = decode["decode"]["args"]
    scheme, repository, *_ = decode["model"]["uri"]
    hub_variables = [v for v in engine["env"] if _reaches_hub(v["name"])]
    initial = (container["name"] for container in theirs.get("initContainers", ()))
    if scheme == "modelscope" and pod_download.CONTAINER in initial:
        # The engine's copy is in its own pod.
        model_path = repository
        hub_variables = merge(hub_variables, common.plain({"VLLM_USE_MODELSCOPE": "true"}), "env")
    tokenizer = settings.get("--tokenizer", model_path)
    host = f"{metadata['name']}.{metadata['namespace']}.svc"
    shared = [
        f"--base-url=http://{host}:{revision.port}",
        f"--model={decode['model']['servedName']}",
        f"--tokenizer={tokenizer}",
        f"--tokenizer-mode={settings.get('--tokenizer-mode', 'auto')}",
    ]
    if decode["model"].get("trustRemoteCode"):
        shared.append("--trust-remote-code")
    mounts = [
        mount | {"readOnly": True}
        for mount in engine["volumeMounts"]
        if PurePosixPath(tokenizer).is_relative_to(mount["mountPath"])
    ]
    volumes = [v for v in theirs["volumes"] if any(v["name"] == m["name"] for m in mounts)]
    variables = _bypassing_proxy(hub_variables, host)
    if key := stored.router["router"].get("apiKeySecret"):
        variables.append(common.from_secret(contract.API_KEY, SecretKey.model_validate(key)))
    container = {
        "name": CONTAINER,
        "image": engine["image"],
        "command": ["python3", "-c", _DRIVER],
        "args": [command.escape(json.dumps([[*shared, *flags] for flags in runs]))],
        "env": [*variables, *common.plain(_VARIABLES)],
        "volumeMounts": [*mounts, {"name": "scratch", "mountPath": _SCRATCH}],
        "resources": {"requests": {"cpu": "1", "memory": "2Gi"}},
        "securityContext": common.UNPRIVILEGED_CONTAINER,
    }
    spec = {field: theirs[field] for field in _PLACEMENT if field in theirs} | {
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "activeDeadlineSeconds": seconds,
        "terminationGracePeriodSeconds": 1,
        "containers": [container],
        "volumes": [*volumes, {"name": "scratch", "emptyDir": {}}],
    }
    if nodes := theirs.get("affinity", {}).get("nodeAffinity"):
        spec["affinity"] = {"nodeAffinity": nodes}
    owner = {"apiVersion": API_VERSION, "kind": SERVICE_KIND, "name": metadata["name"]}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": f"{metadata['name'][:48].rstrip('-')}-bench-",
            "labels": {LABEL: metadata["name"]},
            "ownerReferences": [owner | {"uid": metadata["uid"]}],
        },
        "spec": spec,
    }
