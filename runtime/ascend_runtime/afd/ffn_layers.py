"""The FFN half of the model, on a plain vllm-ascend worker with no scheduler or KV cache."""

import logging
from typing import Any

import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group
from vllm.forward_context import ForwardContext, override_forward_context
from vllm.utils.network_utils import get_distributed_init_method, get_open_port
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ascend_runtime.afd import engine_config, half_model
from ascend_runtime.afd.connector import STAGES
from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.compat import forward_context

log = logging.getLogger(__name__)


class _Forward:
    def __init__(self, mlps: list[torch.nn.Module], contexts: list[ForwardContext]) -> None:
        self._mlps, self._contexts = mlps, contexts
        self._more_inputs: list[dict[str, torch.Tensor]] = [{}] * len(contexts)

    def take_token_ids(self, stage: int, ids: torch.Tensor) -> None:
        self._more_inputs[stage] = {"input_ids": ids}

    def compute(self, layer: int, stage: int, rows: torch.Tensor) -> torch.Tensor:
        with override_forward_context(self._contexts[stage]):
            answer: torch.Tensor = self._mlps[layer](rows, **self._more_inputs[stage])
        return answer


class FfnLayers:
    """Loads every layer's MLP. Ascend's own modules are imported late, after its patches."""

    def __init__(self, config: VllmConfig, metrics: Metrics) -> None:
        self._config = config
        worker: Any = WorkerWrapperBase(rpc_rank=0)
        arguments = {
            "vllm_config": config,
            "local_rank": 0,
            "rank": 0,
            "distributed_init_method": get_distributed_init_method("127.0.0.1", get_open_port()),
            "is_driver_worker": True,
        }
        worker.init_worker([arguments])
        worker.init_device()
        half_model.load_only("ffn", config)
        worker.load_model()
        self._local_rank: int = worker.local_rank
        self.device: torch.device = worker.device
        self.mlps = half_model.mlps(worker.get_model(), config, metrics)

    def warm_up(self) -> None:
        """Run the largest steps now, so that too small a buffer or memory fails at start-up."""
        from vllm_ascend import ascend_forward_context as ascend

        model = self._config.model_config
        limit = self._config.scheduler_config.max_num_batched_tokens
        # A profile run spreads its rows evenly over the experts.
        with torch.inference_mode(), ascend.override_mrv2_in_profile_run(True):
            for count in sorted({min(ascend.get_mc2_tokens_capacity(), limit), limit}):
                shape = count, model.get_hidden_size()
                forward = self.prepare([count])
                if engine_config.family(self._config).routes_by_token_id:
                    ids = torch.zeros(count, dtype=torch.int32, device=self.device)
                    forward.take_token_ids(0, ids)
                # A model's first layers may be dense, and its last ones have experts.
                for layer in (0, len(self.mlps) - 1):
                    rows = torch.zeros(shape, dtype=model.dtype, device=self.device)
                    forward.compute(layer, 0, rows)
        torch.npu.synchronize()

    def most_rows_in_a_graph(self) -> int | None:
        """Beyond MC2's capacity some chips use all-to-all, which waits for the device."""
        from vllm_ascend import ascend_forward_context as ascend

        limit = self._config.scheduler_config.max_num_batched_tokens
        if ascend.select_moe_comm_method(limit, self._config) != ascend.MoECommType.ALLTOALL:
            return None
        capacity: int = ascend.get_standard_mc2_capacity(tp_size=1)
        return capacity

    def prepare(self, rows_per_stage: list[int]) -> _Forward:
        """Agree on a step's row counts with the other FFN ranks."""
        parallel = self._config.parallel_config
        across = torch.zeros(STAGES, parallel.data_parallel_size, dtype=torch.int32, device="cpu")
        for stage, rows in enumerate(rows_per_stage):
            across[stage, parallel.data_parallel_rank] = rows
        if parallel.data_parallel_size > 1:
            dist.all_reduce(across, group=get_dp_group().cpu_group)
        contexts = [
            forward_context.for_stage(self._config, rows, across[stage])
            for stage, rows in enumerate(rows_per_stage)
        ]
        return _Forward(self.mlps, contexts)

    def bind_cpus(self) -> None:
        """Bind as vllm-ascend does at the end of its own warm-up, which an FFN rank never runs."""
        from vllm.platforms import current_platform
        from vllm_ascend.ascend_config import get_ascend_config
        from vllm_ascend.cpu_binding import bind_cpus

        if not get_ascend_config().enable_cpu_binding:
            return
        device = current_platform.device_id_to_physical_device_id(self._local_rank)
        try:
            bind_cpus(self._local_rank, npu_id=device)
        except Exception as error:  # Upstream serves unbound too.
            log.warning("This FFN rank's CPUs were not bound: %s", error)
