"""Both sides of a session with no model, as processes that end as a pod's would."""

import contextlib
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from ascend_runtime import fatal
from ascend_runtime.afd.attention_session import AttentionSession
from ascend_runtime.afd.connector import Rows
from ascend_runtime.afd.ffn_session import FfnSession
from ascend_runtime.afd.messages import Hello, Stage
from ascend_runtime.afd.settings import Settings
from tests.engine.instance import ports

ROWS = Rows(2, 16, torch.float32, torch.device("npu:0"))
HELLO = Hello(0, {"model": "m", "vLLM": "1", "FFN ranks": 1}, tensor_ranks=1, row_limit=8)
STAGE = Stage(3, 3, (3,))


def settings_for(connector="P2P", timeout=30):
    return Settings(1, 1, ("127.0.0.1",), next(ports), connector, timeout)


@dataclass
class Doubling:
    """Layers that double their rows. `on_step` is called as each eager step or capture begins."""

    on_step: object = None

    def prepare(self, _rows_per_stage):
        if self.on_step:
            self.on_step()
        return SimpleNamespace(compute=lambda _layer, _stage, rows: rows * 2)


def serve_ffn(settings, layers=None, on_failure=fatal.end_process, graph_rows=None):
    session = FfnSession(settings, HELLO, on_failure)
    session.handshake()
    session.open(ROWS, graph_rows)
    session.serve(layers or Doubling())
    session.close()
    return session.metrics


class Attention:
    """Runs steps of three rows in each stage, through both layers."""

    def __init__(self, settings, hello=HELLO, on_failure=fatal.end_process):
        self.session = AttentionSession(settings, hello, on_failure)
        self.session.handshake()
        self.session.open(ROWS)
        self.rows = torch.ones(3, ROWS.width, device=ROWS.device)
        self._graphs = {}

    def forward(self, stages=1, layers=ROWS.layers):
        hidden = [self.rows] * stages
        for _ in range(layers):
            hidden = [self.session.exchange(*each, lambda: None) for each in enumerate(hidden)]
        return torch.cat(hidden)

    @contextlib.contextmanager
    def transaction(self, stages=1, mode="eager", one_off=False):
        with self.session.control.reporting():
            self.session.begin((STAGE,) * stages, mode, one_off)
            yield
            self.session.finish()

    def capture(self, stages=1):
        graph = torch.npu.NPUGraph()
        with self.transaction(stages, "capture"), torch.npu.graph(graph):
            self._graphs[stages] = graph, self.forward(stages)

    def step(self, mode="eager", stages=1, one_off=False, once_announced=lambda: None):
        """The distinct values of the result, as they would leave the engine."""
        with self.transaction(stages, mode, one_off):
            once_announced()
            if mode == "replay":
                graph, result = self._graphs[stages]
                graph.replay()
            else:
                result = self.forward(stages)
        return self.session.verifier(lambda words: words)(result.unique().tolist)

    def close(self):
        for graph, _ in self._graphs.values():
            graph.reset()
        self.session.close()
