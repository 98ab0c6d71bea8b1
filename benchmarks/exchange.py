"""Our cost for one layer and micro-batch: `aisctl sandbox run -- python -m benchmarks.exchange`.

Nothing is computed, so this is the Python that a device would wait for. The bare
loop makes the same sends, receives and thread hand-overs with none of our code.
An argument gives another number of rows.
"""

import os
import statistics
import sys
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker import ubatching

from ascend_runtime.afd.attention_session import AttentionSession
from ascend_runtime.afd.connector import STAGES, Rows
from ascend_runtime.afd.ffn_session import FfnSession
from ascend_runtime.afd.messages import Hello, Stage
from ascend_runtime.afd.settings import Settings
from ascend_runtime.compat import process_group
from ascend_runtime.compat.sibling_abort import Handover
from tests.engine.stars import run_members

# DeepSeek-V3's depth and width. 14 rows are half the batch of a published decode rank.
LAYERS, WIDTH = 61, 7168
TOKENS = int(sys.argv[1]) if sys.argv[1:] else 14
STEPS, ROUNDS = 2, 201
ROWS = Rows(LAYERS, WIDTH, torch.bfloat16, torch.device("npu:0"))
SETTINGS = Settings(1, 1, ("127.0.0.1",), 7400, "P2P", 60)
HELLO = Hello(0, {}, 1, TOKENS)


def _context() -> Any:
    return ForwardContext(no_compile_layers={}, attn_metadata={}, slot_mapping={})


def _bare_groups(rank: int) -> list[Any]:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[rank]})
    # Else Gloo's receiving thread preempts a sender on this core, and spins until it is done.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    timeout = timedelta(seconds=60)
    store = dist.TCPStore("127.0.0.1", 7500, 2, rank == 0, timeout)
    groups = [process_group.join(f"bare-{n}", store, rank, 2, timeout) for n in range(STAGES)]
    # A group's first transfer blocks the host until its peer's, so both sides take them in order.
    for group in groups:
        (group.send if rank else group.recv)([torch.zeros(1)], 1 - rank, 0).wait()
    return groups


def _in_two_threads(forward: Callable[[], None]) -> None:
    barrier, stream = threading.Barrier(STAGES + 1), current_stream()
    contexts = ubatching.make_ubatch_contexts(
        STAGES, stream, stream, [_context(), _context()], barrier
    )

    def run(context: Any) -> None:
        with torch.inference_mode(), context:
            forward()

    threads = [threading.Thread(target=run, args=[context]) for context in contexts]
    for thread in threads:
        thread.start()
    barrier.wait()
    contexts[0].cpu_wait_event.set()
    for thread in threads:
        thread.join()


@torch.inference_mode()
def _attention() -> list[tuple[float, float]]:
    groups, hidden = _bare_groups(1), torch.ones(TOKENS, WIDTH, dtype=ROWS.dtype)
    session, handover = AttentionSession(SETTINGS, HELLO, print), Handover()
    session.handshake()
    session.open(ROWS)

    def bare_forward() -> None:
        group = groups[ubatching.dbo_current_ubatch_id()]
        sent, answer = [hidden], [torch.empty_like(hidden)]
        for _ in range(LAYERS):
            sending, receiving = group.send(sent, 0, 0), group.recv(answer, 0, 0)
            ubatching.dbo_yield()
            sending.wait()
            receiving.wait()

    def our_forward() -> None:
        for _ in range(LAYERS):
            session.exchange(ubatching.dbo_current_ubatch_id(), hidden, handover.switch)

    def our_step() -> None:
        session.begin((Stage(TOKENS, TOKENS, (TOKENS,)),) * STAGES)
        with handover.guarding(our_forward) as guarded:
            _in_two_threads(guarded)
        session.finish()

    def timed(step: Callable[[], None]) -> float:
        began = time.perf_counter()
        for _ in range(STEPS):
            step()
            torch.npu.synchronize()
        return (time.perf_counter() - began) / (STEPS * LAYERS * STAGES)

    rounds = [
        (timed(lambda: _in_two_threads(bare_forward)), timed(our_step)) for _ in range(ROUNDS)
    ]
    session.close()
    return rounds


class _Echo:
    """Layers that compute nothing. After each of our rounds it serves a bare one."""

    def __init__(self, groups: list[Any]) -> None:
        self._groups, self._steps, self._contexts = groups, 0, [_context(), _context()]

    def prepare(self, _rows_per_stage: list[int]) -> "_Echo":
        return self

    def compute(self, _layer: int, stage: int, rows: torch.Tensor) -> torch.Tensor:
        with override_forward_context(self._contexts[stage]):
            return rows

    def after_step(self, *_step: Any) -> None:
        self._steps += 1
        if self._steps % STEPS == 0 and self._steps < STEPS * ROUNDS:
            self.serve_bare_round()

    def serve_bare_round(self) -> None:
        for _ in range(STEPS):
            buffers = [[torch.empty(TOKENS, WIDTH, dtype=ROWS.dtype)] for _ in self._groups]
            pending = [
                [group.recv(buffer, 1, 0)]
                for group, buffer in zip(self._groups, buffers, strict=True)
            ]
            for layer in range(LAYERS):
                for stage, group in enumerate(self._groups):
                    for work in pending[stage]:
                        work.wait()
                    pending[stage] = [group.send(buffers[stage], 1, 0)]
                    if layer < LAYERS - 1:
                        pending[stage].append(group.recv(buffers[stage], 1, 0))
            for (work,) in pending:
                work.wait()
            torch.npu.synchronize()


@torch.inference_mode()
def _ffn() -> None:
    layers, session = _Echo(_bare_groups(0)), FfnSession(SETTINGS, HELLO, print)
    session.handshake()
    session.open(ROWS)
    session.metrics.count_step = layers.after_step
    layers.serve_bare_round()
    session.serve(layers)


def main() -> None:
    failure, rounds = run_members(_ffn, _attention)
    if failure or isinstance(rounds, Exception):
        sys.exit(f"The benchmark failed: {failure or rounds!r}")
    bare, ours = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
    ratios = statistics.quantiles([our / their for their, our in rounds], n=4)
    print(f"Emulated NPU, {TOKENS} rows of {WIDTH}, medians of {ROUNDS} alternating rounds")
    print(f"Each layer and micro-batch: ours {ours:.0f} us, bare loop {bare:.0f} us")
    print(f"Ratio {ratios[1]:.2f} (quartiles {ratios[0]:.2f}-{ratios[2]:.2f})")


if __name__ == "__main__":
    main()
