"""Stock vllm-ascend engines, and what tests read from the emulator inside their workers."""

import pkgutil
from unittest.mock import patch

import torch
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.metrics.reader import get_metrics_snapshot

from ascend_sandbox.npu import graphs
from ascend_sandbox.npu.operators import registry
from tests.engine.instance import Processes, engine_arguments, on_chip


class EmulatorProbe:
    """A worker extension, so the worker itself stays upstream's."""

    def take_graph_counts(self):
        counts = dict(graphs.counts)
        graphs.counts.clear()
        return counts

    def take_operators_run(self):
        names = set(registry.calls)
        registry.calls.clear()
        return sorted(names)

    def cache_bytes_per_token(self):
        specs = self.get_kv_cache_spec().values()
        return sum(spec.page_size_bytes / spec.block_size for spec in specs)

    def spoil(self, model, wrap):
        """Replace a function of an operator model with what `wrap` makes of it, until `mend`."""
        target = f"ascend_sandbox.npu.operators.{model}"
        self.fault = patch(target, wrap(pkgutil.resolve_name(target)))
        self.fault.start()

    def mend(self):
        self.fault.stop()

    @torch.inference_mode()
    def reverse_weights(self, ending):
        """Plant a fault, or mend it by a second call."""
        found = [w for name, w in self.get_model().named_parameters() if name.endswith(ending)]
        assert found
        for weight in found:
            weight.copy_(weight.flip(-1))

    def drop_task_updates(self):
        def end(stream):
            stream.capture.nodes = list(stream.capture.nodes)
            graphs.graph_task_update_end(stream)

        torch.npu.graph_task_update_end = end


async def _accepted_drafts(_engine):
    """vLLM's own count of the drafts that it accepted, by their position in the step."""
    name = "vllm:spec_decode_num_accepted_tokens_per_pos"
    per_rank = [metric.values for metric in get_metrics_snapshot() if metric.name == name]
    return [sum(counts) for counts in zip(*per_rank, strict=True)]


# For `call("accepted_drafts")`, on an engine with `disable_log_stats=False`.
AsyncLLM.accepted_drafts = _accepted_drafts


def start(model, *, chip="A3", **arguments):
    engine = Processes()
    # The engine is forked, and would start with the counts of this process's own tests.
    graphs.counts.clear()
    registry.calls.clear()
    with on_chip(chip):
        probe = {"worker_extension_cls": f"{__name__}.EmulatorProbe"}
        engine.start_engine(engine_arguments(model, **probe | arguments), {})
    return engine
