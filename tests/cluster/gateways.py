"""A gateway in a sandbox, and the calls that tests make on it."""

import json

from ascend_operator.api.base import API_VERSION, GATEWAY_KIND, GATEWAY_LABEL
from ascend_runtime.gateway.config import CONFIG_KEY
from ascend_runtime.kube import path_of
from tests.cluster.cluster import condition, until


def tenant(name, **fields):
    return {"name": name, "apiKeySecret": {"name": "tenants", "key": name}, **fields}


class Gateway:
    def __init__(self, cluster, name="llm", namespace="default"):
        self.cluster, self.name, self.namespace = cluster, name, namespace

    def manifest(self, **spec):
        metadata = {"name": self.name, "namespace": self.namespace}
        return {"apiVersion": API_VERSION, "kind": GATEWAY_KIND, "metadata": metadata, "spec": spec}

    def edit(self, **spec):
        self.cluster.patch("aig", self.name, {"spec": spec}, "-n", self.namespace)

    def get(self):
        return self.cluster._read(path_of(API_VERSION, GATEWAY_KIND, self.namespace, self.name))

    def config(self):
        path = path_of("v1", "ConfigMap", self.namespace, f"{self.name}-gateway")
        return json.loads(self.cluster._read(path)["data"][CONFIG_KEY])

    def pods(self):
        return self.cluster.labelled(f"{GATEWAY_LABEL}={self.name}", self.namespace)

    def aisctl(self, command, *more):
        return self.cluster.aisctl(command, self.name, "-n", self.namespace, *more)

    def wait(self, kind="RolledOut", reason="Complete"):
        def look():
            found = condition(self.get(), kind)
            return found if found.get("reason") == reason else None

        def explain():
            logs = self.aisctl("logs", "--tail=20").stdout
            return f"{self.aisctl('status').stdout}{logs}{self.cluster.describe('')}"

        return until(look, explain=explain)
