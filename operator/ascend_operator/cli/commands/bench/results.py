"""A benchmark's results: their JSON form, their table and their plot."""

from collections.abc import Iterator
from typing import Final
from xml.etree import ElementTree

from pydantic import ConfigDict, Field, ValidationError

from ascend_operator.api.base import Model, Object
from ascend_operator.cli import terminal
from ascend_operator.cli.errors import UnreadableError
from ascend_operator.cli.manifests import documents, files

_CHART_WIDTH, _CHART_HEIGHT = 720, 340
_COLUMNS: Final = {
    "ttft_median_ms": "TTFT P50 MS",
    "ttft_p99_ms": "TTFT P99 MS",
    "tpot_median_ms": "TPOT P50 MS",
    "tpot_p99_ms": "TPOT P99 MS",
    "output_tokens_per_second": "OUTPUT TOK/S",
    "output_tokens_per_second_per_device": "TOK/S PER DEVICE",
}
_CHARTS: Final = {
    "ttft_median_ms": "Median time to first token (ms)",
    "tpot_median_ms": "Median time per output token (ms)",
    "output_tokens_per_second_per_device": "Output tokens a second per device",
}
_EMBEDDING_COLUMNS: Final = {
    "latency_median_ms": "LATENCY P50 MS",
    "latency_p99_ms": "LATENCY P99 MS",
    "requests_per_second": "REQUESTS/S",
    "input_tokens_per_second_per_device": "INPUT TOK/S PER DEVICE",
}
_EMBEDDING_CHARTS: Final = {
    "latency_median_ms": "Median time for a request (ms)",
    "input_tokens_per_second_per_device": "Input tokens a second per device",
}


class _Saved(Model):
    # A later release may have written the file.
    model_config = ConfigDict(extra="ignore", allow_inf_nan=False)


class Point(_Saved):
    """What vLLM measured at one concurrency."""

    # 0 for a trace, whose own times decide it.
    concurrency: int
    completed: int
    failed: int
    # The first failed request's error.
    error: str | None = None
    seconds: float
    # Of whole requests. 0.1.0 saved none of these four.
    latency_median_ms: float | None = None
    latency_p99_ms: float | None = None
    requests_per_second: float | None = None
    input_tokens_per_second_per_device: float | None = None
    # An embedding service has none of the rest.
    output_tokens: int | None = None
    ttft_median_ms: float | None = None
    ttft_p99_ms: float | None = None
    tpot_median_ms: float | None = None
    tpot_p99_ms: float | None = None
    output_tokens_per_second: float | None = None
    output_tokens_per_second_per_device: float | None = None

    @property
    def name(self) -> str:
        return f"concurrency {self.concurrency}" if self.concurrency else "the trace"


class Run(_Saved):
    """One `aisctl bench`."""

    service: str
    revision: str
    started: str
    accelerator: str
    devices: int
    input_tokens: int
    output_tokens: int
    seed: int
    # The trace that was replayed, if any. The two lengths are then its means.
    trace: str | None = None
    points: list[Point] = Field(default_factory=list)

    @property
    def embeds(self) -> bool:
        return self.output_tokens == 0

    @property
    def columns(self) -> dict[str, str]:
        return _EMBEDDING_COLUMNS if self.embeds else _COLUMNS

    @property
    def title(self) -> str:
        out = "an embedding" if self.embeds else self.output_tokens
        source = f"{self.trace}, on average " if self.trace else ""
        return terminal.one_line(
            f"{self.revision} on {self.devices} x {self.accelerator}, {source}{self.input_tokens} "
            f"tokens in and {out} out, at {self.started}"
        )


