"""The operator's health and its Prometheus metrics, read from the cache when scraped."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from aiohttp import web
from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ascend_operator.controller.cache import Cache
from ascend_operator.controller.leadership import Leadership
from ascend_operator.controller.queue import Queue
from ascend_operator.controller.writer import Writer


@dataclass(eq=False)
class Collector:
    """The parts of a running operator, as a Prometheus collector."""

    cache: Cache
    queue: Queue
    writer: Writer
    leadership: Leadership

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for one scrape."""
        gauge, counter, queue = GaugeMetricFamily, CounterMetricFamily, self.queue
        yield gauge("ais_operator_leader", "1 on the acting replica.", self.leadership.is_leader)
        yield gauge("ais_operator_queue_depth", "Services waiting their turn.", len(queue))
        yield counter("ais_operator_reconciles", "Reconciliations.", queue.runs)
        yield counter("ais_operator_errors", "Reconciliations that failed.", queue.errors)
        yield counter("ais_operator_writes", "Writes to the API server.", self.writer.api.writes)
        # Prometheus sets `namespace` and `service` from the scrape target.
        which = ["ais_namespace", "ais_name"]
        by_reason, by_phase = [*which, "condition", "reason"], [*which, "role", "phase"]
        by_instance = [*which, "ais_instance"]
        conditions = gauge("ais_service_condition", "1 if the condition holds.", labels=by_reason)
        phases = gauge("ais_service_instances", "Instances.", labels=by_phase)
        restarts = counter("ais_instance_restarts", "Restarts of an instance.", labels=by_instance)
        for key, service in self.cache.services.items():
            status = service.get("status", {})
            for found in status.get("conditions", ()):
                holds = found["status"] == "True"
                conditions.add_metric([*key, found["type"], found["reason"]], holds)
            instances = status.get("instances", ())
            for kind, count in Counter((i["role"], i["phase"]) for i in instances).items():
                phases.add_metric([*key, *kind], count)
            for instance in instances:
                name = f"{instance['role']}-{instance['index']}"
                restarts.add_metric([*key, name], instance["restarts"])
        yield from (conditions, phases, restarts)

    def application(self) -> web.Application:
        """/metrics and /healthz, which every replica serves, with or without the Lease."""

        async def metrics(_request: web.Request) -> web.Response:
            return web.Response(body=generate_latest(), content_type="text/plain")

        async def health(_request: web.Request) -> web.Response:
            return web.Response(text="ok")

        REGISTRY.register(self)
        found = web.Application()
        found.add_routes([web.get("/metrics", metrics), web.get("/healthz", health)])
        return found
