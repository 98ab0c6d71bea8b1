"""The alerts and KEDA's queries, evaluated by a real Prometheus on a scripted past."""

import contextlib
import itertools
import json
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import yaml

from ascend_sandbox.sandbox import bundled
from tests.cluster.cluster import until
from tests.support import prometheus
from tests.support.router_pods import free_ports

MINUTES, STEP = 30, 15
(GROUP,) = yaml.safe_load(bundled("charts/ascend-operator/files/alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}


def condition(name, kind, holds, reason, pod="one"):
    which = {"ais_namespace": "default", "ais_name": name, "pod": pod}
    return "ais_service_condition", which | {"condition": kind, "reason": reason}, holds


def restarts(name, count, pod="one"):
    which = {"ais_namespace": "default", "ais_name": name, "ais_instance": "decode-0", "pod": pod}
    return "ais_instance_restarts_total", which, count


def router(metric, name, value, **labels):
    return f"ais_router_{metric}", {"namespace": "default", "ais_name": name, **labels}, value


def samples_at(minute):
    """Each service is named for what happens to it."""
    # The operator's pod is replaced every 4 minutes, and after 20 none leads.
    leader = f"operator-{minute // 4}"
    if minute < 20:
        yield "ais_operator_leader", {"pod": leader}, 1
    yield condition("healthy", "Ready", 1, "Serving")
    yield condition("healthy", "Accepted", 1, "Accepted")
    yield condition("healthy", "Progressing", 0, "Complete")
    yield condition("suspended", "Ready", 0, "Suspended")
    yield condition("loading", "Ready", 0, "Starting")
    yield condition("blip", "Ready", *((0, "InstanceFailed") if 5 < minute < 8 else (1, "Serving")))
    yield condition("down", "Ready", 0, "ImagePullFailed")
    yield condition("changing-cause", "Ready", 0, ("Unschedulable", "PodBlocked")[int(minute) % 2])
    yield condition("changing-leader", "Ready", 0, "OutOfMemory", leader)
    yield condition("refused", "Accepted", 0, "Refused", leader)
    yield condition("stalled", "Progressing", 0, "Stalled", leader)
    yield restarts("healthy", 7, leader)
    yield restarts("crashing", int(minute / 5), leader)
    for name, failures in (("healthy", 1), ("failing", 20)):
        yield router("requests_total", name, minute * 100, code="200")
        yield router("requests_total", name, minute * failures, code="502")
    # One router replaces another under a steady load.
    pod = "old" if minute < 15 else "new"
    yield router("queue_depth", "chat", 6, pod=pod)
    yield router("requests_in_flight", "chat", 150, pod=pod, role="decode")
    yield router("requests_in_flight", "chat", 5, pod=pod, role="prefill")


def history(start):
    lines = []
    for second in range(0, MINUTES * 60 + 1, STEP):
        for name, labels, value in samples_at(second / 60):
            pairs = ",".join(f'{label}="{text}"' for label, text in labels.items())
            lines.append(f"{name}{{{pairs}}} {value} {(start + second) * 1000}\n")
    return "".join(lines).encode()


@contextlib.contextmanager
def served(content):
    class Exporter(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Exporter) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    """Gives a query's series over the past, each with its values by second."""
    folder, (port,) = tmp_path_factory.mktemp("prometheus"), free_ports(1)
    start = (int(time.time()) // 60 - MINUTES) * 60
    with served(history(start)) as exporter:
        job = {"job_name": "past", "static_configs": [{"targets": [f"127.0.0.1:{exporter}"]}]}
        config = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
        (folder / "prometheus.yml").write_text(json.dumps(config))
        # A scripted series has no staleness marker, so the short look back ends it.
        flags = [f"--web.listen-address=127.0.0.1:{port}", f"--query.lookback-delta={STEP - 1}s"]
        with subprocess.Popen([prometheus.program(), *flags], cwd=folder) as process:
            try:
                api = prometheus.Prometheus(port)
                until(
                    lambda: (
                        api.is_ready() and api.values("count_over_time(ais_operator_leader[1h])")
                    )
                )
                span = {"start": start, "end": start + MINUTES * 60, "step": STEP}
                yield lambda query: [
                    (found["metric"], {at - start: float(value) for at, value in found["values"]})
                    for found in api.get("query_range", query=query, **span)["result"]
                ]
            finally:
                process.kill()


def longest_run(seconds):
    runs = itertools.groupby(enumerate(seconds), lambda pair: pair[1] - pair[0] * STEP)
    return max(len(list(run)) - 1 for _, run in runs) * STEP


FIRES_FOR = {
    "AscendOperatorHasNoLeader": {None},
    "AscendServiceNotReady": {"down", "changing-cause", "changing-leader"},
    "AscendServiceEditNotAccepted": {"refused"},
    "AscendServiceStalled": {"stalled"},
    "AscendInstanceRestartingOften": {"crashing"},
    "AscendRouterErrors": {"failing"},
}


@pytest.mark.parametrize("alert", RULES)
def test_alert_fires_for_the_services_in_trouble_alone(evaluate, alert):
    wait = int(RULES[alert].get("for", "0m").removesuffix("m")) * 60
    firing = {
        labels.get("ais_name")
        for labels, values in evaluate(RULES[alert]["expr"])
        if longest_run(values) >= wait
    }
    assert firing == FIRES_FOR[alert]


def test_no_leader_is_not_raised_while_replicas_take_turns(evaluate):
    ((_, values),) = evaluate(RULES["AscendOperatorHasNoLeader"]["expr"])
    assert min(values) == 20 * 60


@pytest.mark.parametrize(("role", "load"), [("chat-prefill", 6), ("chat-decode", 150)])
def test_keda_sees_a_steady_load_while_a_router_is_replaced(evaluate, role, load):
    ((_, values),) = evaluate(prometheus.keda_queries()[role])
    assert set(values.values()) == {load}
