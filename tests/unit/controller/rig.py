"""The controller's parts around a scripted API server, for orders of events and for scale.

What a real server does with these writes is tested in tests/cluster.
"""

import copy
import itertools

from ascend_operator.api.base import API_VERSION, SERVICE_KIND
from ascend_operator.api.site import Site
from ascend_operator.api.status import Status
from ascend_operator.controller.cache import Cache
from ascend_operator.controller.reconciler import Reconciler
from ascend_operator.controller.writer import Writer
from ascend_runtime.kube import APPLY_PATCH, ApiError, path_of
from tests.unit.plan.services import facts_for

SPEC = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/Qwen3-8B", "maxLength": 4096},
    "decode": {},
}
KEY = "default", "chat"
SERVICE_PATH = path_of(API_VERSION, SERVICE_KIND, *KEY)


def field_set(value):
    if not isinstance(value, dict):
        return {}
    return {f"f:{name}": field_set(part) for name, part in value.items()}


class Rig:
    """Plays the API server, and shows each change to the cache unless `lagging`."""

    def __init__(self, spec=SPEC):
        self.objects, self.writes, self.reads, self.events = {}, [], [], []
        self.nodes, self.refusals, self.lagging = [], {}, False
        # How the inspection differs from the model's own facts, and why it fails, if it does.
        self.facts, self.unreadable = {}, None
        # No watch shows these, so they are kept apart.
        self.secrets, self.secrets_offered = {}, 0
        self._numbers = itertools.count(2)
        self.restart()
        metadata = {"name": "chat", "namespace": "default", "generation": 1}
        self.store(SERVICE_PATH, {"kind": SERVICE_KIND, "metadata": metadata, "spec": spec})

    def restart(self, site=None):
        """Start an operator that remembers nothing."""
        self.cache = Cache(lambda _key: None)
        writer = Writer(self, self.cache, lambda: None)
        self.reconciler = Reconciler(self, self.cache, writer, site or Site(), reads_nodes=True)
        for item in self.objects.values():
            self.show(item)

    def show(self, item, deleted=False):
        if self.lagging:
            return
        if item["kind"] == SERVICE_KIND:
            self.cache.remember_service(copy.deepcopy(item))
        else:
            self.cache.see_child(item["kind"], copy.deepcopy(item), deleted)

    def store(self, path, item):
        number = str(next(self._numbers))
        item["metadata"] = {"uid": number, "generation": 1, **item["metadata"]}
        item["metadata"]["resourceVersion"] = number
        self.objects[path] = item
        self.show(item)
        return copy.deepcopy(item)

    def of_kind(self, kind):
        return {path: item for path, item in self.objects.items() if item["kind"] == kind}

    @property
    def status(self):
        return Status.model_validate(self.objects[SERVICE_PATH].get("status", {}))

    def edit(self, **spec):
        service = self.objects[SERVICE_PATH]
        service["spec"] = service["spec"] | spec
        service["metadata"]["generation"] += 1
        self.store(SERVICE_PATH, service)

    async def reconcile(self, times=1):
        for _ in range(times):
            delay = await self.reconciler.reconcile(KEY)
        return delay

    async def settle(self):
        """Reconcile, with pods that do at once what they are for."""
        for _ in range(6):
            await self.reconcile()
            for path, pod in self.of_kind("Pod").items():
                if "status" not in pod:
                    self.run(path, pod)

    def run(self, path, pod):
        pod["spec"]["nodeName"] = "node"
        pod["status"] = {
            "conditions": [{"type": "Ready", "status": "True"}],
            "containerStatuses": [{"state": {"running": {"startedAt": "2026-01-01T00:00:00Z"}}}],
        }
        if pod["spec"]["containers"][0]["image"].startswith("no-such-image"):
            pod["status"] = {"containerStatuses": [{"state": {"terminated": {"exitCode": 1}}}]}
        if "-inspect-" in path:
            ended = {"terminated": {"exitCode": 1, "message": self.unreadable}}
            if not self.unreadable:
                facts = facts_for(self.objects[SERVICE_PATH]["spec"]).model_copy(update=self.facts)
                words = pod["spec"]["containers"][0]["args"]
                commits = [facts.commit for word in words if word.startswith("--adapter=")]
                message = "\n".join([facts.model_dump_json(), *commits])
                ended = {"terminated": {"exitCode": 0, "message": message}}
            pod["status"] = {"containerStatuses": [{"state": ended}]}
        self.store(path, pod)

    # What follows stands in for Kube.

    async def call(self, method, path, body, content_type="", **_query):
        body = copy.deepcopy(body)
        if path.endswith("/events"):
            return self.events.append((body["reason"], body["message"]))
        if path.endswith("/secrets"):
            self.secrets_offered += 1
            if self.secrets.setdefault(body["metadata"]["name"], body) is not body:
                raise ApiError(409, "it exists")
            return body
        path = f"{path}/{body['metadata']['name']}" if method == "POST" else path
        self.writes.append((method, path.partition("/default/")[2]))
        if error := next((e for part, e in self.refusals.items() if part in path), None):
            raise error
        target = path.removesuffix("/status")
        live, version = self.objects.get(target), body.get("metadata", {}).get("resourceVersion")
        if live and (
            method == "POST" or version not in (None, live["metadata"]["resourceVersion"])
        ):
            raise ApiError(409, "conflict")
        if target != path:
            return self.store(target, live | {"status": body["status"]})
        if content_type == APPLY_PATCH:
            entry = {
                "manager": "ascend-operator",
                "operation": "Apply",
                "fieldsV1": field_set(body),
            }
            body["metadata"]["managedFields"] = [entry]
        metadata = (live or {}).get("metadata", {}) | body.get("metadata", {})
        return self.store(path, (live or {}) | body | {"metadata": metadata})

    async def delete(self, path, _uid=None, **_options):
        self.writes.append(("DELETE", path.partition("/default/")[2]))
        self.show(self.objects.pop(path), deleted=True)

    async def find(self, path):
        return copy.deepcopy(self.objects.get(path))

    async def items(self, path, **_query):
        self.reads.append(path)
        listed = [item for at, item in self.objects.items() if at.startswith(f"{path}/")]
        return self.nodes if path.endswith("/nodes") else listed

    async def each(self, path, **_query):
        for item in await self.items(path):
            yield item

    async def text(self, path, *_arguments, **_query):
        self.reads.append(path)
        return "early\n" * 10000 + "last words\n"
