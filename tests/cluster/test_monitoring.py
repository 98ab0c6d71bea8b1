"""A real Prometheus scrapes a real service, by the chart's monitors, rules and dashboard."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import NAMESPACE, bundled
from tests.cluster.cluster import Cluster, manifest, until
from tests.support import models, prometheus
from tests.support.chart import rendered

STEPS = ["--max-num-batched-tokens=64", "--max-num-seqs=4"]
SERVICE = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/llama", "dtype": "float32", "maxLength": 1024},
    "prefill": {"args": STEPS},
    "decode": {"args": STEPS, "dbo": {"enabled": True, "decodeTokenThreshold": 2}},
    "ffn": {},
}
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
        "image": "ascend-operator:0.1.0",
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


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("monitoring", Settings(nodes=("A2",))) as running:
        running.install()
        running.provide_models(models.folder())
        running.apply(manifest("chat", SERVICE))
        running.settle("chat", 500, may_fail=False)
        yield running


@pytest.fixture(scope="module")
def api(cluster):
    with cluster.sandbox.forward(start_prometheus(cluster), PORT) as port:
        found = prometheus.Prometheus(port)
        until(found.is_ready)
        yield found


def test_monitors_find_every_metrics_port_and_no_other(api):
    def targets():
        found = api.get("targets", state="active")["activeTargets"]
        return sorted((t["labels"].get("ais_role", "operator"), t["health"]) for t in found)

    # Decode has the engine's port and its attention rank's.
    roles = ["decode", "decode", "ffn", "operator", "operator", "prefill", "router"]
    until(lambda: targets() == [(role, "up") for role in roles], explain=targets)


def test_every_panel_and_keda_query_has_data(cluster, api):
    dashboard = json.loads(bundled("charts/ascend-operator/files/dashboard.json").read_text())
    queries = [
        target["expr"].replace("$service", "chat")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    queries += prometheus.keda_queries().values()
    assert len(queries) == 10

    with cluster.url("chat") as url, ThreadPoolExecutor(3) as pool:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

        def stream(first):
            request = {"model": "chat", "prompt": [first, 50, 60], "max_tokens": 12, "stream": True}
            return list(client.completions.create(**request, extra_body={"ignore_eos": True}))

        def without_data():
            assert all(pool.map(stream, range(40, 43)))
            return [q for q in queries if all(map(math.isnan, api.values(q)))]

        until(lambda: not without_data(), explain=without_data)


def test_alerts_are_silent_until_a_service_is_in_trouble(cluster, api):
    def summaries():
        return {alert["annotations"]["summary"] for alert in api.get("alerts")["alerts"]}

    until(lambda: api.values("ais_operator_leader") and not summaries(), explain=summaries)
    cluster.apply(manifest("bad", SERVICE | {"runtime": {"image": "no-such-image:1"}}))
    cluster.edit("chat", model={"uri": "pvc://models/absent"})
    expected = {
        "The spec of default/chat is not in force: InspectionFailed.",
        "default/bad serves nothing: ImagePullFailed.",
        "An instance of default/bad cannot become ready.",
    }
    until(lambda: summaries() == expected, explain=summaries)
    rules = [rule for group in api.get("rules")["groups"] for rule in group["rules"]]
    assert {rule["health"] for rule in rules} == {"ok"}
