"""The access log and the metrics. Both count from one record, and neither holds a prompt or key."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime

import orjson
from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ascend_runtime.gateway.catalog import Catalog
from ascend_runtime.gateway.config import Config
from ascend_runtime.gateway.usage import Usage
from ascend_runtime.http.log_output import LogOutput

_FLUSH_SECONDS = 0.1
_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8, 15, 30, 60, 120, 300)
# Prometheus sets `service` from the scrape target.
_SIDE = ["model", "ais_service"]


@dataclass(slots=True)
class Record:
    """What happened to one request."""

    route: str | None
    request_id: str
    tenant: str = ""
    # Only names that the gateway has, so that no client can add a series.
    model: str = ""
    service: str = ""
    # Stays so if the client leaves.
    status: int = 499
    error: str | None = None
    usage: Usage | None = None
    # The request ended before its usage was told.
    is_estimate: bool = False
    queue_seconds: float = 0
    # On the monotonic clock.
    began: float = field(default_factory=time.monotonic)
    first_token: float | None = None


def _line(record: Record, ended: float, clock_offset: float) -> bytes:
    usage, first_token = record.usage, record.first_token
    entry = {
        "time": datetime.fromtimestamp(record.began + clock_offset, UTC),
        "id": record.request_id,
        "route": record.route,
        "tenant": record.tenant or None,
        "model": record.model or None,
        "service": record.service or None,
        "status": record.status,
        "error": record.error,
        "prompt_tokens": usage and usage.prompt,
        "cached_tokens": usage and usage.cached,
        "completion_tokens": usage and usage.completion,
        "estimated": record.is_estimate,
        "queue_seconds": round(record.queue_seconds, 4),
        "first_token_seconds": first_token and round(first_token - record.began, 4),
        "seconds": round(ended - record.began, 4),
    }
    return orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)


class Telemetry:
    """Tenants times models can be many, so their counts are plain numbers until a scrape."""

    def __init__(
        self, output: LogOutput, catalog: Catalog, counters_up: Callable[[], bool]
    ) -> None:
        self._output, self._catalog, self._counters_up = output, catalog, counters_up
        self._unwritten: list[tuple[Record, float]] = []
        # By tenant and model: the prompt, cached and completion tokens, and the estimated ones.
        self._tokens: defaultdict[tuple[str, str], list[int]] = defaultdict(lambda: [0, 0, 0, 0])
        self._requests: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self._side_requests: defaultdict[tuple[str, str, int], int] = defaultdict(int)
        self.registry = registry = CollectorRegistry()
        ProcessCollector(namespace="ais_gateway", registry=registry)
        registry.register(self)
        self._first_token, self._duration = (
            Histogram(name, meaning, _SIDE, "ais_gateway", buckets=_BUCKETS, registry=registry)
            for name, meaning in (
                ("time_to_first_token_seconds", "From a stream's arrival to its first event."),
                ("request_seconds", "From a request's arrival to its successful end."),
            )
        )

    def add(self, record: Record) -> None:
        ended = time.monotonic()
        if not self._unwritten:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
        self._unwritten.append((record, ended))
        self._requests[record.tenant, record.model, record.status] += 1
        if usage := record.usage:
            counts = self._tokens[record.tenant, record.model]
            estimated = usage.prompt + usage.completion if record.is_estimate else 0
            counts[:] = map(sum, zip(counts, (*usage, estimated), strict=True))
        if record.service:
            side = record.model, record.service
            self.count_call(*side, record.status)
            if record.first_token:
                self._first_token.labels(*side).observe(record.first_token - record.began)
            if record.status == 200:
                self._duration.labels(*side).observe(ended - record.began)

    def count_call(self, model: str, service: str, status: int) -> None:
        self._side_requests[model, service, status] += 1

    def flush(self) -> None:
        unwritten, self._unwritten = self._unwritten, []
        offset = time.time() - time.monotonic()
        self._output.write(b"".join(_line(record, ended, offset) for record, ended in unwritten))

    def keep_only(self, config: Config) -> None:
        """Forget the tenants and the models that are gone."""
        tenants, models = {"", *config.tenants}, {"", *config.models}
        for pair in [k for k in self._tokens if k[0] not in tenants or k[1] not in models]:
            del self._tokens[pair]
        for key in [k for k in self._requests if k[0] not in tenants or k[1] not in models]:
            del self._requests[key]
        for key in [k for k in self._side_requests if k[0] not in models]:
            del self._side_requests[key]
            self._first_token.remove(*key[:2])
            self._duration.remove(*key[:2])

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics for one scrape. It runs in a thread, so it walks copies."""

        def counter(name: str, meaning: str, *labels: str) -> CounterMetricFamily:
            return CounterMetricFamily(f"ais_gateway_{name}", meaning, labels=labels)

        def gauge(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"ais_gateway_{name}", meaning, labels=labels)

        tokens = counter("tokens", "Usage; prompt includes cached.", "tenant", "model", "kind")
        guessed = counter("estimated_tokens", "Usage that no answer told.", "tenant", "model")
        for pair, (*counts, estimated) in self._tokens.copy().items():
            for kind, count in zip(Usage._fields, counts, strict=True):
                tokens.add_metric([*pair, kind], count)
            if estimated:
                guessed.add_metric(pair, estimated)
        requests = counter("requests", "Finished requests, by outcome.", "tenant", "model", "code")
        calls = counter("service_requests", "Calls to each side, by outcome.", *_SIDE, "code")
        for family, counted in ((requests, self._requests), (calls, self._side_requests)):
            for (*labels, status), count in counted.copy().items():
                family.add_metric([*map(str, labels), str(status)], count)
        running = gauge("running", "Sequences that a service has been sent.", "ais_service")
        waiting = gauge("waiting", "Requests that wait for a full service.", "ais_service")
        for name, service in self._catalog.services.copy().items():
            running.add_metric([name], service.queue.held)
            waiting.add_metric([name], service.queue.waiting)
        up = gauge("counters_up", "0 while the shared counters fail.")
        up.add_metric([], self._counters_up())
        dropped = counter("log_lines_dropped", "Lines of the access log that nobody read in time.")
        dropped.add_metric([], self._output.dropped_lines)
        yield from (tokens, guessed, requests, calls, running, waiting, up, dropped)
