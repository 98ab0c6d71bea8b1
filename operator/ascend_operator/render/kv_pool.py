"""A KV pool's master, and what an engine pod needs to join it."""

import json
from collections.abc import Iterable
from typing import Final

from ascend_operator.api.base import Object
from ascend_operator.api.site import Site
from ascend_operator.facts.chips import CHIPS
from ascend_operator.plan import command, kv_pool, names, ports
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import common, proxy, router
from ascend_operator.render.merge import merge
from ascend_runtime import contract
from ascend_runtime.guard.kv_pool import CONFIG_VARIABLE, SEED_VARIABLE, WEIGHTS_VARIABLE

ROLE: Final = "kv-pool"
_BUILD_LABEL = f"{contract.GROUP}/mooncake-build"
_CONFIG_ANNOTATION = f"{contract.GROUP}/mooncake-config"
_FOLDER, _FILE, _VOLUME = "/etc/ais-kv-pool", "mooncake.json", "ais-kv-pool"
_LEASE_FLAG = "--default_kv_lease_ttl"
# Mooncake 0.3.11's master links CANN, which links the driver. A pod without NPUs has no driver,
# so it gets CANN's stubs of it, as upstream's own machines without NPUs do.
_START = """\
toolkit=/usr/local/Ascend/ascend-toolkit
if [ -f $toolkit/set_env.sh ]; then
  source $toolkit/set_env.sh
  export LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/usr/local/lib:$toolkit/latest/$(uname -m)-linux/devlib
fi
exec "$0" "$@"
"""


def engine_patch(service: ResolvedService, role: str, container: str) -> Object:
    """To merge over an engine pod. The pod carries its own file, so a stored revision is whole."""
    if role != kv_pool.role_in(service.spec):
        return {}
    annotation = {"fieldPath": f"metadata.annotations['{_CONFIG_ANNOTATION}']"}
    variables = {
        CONFIG_VARIABLE: f"{_FOLDER}/{_FILE}",
        SEED_VARIABLE: str(kv_pool.seed(service, role)),
        WEIGHTS_VARIABLE: json.dumps(kv_pool.changeable_weights(service)),
    }
    if CHIPS[service.spec.accelerator].pools_over_roce:
        variables["HCCL_INTRA_ROCE_ENABLE"] = "1"
    engine = {
        "name": container,
        "env": common.plain(variables),
        "volumeMounts": [{"name": _VOLUME, "mountPath": _FOLDER, "readOnly": True}],
    }
    volume = {"name": _VOLUME, "downwardAPI": {"items": [{"path": _FILE, "fieldRef": annotation}]}}
    return {
        "metadata": {
            "annotations": {_CONFIG_ANNOTATION: json.dumps(kv_pool.store_config(service))}
        },
        "spec": {"containers": [engine], "volumes": [volume]},
    }


def name_weights(pod: Object, engine: Object, template: Object) -> None:
    """Give a new pod of a template that 0.1.0 stored the list of weights that it lacks."""
    is_told = any(variable["name"] == WEIGHTS_VARIABLE for variable in engine["env"])
    if _CONFIG_ANNOTATION in pod["metadata"]["annotations"] and not is_told:
        cached = template.get("download", {}).get("uris", ())
        folders = kv_pool.changeable_stored_weights(template["meaning"]["model"], cached)
        engine["env"] += common.plain({WEIGHTS_VARIABLE: json.dumps(folders)})


def master_pod(service: ResolvedService) -> Object | None:
    """It runs from the engines' image, for the same Mooncake, and so on their nodes."""
    if (role := kv_pool.role_in(service.spec)) is None:
        return None
    lease = kv_pool.lease_milliseconds(service.roles[role].variables)
    container = {
        "name": "master",
        "image": service.image,
        "command": ["mooncake_master"],
        "args": [
            f"--rpc_port={ports.KV_POOL}",
            f"--metrics_port={ports.KV_POOL_METRICS}",
            f"{_LEASE_FLAG}={lease}",
        ],
        "ports": [
            {"name": "rpc", "containerPort": ports.KV_POOL},
            {"name": "pool-metrics", "containerPort": ports.KV_POOL_METRICS},
        ],
        "resources": {
            "requests": {"cpu": "500m", "memory": "512Mi"},
            "limits": {"cpu": "4", "memory": "8Gi"},
        },
        "readinessProbe": {"tcpSocket": {"port": "rpc"}, "periodSeconds": 2},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    pod_spec: Object = {
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "containers": [container],
        "tolerations": proxy.LEAVE_A_LOST_NODE,
        **common.pull_secrets(service.site),
    }
    common.keep_within(pod_spec, service.pool)
    labels = common.labels(service.name, ROLE)
    if build := kv_pool.build_of(service.image):
        labels[_BUILD_LABEL] = build
    return {"metadata": {"labels": labels}, "spec": pod_spec}


def master_among(pods: Iterable[Object | None]) -> Object | None:
    """The one master of revisions that run side by side, given with those that serve first.

    An untried image must not take it from them, unless its engines would meet any other master.
    """
    found = (pod for pod in pods if pod)
    return min(found, key=lambda pod: _BUILD_LABEL in pod["metadata"]["labels"], default=None)


def _runnable(pod: Object) -> Object:
    """This is added to the stored pod, so that it holds for what 0.1.0 stored too."""
    (master,) = pod["spec"]["containers"]
    patch = {"name": master["name"], "command": ["bash", "-c", command.escape(_START)]}
    patch["command"] += master["command"]
    if not any(word.startswith(_LEASE_FLAG) for word in master["args"]):
        patch["args"] = [*master["args"], f"{_LEASE_FLAG}={kv_pool.lease_milliseconds({})}"]
    runnable: Object = merge(pod, {"spec": {"containers": [patch]}})
    return runnable


def objects(service: str, pod: Object, site: Site, pool: str) -> list[Object]:
    """The master's Deployment, Services and NetworkPolicy."""
    name, labels = names.kv_pool(service), common.labels(service, ROLE)
    # Two masters would each know half of the entries.
    deployment = {
        "selector": {"matchLabels": labels},
        "strategy": {"type": "Recreate"},
        "revisionHistoryLimit": 1,
        "template": _runnable(pod),
    }
    selectors = {name: labels}
    if build := pod["metadata"]["labels"].get(_BUILD_LABEL):
        selectors[kv_pool.master_service(service, build)] = labels | {_BUILD_LABEL: build}
    rpc = [{"name": "rpc", "port": ports.KV_POOL}]
    found = [
        proxy.named("v1", "Service", each, spec={"selector": selector, "ports": rpc})
        for each, selector in selectors.items()
    ]
    found.append(proxy.named("apps/v1", "Deployment", name, spec=deployment))
    if site.network_policy:
        ingress = [router.inside(service, site), *site.host_network_ingress(pool, ports.KV_POOL)]
        found.insert(0, router.policy(name, {"matchLabels": labels}, ingress))
    return found
