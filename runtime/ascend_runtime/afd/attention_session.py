"""An attention rank's dealings with its FFN rank: the handshake, steps and each layer's rows."""

import socket
import time
from collections.abc import Callable
from typing import TypeVar

import torch

from ascend_runtime.afd import connector
from ascend_runtime.afd.control import Control, Peer
from ascend_runtime.afd.messages import Hello, Loaded, Mode, Ready, Stage, Step
from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.afd.settings import AfdError, Settings

Result = TypeVar("Result")


def _connect(host: str, port: int) -> socket.socket:
    """Pods start in any order; the startup probe bounds the wait."""
    while True:
        try:
            return socket.create_connection((host, port), timeout=10)
        except OSError:
            time.sleep(0.25)


class AttentionSession:
    """Announces each step to the FFN rank, and exchanges its layers' rows."""

    def __init__(self, settings: Settings, hello: Hello, on_failure: Callable[[str], None]) -> None:
        self._settings, self._hello = settings, hello
        self._ffn_rank = settings.ffn_of(hello.rank)
        self._connector_class = connector.lookup(settings.connector)
        self._connector: connector.Connector | None = None
        self.control = Control(
            f"Attention rank {hello.rank}", settings, on_failure, outlives_peers=False
        )
        self.metrics = Metrics("attention", hello.rank)
        # Those of the open transaction; empty between transactions.
        self.stages: tuple[Stage, ...] = ()
        self.mode: Mode = "eager"
        self._transaction = 0
        # For each stage: the rows that this rank sends, and how many layers it has sent.
        self._shares: list[slice | None] = []
        self._layers_sent: list[int] = []
        self._counts: connector.Counts = ()
        # The stages for which those shares and counts were worked out.
        self._shared_out: tuple[Stage, ...] = ()
        self._began = 0.0
        self._graph_rows: int | None = None

    def handshake(self) -> None:
        """Connect to the FFN rank, and fail unless both sides have the same settings."""
        link = _connect(*self._settings.control_address(self._ffn_rank))
        self._host = link.getpeername()[0]
        self._ffn = Peer(f"FFN rank {self._ffn_rank}", link)
        self._ffn.send(self._hello)
        self.control.add(self._ffn)
        with self.control.reporting():
            answer = self.control.receive(self._ffn)
            if not isinstance(answer, Hello):
                raise AfdError(f"{self._ffn.name} answered our greeting with {answer}")
            self._hello.check_matches(answer)

    def open(self, rows: connector.Rows) -> None:
        """Open the data link, once both sides have their weights."""
        settings = self._settings
        peers = settings.served_by(self._ffn_rank)
        ffn_group = connector.FfnGroup(
            host=self._host,
            port=settings.control_address(self._ffn_rank)[1] + 1,
            member=1 + peers.index(self._hello.rank),
            size=1 + len(peers),
            timeout=settings.data_link_timeout,
            row_limit=self._hello.row_limit,
        )
        with self.control.reporting():
            self._ffn.send(Loaded())
            answer = self.control.receive(self._ffn)
            if not isinstance(answer, Loaded):
                raise AfdError(f"{self._ffn.name} stopped before it had loaded its weights")
            self._graph_rows = answer.graph_rows
            self._connector = self._connector_class(ffn_group, rows)

    def can_capture(self, stages: tuple[Stage, ...]) -> bool:
        """Whether the FFN can capture such a step, without which HCCL lets no peer capture it."""
        rows = max(stage.rows_per_rank(self._hello.tensor_ranks) for stage in stages)
        return self._graph_rows is None or rows <= self._graph_rows

    def end_start_up(self) -> None:
        """Hold both sides to the deadline from now on."""
        self._ffn.send(Ready())
        self.control.end_start_up()

    def begin(self, stages: tuple[Stage, ...], mode: Mode = "eager", one_off: bool = False) -> None:
        """Announce a step. One that may do `one_off` work gets the start-up limit."""
        assert self._connector is not None and not self.stages
        self.control.check()
        self._transaction += 1
        self._ffn.send(Step(self._transaction, stages, mode, one_off))
        self.control.one_off = one_off
        self._began = self.control.progress_at = time.monotonic()
        self.stages, self.mode, self._layers_sent = stages, mode, [0] * len(stages)
        # While a batch decodes, each step has the stages of the one before.
        if stages != self._shared_out:
            self._share_out(stages)
        self._connector.begin(self._transaction, self._counts)

    def _share_out(self, stages: tuple[Stage, ...]) -> None:
        ranks = self._hello.tensor_ranks
        counts = [stage.rows_per_rank(ranks) for stage in stages]
        own = self._hello.rank % ranks
        # No slice stands for all rows, which saves one for each layer.
        self._shares = [None if ranks == 1 else slice(own * n, (own + 1) * n) for n in counts]
        self._shared_out, self._counts = stages, tuple(zip(counts))

    def send_token_ids(self, stage: int, ids: torch.Tensor) -> None:
        """Send the ids of this rank's share of a stage's rows, before its first layer."""
        assert self._connector is not None
        share = self._shares[stage]
        self._connector.send_token_ids(stage, (ids if share is None else ids[share]).int())

    def exchange(
        self, stage: int, hidden: torch.Tensor, between: Callable[[], None]
    ) -> torch.Tensor:
        """Have the FFN compute this rank's share of one layer, calling `between` meanwhile."""
        link = self._connector
        assert link is not None
        if stage >= len(self.stages) or hidden.shape[0] != self.stages[stage].padded_tokens:
            raise AfdError(
                f"Stage {stage} has {hidden.shape[0]} rows, but control announced {self.stages}"
            )
        share, layer = self._shares[stage], self._layers_sent[stage]
        link.send(stage, layer, hidden if share is None else hidden[share])
        self._layers_sent[stage] += 1
        between()
        waiting_since = time.monotonic()
        answer = link.receive(stage, layer)
        self.control.progress_at = now = time.monotonic()
        self.metrics.wait_seconds += now - waiting_since
        return answer

    def finish(self) -> None:
        """End the transaction, if the step had one. The device may still be working on it."""
        if not self.stages:
            return
        assert self._connector is not None
        layers = self._connector.rows.layers
        # A replay sends what its capture sent, and that was counted.
        if self.mode != "replay" and self._layers_sent != [layers] * len(self.stages):
            raise AfdError(f"The stages sent {self._layers_sent} layers, and the FFN has {layers}")
        tokens = sum([stage.real_tokens for stage in self.stages])
        seconds = time.monotonic() - self._began
        self.metrics.count_step(self.mode, len(self.stages), layers, tokens, seconds)
        self.stages, self.control.progress_at = (), None

    def verifier(
        self, gather: Callable[[torch.Tensor], torch.Tensor]
    ) -> Callable[[Callable[[], Result]], Result]:
        """Queue the last step's check, and return a function through which to await its tokens.

        That function holds the wait to the deadline, and raises if the step went wrong.
        It needs no wait of its own, since the check is queued before the tokens are.
        `gather` joins the tensor ranks' words, because every rank's rows shape the tokens.
        """
        assert self._connector is not None
        check, control = self._connector.check(), self.control
        if check is not None:
            words = gather(check.words).to("cpu", non_blocking=True)

        def verified(wait_for_tokens: Callable[[], Result]) -> Result:
            with control.reporting():
                control.awaiting_since = time.monotonic()
                try:
                    tokens = wait_for_tokens()
                finally:
                    control.awaiting_since = None
                control.check()
                if check is not None:
                    for of_rank in words.view(self._hello.tensor_ranks, -1).tolist():
                        if fault := check.fault(of_rank):
                            raise AfdError(fault)
                return tokens

        return verified

    def abandon(self) -> None:
        """Drop the open transaction after a failure. Nothing reconnects: both sides restart."""
        self.stages, self.control.progress_at = (), None

    def close(self) -> None:
        """Say goodbye and leave the FFN group. Graphs must have been reset."""
        self.control.close()
        if self._connector is not None:
            self._connector.close()
            self._connector = None
