"""A real Prometheus in a sandbox, set up from the chart's monitors and rules."""

import json
import re

from ascend_runtime import pins
from ascend_sandbox.sandbox import NAMESPACE
from tests.cluster.cluster import until
from tests.support import prometheus
from tests.support.chart import rendered

PORT = 9090
_POD = "__meta_kubernetes_pod"


def scrape_job(monitor):
    """What the Prometheus Operator makes of a PodMonitor, for the fields that ours use."""

    def keep(source, regex):
        return {"action": "keep", "source_labels": [re.sub(r"\W", "_", source)], "regex": regex}

    spec = monitor["spec"]
    (endpoint,) = spec["podMetricsEndpoints"]
    wanted = spec["selector"].get("matchLabels", {}) | {
        term["key"]: "|".join(term["values"])
        for term in spec["selector"].get("matchExpressions", ())
    }
    steps = [keep(f"{_POD}_label_{label}", regex) for label, regex in wanted.items()]
    if "port" in endpoint:
        steps.append(keep(f"{_POD}_container_port_name", endpoint["port"]))
    steps += [
        {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
        {"source_labels": [f"{_POD}_name"], "target_label": "pod"},
    ]
    for step in endpoint.get("relabelings", ()):
        steps.append({re.sub("([A-Z])", r"_\1", key).lower(): step[key] for key in step})
    everywhere = spec.get("namespaceSelector", {}).get("any")
    discovery = {"role": "pod", "namespaces": {"names": [] if everywhere else [NAMESPACE]}}
    return {
        "job_name": monitor["metadata"]["name"],
        "kubernetes_sd_configs": [discovery],
        "relabel_configs": steps,
    }


def start_prometheus(cluster):
    rules = rendered("PrometheusRule", monitoring={"alerts": True})[0]["spec"]
    # How long each waits is tested on a scripted past.
    for rule in rules["groups"][0]["rules"]:
        rule.pop("for", None)
    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "3s"},
        "rule_files": ["rules.json"],
        "scrape_configs": list(
            map(scrape_job, rendered("PodMonitor", monitoring={"podMonitors": True}))
        ),
    }
    cluster.kubectl(
        *("create", "configmap", "prometheus"),
        f"--from-literal=config.json={json.dumps(config)}",
        f"--from-literal=rules.json={json.dumps(rules)}",
    )
    cluster.kubectl("create", "serviceaccount", "prometheus")
    cluster.kubectl(
        *("create", "clusterrolebinding", "prometheus"),
        *("--clusterrole=view", "--serviceaccount=default:prometheus"),
    )
    volumes = {
        "program": {"hostPath": {"path": str(prometheus.program().parent)}},
        "config": {"configMap": {"name": "prometheus"}},
        "data": {"emptyDir": {}},
    }
    container = {
        "name": "prometheus",
        # Any image will do, as the program needs no library.
        "image": f"ascend-operator:{pins.VERSION}",
        "command": ["/program/prometheus", "--config.file=/config/config.json"],
        "workingDir": "/data",
        "volumeMounts": [{"name": name, "mountPath": f"/{name}"} for name in volumes],
    }
    spec = {
        "serviceAccountName": "prometheus",
        "containers": [container],
        "volumes": [{"name": name, **source} for name, source in volumes.items()],
    }
    cluster.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "prometheus"}, "spec": spec}
    )
    return until(lambda: cluster.get("pod", "prometheus")["status"].get("podIP"))
