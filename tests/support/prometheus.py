"""A real Prometheus: its program, its API, and the queries that the project ships for it."""

import json
import urllib.parse
from pathlib import Path

import yaml

from ascend_runtime.launch.health import fetch
from ascend_sandbox.sandbox import bundled
from ascend_sandbox.supply import cache, conda

LOCK = Path(__file__).with_name("prometheus.conda.jsonl")


def program():
    folder = cache.ensure(cache.entry("prometheus", LOCK), lambda to: conda.install(LOCK, to))
    return folder / "bin" / "prometheus"


def keda_queries():
    """By the role object that each scales."""
    return {
        scaled["spec"]["scaleTargetRef"]["name"]: trigger["metadata"]["query"]
        for scaled in yaml.safe_load_all(bundled("examples/keda.yaml").read_text())
        for trigger in scaled["spec"]["triggers"]
    }


class Prometheus:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def is_ready(self):
        try:
            fetch(f"{self._url}/-/ready", timeout=30)
        except OSError:
            return False
        return True

    def get(self, route, **parameters):
        url = f"{self._url}/api/v1/{route}?{urllib.parse.urlencode(parameters)}"
        return json.loads(fetch(url, timeout=30))["data"]

    def values(self, query):
        return [float(found["value"][1]) for found in self.get("query", query=query)["result"]]
