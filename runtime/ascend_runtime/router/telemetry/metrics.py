"""What the router exports to Prometheus."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from ascend_runtime.http.log_output import LogOutput
from ascend_runtime.router.fleet.ranks import Fleet

_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_PER_TOKEN_BUCKETS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)


class _DroppedLines(Collector):
    def __init__(self, logs: dict[str, LogOutput]) -> None:
        self._logs = logs

    def collect(self) -> Iterator[CounterMetricFamily]:
        meaning = "Lines that were dropped because their reader was behind."
        family = CounterMetricFamily("ais_router_dropped_log_lines", meaning, labels=["log"])
        for name, output in self._logs.items():
            family.add_metric([name], output.dropped_lines)
        yield family


class Metrics:
    """The series of one router."""

    def __init__(self, fleet: Fleet, logs: dict[str, LogOutput]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="ais_router", registry=registry)
        registry.register(_DroppedLines(logs))
        gauge = partial(Gauge, namespace="ais_router", registry=registry)
        counter = partial(Counter, namespace="ais_router", registry=registry)
        histogram = partial(Histogram, namespace="ais_router", registry=registry)

        self.queue_depth = 0
        gauge("queue_depth", "Requests waiting for their first token.").set_function(
            lambda: self.queue_depth
        )
        self.queued_requests = gauge("queued_requests", "Requests waiting for room in the router.")
        self.held_bytes = gauge("held_bytes", "Bytes of bodies and of whole answers.", ["kind"])
        in_flight = gauge("requests_in_flight", "Requests counted against engines.", ["role"])
        ranks = gauge("routable_ranks", "Data-parallel ranks that take requests.", ["role"])
        for role in ("prefill", "decode"):
            in_flight.labels(role).set_function(partial(fleet.requests_in_flight, role))
            ranks.labels(role).set_function(partial(_count_ranks, fleet, role))
        self.time_to_first_token = histogram(
            "time_to_first_token_seconds",
            "From accepting a streamed request to its first event.",
            buckets=_FIRST_TOKEN_BUCKETS,
        )
        self.time_per_token = histogram(
            "time_per_token_seconds",
            "Mean time between the tokens of each stream.",
            buckets=_PER_TOKEN_BUCKETS,
        )
        self.requests = counter("requests", "Finished requests, by outcome.", ["code"])
        self.engine_failures = counter("engine_failures", "Failed calls to engines.", ["role"])
        self.recomputes = counter(
            "recomputes", "Requests resubmitted after decode handed them back."
        )
        self.moves = counter("moves", "Streams resumed after their engine failed.")
        self.served_alone = {
            role: counter(
                f"{role}_alone", f"Requests that {role} served without a KV transfer.", ["reason"]
            )
            for role in ("prefill", "decode")
        }


def _count_ranks(fleet: Fleet, role: str) -> int:
    return len(fleet.routable_ranks(role))
