"""The FFN half of the model, on a plain vllm-ascend worker with no scheduler or KV cache."""

from typing import Any

import torch
import torch.distributed as dist
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group
from vllm.forward_context import override_forward_context
from vllm.utils.network_utils import get_distributed_init_method, get_open_port
from vllm.v1.worker.worker_base import WorkerWrapperBase

from ascend_runtime.afd import half_model
from ascend_runtime.afd.connector import STAGES
from ascend_runtime.afd.metrics import Metrics
from ascend_runtime.compat import forward_context


class FfnLayers:
    def __init__(self, config: VllmConfig, metrics: Metrics) -> None:
        self._config = config
        worker = WorkerWrapperBase(rpc_rank=0)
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
        self.device: torch.device = worker.device
        self.mlps = half_model.mlps(worker.get_model(), config, metrics)
        self._contexts: list[Any] = []

    def prepare(self, rows_per_stage: list[int]) -> None:
        parallel = self._config.parallel_config
        across = torch.zeros(STAGES, parallel.data_parallel_size, dtype=torch.int32, device="cpu")
        for stage, rows in enumerate(rows_per_stage):
            across[stage, parallel.data_parallel_rank] = rows
        if parallel.data_parallel_size > 1:
            dist.all_reduce(across, group=get_dp_group().cpu_group)
        self._contexts = [
            forward_context.for_stage(self._config, rows, across[stage])
            for stage, rows in enumerate(rows_per_stage)
        ]

    def compute(self, layer: int, stage: int, rows: torch.Tensor) -> torch.Tensor:
        with override_forward_context(self._contexts[stage]):
            return self.mlps[layer](rows)

    def synchronize(self) -> None:
        torch.npu.synchronize()