def point(measured: Object, devices: int) -> Point:
    """Take the figures from the result of vLLM's benchmark."""
    throughput = measured.get("output_throughput")
    return Point(
        concurrency=measured.get("max_concurrency", 0),
        completed=measured["completed"],
        failed=measured["num_prompts"] - measured["completed"],
        error=measured["error"] or None,
        seconds=measured["duration"],
        latency_median_ms=measured["median_e2el_ms"],
        latency_p99_ms=measured["p99_e2el_ms"],
        requests_per_second=measured["request_throughput"],
        input_tokens_per_second_per_device=(
            measured["total_input_tokens"] / measured["duration"] / devices
        ),
        output_tokens=measured.get("total_output_tokens"),
        ttft_median_ms=measured.get("median_ttft_ms"),
        ttft_p99_ms=measured.get("p99_ttft_ms"),
        tpot_median_ms=measured.get("median_tpot_ms"),
        tpot_p99_ms=measured.get("p99_tpot_ms"),
        output_tokens_per_second=throughput,
        output_tokens_per_second_per_device=throughput and throughput / devices,
    )


def load(path: str) -> Run:
    """Read a run that --save or -o json wrote."""
    try:
        return Run.model_validate_json(files.read_text(path, documents.LARGEST_FILE))
    except ValidationError as invalid:
        error = invalid.errors()[0]
        cause = f"It is not a saved run ({' '.join(map(str, (*error['loc'], error['msg'])))})."
        raise UnreadableError(files.name_of(path), cause, "Make one with --save.") from None


def changes(run: Run, baseline: Run) -> dict[int, dict[str, float]]:
    """Each figure's change from the baseline as a share, at the concurrencies that both have."""
    before = {p.concurrency: p for p in baseline.points if p.completed}
    return {
        now.concurrency: {
            name: getattr(now, name) / getattr(old, name) - 1
            for name in run.columns
            if getattr(old, name) and getattr(now, name) is not None
        }
        for now in run.points
        if now.completed and (old := before.get(now.concurrency))
    }


def text(run: Run, baseline: Run | None) -> str:
    """The table, with each figure's change from the baseline beside it."""
    compared = changes(run, baseline) if baseline else {}

    def cells(at: Point) -> Iterator[object]:
        yield from (at.concurrency or "trace", f"{at.completed}/{at.completed + at.failed}")
        for name in run.columns:
            change = compared.get(at.concurrency, {}).get(name)
            beside = "" if change is None else f" ({change:+.0%})"
            figure = getattr(at, name) if at.completed else None
            yield "-" if figure is None else f"{figure:.1f}{beside}"

    header = ("CONCURRENCY", "COMPLETED", *run.columns.values())
    table = terminal.table(header, (list(cells(at)) for at in run.points))
    return "\n".join([run.title, *([f"against {baseline.title}"] if baseline else []), "", table])


def plot(runs: list[Run]) -> bytes:
    """One SVG file with a chart for each figure, and a line for each run."""
    import pygal  # type: ignore[import-untyped]

    charts = _EMBEDDING_CHARTS if runs[0].embeds else _CHARTS
    page = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
    page.attrib |= {"width": str(_CHART_WIDTH), "height": str(_CHART_HEIGHT * len(charts))}
    concurrencies = sorted({at.concurrency for run in runs for at in run.points})
    size = {"width": _CHART_WIDTH, "height": _CHART_HEIGHT, "explicit_size": True}
    legend = {"legend_at_bottom": True, "legend_at_bottom_columns": 1, "truncate_legend": -1}
    for row, (name, title) in enumerate(charts.items()):
        # By default the file would load a script from the internet.
        chart = pygal.Line(
            js=[], title=title, x_title="Concurrency", include_x_axis=True, **size, **legend
        )
        chart.x_labels = [str(concurrency or "trace") for concurrency in concurrencies]
        for run in runs:
            figures = {at.concurrency: getattr(at, name) for at in run.points if at.completed}
            chart.add(run.title, [figures.get(concurrency) for concurrency in concurrencies])
        drawn = ElementTree.fromstring(chart.render())
        for element in drawn.iter():
            element.tag = element.tag.rpartition("}")[2]
            element[:] = [child for child in element if not child.tag.endswith("script")]
        drawn.set("y", str(row * _CHART_HEIGHT))
        page.append(drawn)
    drawing: bytes = ElementTree.tostring(page, encoding="utf-8")
    return drawing
