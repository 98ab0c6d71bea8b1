"""An FFN rank's dealings with its attention ranks: the handshake, and their announcements."""

import logging
import socket
import time
from collections.abc import Callable

from ascend_runtime.afd import connector
from ascend_runtime.afd.control import Control, Peer
from ascend_runtime.afd.ffn_steps import FfnSteps, Layers
from ascend_runtime.afd.messages import Goodbye, Hello, Loaded, Message, Ready, Step
from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.afd.settings import AfdError, Settings

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.25
# Both sides are usually stopped together, and attention may have steps left to finish.
_LINGER_SECONDS = 10


class FfnSession:
    """Serves the steps that this FFN rank's attention ranks announce together."""

    def __init__(self, settings: Settings, hello: Hello, on_failure: Callable[[str], None]) -> None:
        self._settings, self._hello = settings, hello
        self._ranks = settings.served_by(hello.rank)
        self._connector_class = connector.lookup(settings.connector)
        self._connector: connector.Connector | None = None
        self.control = Control(f"FFN rank {hello.rank}", settings, on_failure, outlives_peers=True)
        self.metrics = Metrics("ffn", hello.rank)
        self._peers: list[Peer] = []
        self._steps: FfnSteps | None = None
        self._tensor_ranks = self._peer_row_limit = 1
        self._transaction = 0
        self._stop_at: float | None = None

    @property
    def is_serving(self) -> bool:
        """Whether the data link is open and nothing has failed."""
        return self._connector is not None and self.control.failure is None

    def stop_soon(self) -> None:
        """Serve a little longer, for the steps that attention has left."""
        if self._stop_at is None:
            self._stop_at = time.monotonic() + min(_LINGER_SECONDS, self._settings.timeout)

    def handshake(self) -> None:
        """Wait for every peer, and fail unless it has the same settings."""
        port = self._settings.control_address(self._hello.rank)[1]
        met: dict[int, Peer] = {}
        with socket.create_server(("", port)) as listener, self.control.reporting():
            listener.settimeout(_POLL_SECONDS)
            while len(met) < len(self._ranks):
                self.control.check()
                try:
                    peer = Peer("A caller", listener.accept()[0])
                except TimeoutError:
                    continue
                if hello := self._greeting(peer):
                    self._admit(peer, hello, met)
        self._peers = [met[rank] for rank in self._ranks]

    def _greeting(self, peer: Peer) -> Hello | None:
        """Port scans and probes also connect, and must not fail the rank."""
        try:
            hello = peer.read(self._settings.timeout)
            if isinstance(hello, Hello):
                return hello
        except AfdError as error:
            log.warning("%s %s", peer.name, error)
        peer.close()
        return None

    def _admit(self, peer: Peer, hello: Hello, met: dict[int, Peer]) -> None:
        peer.name = f"Attention rank {hello.rank}"
        self.control.add(peer)
        hello.check_matches(self._hello)
        if hello.rank in met or hello.rank not in self._ranks:
            raise AfdError(
                f"{peer.name} called {self.control.name}, which awaits "
                f"{set(self._ranks) - met.keys()}"
            )
        needed = hello.row_limit * len(self._ranks)
        if needed > self._hello.row_limit:
            raise AfdError(
                f"Attention may send {needed} rows a step to {self.control.name}, whose "
                f"--max-num-batched-tokens is {self._hello.row_limit}. Raise it to {needed}."
            )
        met[hello.rank], self._tensor_ranks = peer, hello.tensor_ranks
        self._peer_row_limit = hello.row_limit
        peer.send(self._hello)

    def open(self, rows: connector.Rows, graph_rows: int | None = None) -> None:
        """Open the data link, once every peer has its weights. A graph holds up to `graph_rows`."""
        host, port = self._settings.control_address(self._hello.rank)
        ffn_group = connector.FfnGroup(
            host=host,
            port=port + 1,
            member=0,
            size=1 + len(self._peers),
            timeout=self._settings.data_link_timeout,
            row_limit=self._peer_row_limit,
        )
        with self.control.reporting():
            for peer in self._peers:
                if not isinstance(self.control.receive(peer), Loaded):
                    raise AfdError(f"{peer.name} stopped before it had loaded its weights")
            for peer in self._peers:
                peer.send(Loaded(graph_rows and graph_rows // len(self._peers)))
            self._connector = self._connector_class(ffn_group, rows)

    def serve(self, layers: Layers) -> None:
        """Return when attention stops, or soon after `stop_soon`. Idle time has no limit."""
        assert self._connector is not None
        with self.control.reporting():
            self._steps = FfnSteps(self._connector, layers, self.control, self.metrics)
            while steps := self._next_steps():
                self._run(steps)

    def _next_message(self, peer: Peer) -> Message | None:
        while self._stop_at is None or time.monotonic() < self._stop_at:
            if message := self.control.receive(peer, _POLL_SECONDS):
                return message
        return None

    def _next_steps(self) -> list[Step]:
        steps = []
        for peer in self._peers:
            message = self._next_message(peer)
            if isinstance(message, Ready):
                return self._end_start_up()
            if isinstance(message, Step):
                steps.append(message)
                # The other peers owe the same step, and are now held to the deadline.
                self.control.one_off = message.one_off
                self.control.progress_at = time.monotonic()
            elif message is None or isinstance(message, Goodbye):
                self.stop_soon()
            else:
                raise AfdError(f"{peer.name} sent {message} between steps")
        return steps if len(steps) == len(self._peers) else []

    def _end_start_up(self) -> list[Step]:
        for peer in self._peers[1:]:
            if not isinstance(self._next_message(peer), Ready):
                raise AfdError(f"{peer.name} did not finish its warm-up with the other ranks")
        self.control.end_start_up()
        return self._next_steps()

    def _check(self, steps: list[Step]) -> None:
        agreed = [stage.tokens_across_dp for stage in steps[0].stages]
        data_ranks = self._settings.attention_ranks // self._tensor_ranks
        for rank, step in zip(self._ranks, steps, strict=True):
            problem = None
            if step.transaction != self._transaction:
                problem = f"transaction {self._transaction} is due"
            elif step.mode != steps[0].mode:
                problem = f"attention rank {self._ranks[0]} announced the mode {steps[0].mode}"
            elif not 1 <= len(step.stages) <= connector.STAGES:
                problem = f"a step has 1 to {connector.STAGES} stages"
            elif [stage.tokens_across_dp for stage in step.stages] != agreed:
                problem = f"attention rank {self._ranks[0]} announced the counts {agreed}"
            elif not all(
                len(stage.tokens_across_dp) == data_ranks
                and stage.padded_tokens == stage.tokens_across_dp[rank // self._tensor_ranks]
                and 0 <= stage.real_tokens <= stage.padded_tokens
                and 0 < stage.rows_per_rank(self._tensor_ranks) <= self._peer_row_limit
                for stage in step.stages
            ):
                problem = "its token counts contradict each other or the batch limit"
            if problem:
                raise AfdError(f"Attention rank {rank} announced {step}, but {problem}")

    def _run(self, steps: list[Step]) -> None:
        assert self._connector is not None and self._steps is not None
        began = time.monotonic()
        self._transaction += 1
        self._check(steps)
        by_peer = [
            [stage.rows_per_rank(self._tensor_ranks) for stage in step.stages] for step in steps
        ]
        counts = tuple(zip(*by_peer, strict=True))
        self._steps.run(steps[0], counts)
        self.control.progress_at, mode = None, steps[0].mode
        layers, tokens = self._connector.rows.layers, self._real_tokens(steps)
        self.metrics.count_step(mode, len(counts), layers, tokens, time.monotonic() - began)

    def _real_tokens(self, steps: list[Step]) -> int:
        total = 0
        for rank, step in zip(self._ranks, steps, strict=True):
            for stage in step.stages:
                share = stage.rows_per_rank(self._tensor_ranks)
                total += min(share, max(0, stage.real_tokens - rank % self._tensor_ranks * share))
        return total

    def close(self) -> None:
        """Say goodbye, reset the graphs and leave the FFN group."""
        self.control.close()
        if self._steps is not None:
            self._steps.reset_graphs()
        if self._connector is not None:
            self._connector.close()
            self._connector = None
