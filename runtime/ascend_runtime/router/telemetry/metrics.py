"""What the router exports to Prometheus."""

from collections.abc import Iterator
from functools import lru_cache, partial
from statistics import fmean

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ascend_runtime.http.log_output import LogOutput
from ascend_runtime.router.fleet.balancer import Balancer
from ascend_runtime.router.fleet.peers import Peers
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.telemetry.access_log import Record

_FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
_PER_TOKEN_BUCKETS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_REVISIONS = ["revision", "prefill_revision"]


class _Sampled(Collector):
    """The series that are worked out only when they are asked for."""

    def __init__(self, fleet: Fleet, balancer: Balancer, logs: dict[str, LogOutput]) -> None:
        self._fleet, self._balancer, self._logs = fleet, balancer, logs
        # Of the requests for which an engine said how much was cached.
        self.reported_prompt_tokens = self.reported_cached_tokens = 0

    def collect(self) -> Iterator[Metric]:
        balancer = self._balancer
        yield _counters(
            "prompt_tokens",
            "Tokens of prompts, by the router's estimate and where engines count cached ones.",
            "counted_by",
            {"router": balancer.prompt_tokens, "engine": self.reported_prompt_tokens},
        )
        yield _counters(
            "cached_tokens",
            "Those of the prompts' tokens that were in a prefix cache.",
            "counted_by",
            {"router": balancer.cached_tokens, "engine": self.reported_cached_tokens},
        )
        yield _counters(
            "dropped_log_lines",
            "Lines that were dropped because their reader was behind.",
            "log",
            {name: output.dropped_lines for name, output in self._logs.items()},
        )
        meaning = "Tokens that a prefill rank has yet to compute, or that a decode rank holds."
        family = GaugeMetricFamily("ais_router_rank_load_tokens", meaning, labels=["role", "rank"])
        for role in ("prefill", "decode"):
            ranks = self._fleet.routable_ranks(role)
            loads = [rank.owed if role == "prefill" else rank.held for rank in ranks]
            for name, summary in (("least", min), ("mean", fmean), ("most", max)) if loads else ():
                family.add_metric([role, name], summary(loads))
        yield family


def _counters(name: str, meaning: str, label: str, values: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"ais_router_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


class Metrics:
    """The series of one router."""

    def __init__(
        self, fleet: Fleet, balancer: Balancer, peers: Peers, logs: dict[str, LogOutput]
    ) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="ais_router", registry=registry)
        self._sampled = _Sampled(fleet, balancer, logs)
        registry.register(self._sampled)
        gauge = partial(Gauge, namespace="ais_router", registry=registry)
        counter = partial(Counter, namespace="ais_router", registry=registry)
        histogram = partial(Histogram, namespace="ais_router", registry=registry)

        self.queue_depth = 0
        gauge("queue_depth", "Requests waiting for their first token.").set_function(
            lambda: self.queue_depth
        )
        self.queued_requests = gauge("queued_requests", "Requests waiting for room in the router.")
        self.held_bytes = gauge("held_bytes", "Bytes of bodies and of whole answers.", ["kind"])
        gauge("peers", "Other routers whose hints arrive.").set_function(lambda: len(peers.heard))
        in_flight = gauge("requests_in_flight", "Requests counted against engines.", ["role"])
        ranks = gauge("routable_ranks", "Data-parallel ranks that take requests.", ["role"])
        caches = gauge("cache_size_tokens", "The KV caches of those ranks together.", ["role"])
        for role in ("prefill", "decode"):
            caches.labels(role).set_function(partial(_cache_tokens, fleet, role))
            in_flight.labels(role).set_function(partial(fleet.requests_in_flight, role))
            ranks.labels(role).set_function(partial(_count_ranks, fleet, role))
        first_token = histogram(
            "time_to_first_token_seconds",
            "From accepting a streamed request to its first event.",
            _REVISIONS,
            buckets=_FIRST_TOKEN_BUCKETS,
        )
        # By revision and prefill revision. Looking a series up takes longer than observing.
        self.time_to_first_token = lru_cache(first_token.labels)
        self._time_per_token = histogram(
            "time_per_token_seconds",
            "Mean time between the tokens of each stream.",
            ["revision"],
            buckets=_PER_TOKEN_BUCKETS,
        )
        requests = counter("requests", "Finished requests, by outcome.", ["code", *_REVISIONS])
        self._requests = lru_cache(requests.labels)
        self.engine_failures = counter(
            "engine_failures", "Failed calls to engines.", ["role", "revision"]
        )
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

    def count(self, record: Record) -> None:
        """Count a request that has ended."""
        self._requests(record.status, record.revision, record.prefill_revision).inc()
        if record.first_token and record.streamed_choices:
            tokens = (record.usage.get("completion_tokens") or 0) // record.streamed_choices
            if tokens > 1:
                seconds = (record.ended - record.first_token) / (tokens - 1)
                self._time_per_token.labels(record.revision).observe(seconds)
        cached = (record.usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        if cached is not None:
            self._sampled.reported_prompt_tokens += record.usage.get("prompt_tokens") or 0
            self._sampled.reported_cached_tokens += cached


def _cache_tokens(fleet: Fleet, role: str) -> int:
    return sum(rank.cache_tokens or 0 for rank in fleet.routable_ranks(role))


def _count_ranks(fleet: Fleet, role: str) -> int:
    return len(fleet.routable_ranks(role))
