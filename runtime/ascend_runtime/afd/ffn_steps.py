"""Runs one step on an FFN rank: eagerly, into a graph, or from one."""

import time
from typing import NamedTuple, Protocol

import torch

from ascend_runtime.afd.connector import Connector, Counts
from ascend_runtime.afd.control import Control
from ascend_runtime.afd.messages import Step
from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.afd.settings import AfdError


class Forward(Protocol):
    """The FFN's layers, set up for one step's row counts."""

    def take_token_ids(self, stage: int, ids: torch.Tensor) -> None:
        """Keep the ids of one stage's rows for its layers. Only some models' links carry them."""

    def compute(self, layer: int, stage: int, rows: torch.Tensor) -> torch.Tensor:
        """Return one layer's answer to one stage's rows."""


class Layers(Protocol):
    """The FFN half of a model."""

    def prepare(self, rows_per_stage: list[int]) -> Forward:
        """Agree on a step's row counts with the other FFN ranks."""


class _Graphs(NamedTuple):
    """The counterpart of one of attention's graphs, in two parts with the check between them."""

    layers: "torch.npu.NPUGraph"
    last_send: "torch.npu.NPUGraph"
    # The graphs keep the addresses of this tensor, and of the masks that `forward` owns.
    last_answer: torch.Tensor
    forward: Forward

    def reset(self) -> None:
        self.last_send.reset()
        self.layers.reset()


class FfnSteps:
    """Follows the mode that attention announces, and captures whenever attention does."""

    def __init__(self, link: Connector, layers: Layers, control: Control, metrics: Metrics) -> None:
        self._link, self._layers, self._control, self._metrics = link, layers, control, metrics
        # They go by each stage's tokens, since tensor ranks can send equal rows for two sizes.
        self._graphs: dict[tuple[int, ...], _Graphs] = {}
        self._pool = torch.npu.graph_pool_handle()

    def run(self, step: Step, counts: Counts) -> None:
        """Serve the step, for which each stage's peers send `counts` rows."""
        self._link.begin(step.transaction, counts)
        size = tuple([stage.padded_tokens for stage in step.stages])
        if step.mode == "capture":
            if replaced := self._graphs.pop(size, None):
                replaced.reset()
            self._graphs[size] = self._capture(counts)
            return
        if step.mode == "replay":
            if size not in self._graphs:
                raise AfdError(f"Attention replays a step of {size}, which it never captured")
            self._graphs[size].layers.replay()
            self._check_rows()
            self._graphs[size].last_send.replay()
        else:
            forward = self._layers.prepare(list(map(sum, counts)))
            answer = self._all_but_the_last_answer(forward, len(counts))
            self._check_rows()
            self._send_last(answer, len(counts))
        # A device that hangs then does so within the transaction, where the deadline sees it.
        torch.npu.synchronize()

    def _check_rows(self) -> None:
        """Attention cannot sample without the last answer, so no token rests on unchecked rows."""
        check = self._link.check()
        if check is not None and (fault := check.fault(check.words.tolist())):
            raise AfdError(fault)

    def _send_last(self, answer: torch.Tensor, stages: int) -> None:
        self._link.send(stages - 1, self._link.rows.layers - 1, answer)
        self._link.join()

    def _all_but_the_last_answer(self, forward: Forward, stages: int) -> torch.Tensor:
        link, last = self._link, (self._link.rows.layers - 1, stages - 1)
        for layer in range(link.rows.layers):
            for stage in range(stages):
                self._control.progress_at = waiting_since = time.monotonic()
                rows = link.receive(stage, layer)
                self._metrics.wait_seconds += time.monotonic() - waiting_since
                if layer == 0 and link.rows.with_token_ids:
                    forward.take_token_ids(stage, link.receive_token_ids(stage))
                answer = forward.compute(layer, stage, rows)
                if (layer, stage) != last:
                    link.send(stage, layer, answer)
        link.join()
        return answer

    def _capture(self, counts: Counts) -> _Graphs:
        forward = self._layers.prepare(list(map(sum, counts)))
        layers, last_send = torch.npu.NPUGraph(), torch.npu.NPUGraph()
        with torch.npu.graph(layers, self._pool):
            answer = self._all_but_the_last_answer(forward, len(counts))
        with torch.npu.graph(last_send, self._pool):
            self._send_last(answer, len(counts))
        return _Graphs(layers, last_send, answer, forward)

    def reset_graphs(self) -> None:
        """Release the graphs, which HCCL requires before their groups are destroyed."""
        while self._graphs:
            self._graphs.popitem()[1].reset()
