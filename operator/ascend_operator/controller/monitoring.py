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
        yield GaugeMetricFamily(
            "ais_operator_leader", "1 on the acting replica.", self.leadership.is_leader
        )
        yield GaugeMetricFamily(
            "ais_operator_queue_depth", "Services waiting their turn.", len(self.queue)
        )
        yield CounterMetricFamily("ais_operator_reconciles", "Reconciliations.", self.queue.runs)
        yield CounterMetricFamily(
            "ais_operator_errors", "Reconciliations that failed.", self.queue.errors
        )
        yield CounterMetricFamily(
            "ais_operator_writes", "Writes to the API server.", self.writer.api.writes
        )
        # Prometheus sets `namespace` and `service` from the scrape target.
        which = ["ais_namespace", "ais_name"]
        conditions = GaugeMetricFamily(
            "ais_service_condition",
            "1 if the condition holds.",
            labels=[*which, "condition", "reason"],
        )
        phases = GaugeMetricFamily(
            "ais_service_instances", "Instances.", labels=[*which, "role", "phase"]
        )
        restarts = CounterMetricFamily(
            "ais_instance_restarts", "Restarts of an instance.", labels=[*which, "ais_instance"]
        )
        for key, service in self.cache.services.items():
            status = service.get("status", {})
            for found in status.get("conditions", ()):
                conditions.add_metric(
                    [*key, found["type"], found["reason"]], found["status"] == "True"
                )
            instances = status.get("instances", ())
            for kind, count in Counter((i["role"], i["phase"]) for i in instances).items():
                phases.add_metric([*key, *kind], count)
            for instance in instances:
                restarts.add_metric(
                    [*key, f"{instance['role']}-{instance['index']}"], instance["restarts"]
                )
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
