"""Each test fails once upstream no longer needs the `compat` file that it is named for.

The fixes for silent faults are tested in running engines, by taking each one out.
"""

import inspect
import pkgutil
import re
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from vllm.engine.arg_utils import EngineArgs
from vllm.platforms import current_platform

from ascend_runtime import compat
from ascend_runtime.compat import cross_attention
from tests.engine.instance import Processes, Request, engine_arguments
from tests.engine.probe_worker import WITHOUT
from tests.engine.stars import run_members
from tests.engine.workloads import Workloads
from tests.support import models

MODEL = models.folder() / "qwen3-moe"
OUR_SCHEDULE = "dispatch-combine-overlap"


def test_every_patch_has_a_test():
    tested = {name.removeprefix("test_") for name in globals()} | WITHOUT.keys()
    # The sampler's patch is tested with its kernel, and the other with a hybrid model.
    patches = {module.name for module in pkgutil.iter_modules(compat.__path__)}
    assert patches - tested == {"one_token_prompts", "sampler_filter"}


def test_cross_attention():
    from vllm.v1.core.single_type_kv_cache_manager import CrossAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec
    from vllm_ascend.attention import attention_v1
    from vllm_ascend.core.kv_cache_compat import bridge_attention_layout

    plain = AttentionSpec(block_size=128, num_kv_heads=1, head_size=64, dtype=torch.float16)
    spec = bridge_attention_layout(CrossAttentionManager.layer_config(plain))
    encoder, decoder = torch.tensor([1500]), torch.tensor([4])

    def keys_attended():
        metadata = Mock(
            seq_lens=encoder, encoder_seq_lens=encoder, _seq_lens_cpu=decoder, num_reqs=1
        )
        options = {"kv_cache_spec": spec, "speculative_config": None, "vllm_config": Mock()}
        return attention_v1._select_seq_lens(metadata, **options).item()

    assert run_members(keys_attended, lambda: cross_attention.install() or keys_attended()) == [
        4,
        1500,
    ]


def test_process_group():
    with pytest.raises(NotImplementedError):
        current_platform.stateless_init_device_torch_dist_pg("hccl", None, 0, 1, None)


def test_micro_batch_index():
    from vllm_ascend.worker.v2.model_states.default import AscendModelState

    with pytest.raises(AssertionError, match="DBO is not supported"):
        AscendModelState.prepare_attn(Mock(), *[None] * 6, ubatch_idx=1)


def test_sm_control():
    from vllm.v1.worker.ubatch_utils import create_sm_control_context

    with pytest.raises(AssertionError, match="CUDA"):
        create_sm_control_context(SimpleNamespace(enable_expert_parallel=False))


def test_step_dispatch():
    from vllm.v1.worker.gpu.dp_utils import dispatch_cg_and_sync_dp

    asked = SimpleNamespace(
        use_ubatching=True,
        enable_dbo=True,
        dbo_schedule=OUR_SCHEDULE,
        dbo_decode_token_threshold=2,
        dbo_prefill_token_threshold=2,
    )
    batch, _ = dispatch_cg_and_sync_dp(
        None, 4, 999, None, 1, 0, need_eager=True, parallel_config=asked, allow_ubatching=True
    )
    assert batch.num_ubatches == 1


def test_dbo_switch():
    def configure():
        arguments = EngineArgs(**engine_arguments(MODEL, enable_dbo=True))
        return arguments.create_engine_config().parallel_config.enable_dbo

    assert run_members(configure) == [False]


def upstream_runner():
    from vllm.v1.worker.gpu.ubatch_utils import UBatchRunner

    runner = UBatchRunner.__new__(UBatchRunner)
    runner.parallel_config = SimpleNamespace(
        data_parallel_size=2, data_parallel_rank=0, is_moe_model=True, dbo_schedule=OUR_SCHEDULE
    )
    compilation = SimpleNamespace(fast_moe_cold_start=False, static_forward_context={})
    runner.vllm_config = SimpleNamespace(
        compilation_config=compilation, model_config=SimpleNamespace(dtype=torch.float32)
    )
    slices = [SimpleNamespace(num_tokens=1, token_slice=slice(n, n + 1)) for n in range(2)]
    return runner, slices, runner._make_forward_contexts(slices, [{}, {}], [{}, {}], [None, None])


def test_forward_context():
    assert [context.additional_kwargs for context in upstream_runner()[2]] == [{}, {}]


def test_sibling_abort():
    def is_left_parked():
        import contextlib

        from vllm.utils.torch_utils import current_stream
        from vllm.v1.worker import ubatching

        runner, slices, contexts = upstream_runner()
        runner.num_ubatches, runner.device, runner.comm_stream = (
            2,
            torch.device("npu:0"),
            current_stream(),
        )
        runner.sm_control, runner.ready_barrier = contextlib.nullcontext(), threading.Barrier(3)
        yields = []

        def model(positions):
            if ubatching.dbo_current_ubatch_id() == 0:
                raise ZeroDivisionError
            yields.append("parking")
            ubatching.dbo_yield()

        arguments = (
            model,
            {"positions": torch.arange(2)},
            SimpleNamespace(slices=slices, forward_contexts=contexts),
        )
        step = threading.Thread(target=runner.run, args=arguments, daemon=True)
        step.start()
        step.join(3)
        return yields, step.is_alive()

    assert run_members(is_left_parked) == [(["parking"], True)]


def test_skipped_modules():
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer

    # A new parameter may be the way to leave half of a layer out.
    assert list(inspect.signature(Qwen3MoeDecoderLayer.__init__).parameters)[1:] == [
        "vllm_config",
        "prefix",
        "is_fused_checkpoint_transposed",
        "mrope_positions_factor",
    ]


def test_transformers_backend():
    from vllm.model_executor.models.transformers.base import Base

    assert "if i not in self.attention_fusers" in inspect.getsource(Base)


def test_indexer_buffers():
    from vllm_ascend.attention.indexer import AscendSFAIndexerMetadataBuilder

    from ascend_runtime.compat import indexer_buffers

    builder = object.__new__(AscendSFAIndexerMetadataBuilder)
    slots, bounds = torch.zeros(8), torch.zeros(3)

    def sets_for_three_cuts():
        halves = [Mock(slot_mapping=slots[cut:], query_start_loc=bounds) for cut in (1, 2, 3)]
        return len(set(map(builder._metadata_buffer_key, halves)))

    assert sets_for_three_cuts() == 3
    indexer_buffers.bound([[Mock(metadata_builders=[builder])]])
    assert sets_for_three_cuts() == 1


def test_partial_weights():
    from vllm.model_executor.models.utils import AutoWeightsLoader

    with pytest.raises(ValueError, match="no module or parameter named 'mlp'"):
        AutoWeightsLoader(torch.nn.Module()).load_weights([("mlp.weight", torch.ones(1))])


def test_remote_mlp():
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeDecoderLayer

    assert "hidden_states = self.mlp(hidden_states)" in inspect.getsource(Qwen3MoeDecoderLayer)


def test_runner_parts():
    from vllm.v1.worker.gpu.ubatch_utils import maybe_build_ubatch_runner

    one_rank = SimpleNamespace(use_ubatching=True, data_parallel_size=1, dbo_schedule=OUR_SCHEDULE)
    assert maybe_build_ubatch_runner(SimpleNamespace(parallel_config=one_rank), *[None] * 5) is None


def test_capture_passes():
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    # A new call of one of its own methods may be the hook.
    called = re.findall(r"self\.(\w+)\(", inspect.getsource(CudaGraphManager.capture))
    assert called == ["_warmup_for_capture", "_capture_stream"]


def test_current_stream():
    from vllm.utils.torch_utils import current_stream
    from vllm_ascend.worker.v2.utils import torch_cuda_wrapper

    def is_stale():
        with torch_cuda_wrapper():
            first = current_stream()
            torch.cuda.set_stream(torch.npu.Stream())
            return current_stream() is first

    assert run_members(is_stale) == [True]


def test_d2h_connector():
    from vllm_ascend.distributed.kv_transfer.kv_p2p import mooncake_d2rh_connector as upstream

    constructor = inspect.getsource(upstream.MooncakeD2RHConnectorV1.__init__)
    assert constructor.count("__init__") == 1 and "self._kv_cache_config" not in constructor


def test_blas_handle():
    from vllm.v1.worker.gpu.ubatch_utils import UBatchRunner
    from vllm_ascend.worker.v2.utils import torch_cuda_wrapper

    def call_as_the_runner_would():
        with torch_cuda_wrapper():
            torch.cuda.current_blas_handle()

    assert "torch.cuda.current_blas_handle()" in inspect.getsource(UBatchRunner)
    assert "CUDA" in str(run_members(call_as_the_runner_would)[0])


class Onlooker:
    def ours_and_runner(self):
        from vllm.v1.worker.gpu import model_runner, ubatch_utils

        seams = model_runner.dispatch_cg_and_sync_dp, ubatch_utils.create_sm_control_context
        patched = [
            seam.__module__ for seam in seams if seam.__module__.startswith("ascend_runtime")
        ]
        model = self.get_model()
        patched += [type(m).__name__ for m in model.modules() if "Elsewhere" in type(m).__name__]
        return patched, type(self).__module__, type(self.model_runner).__module__


def test_without_an_ffn_role_the_engine_is_upstreams_and_right(oracle):
    with Processes() as plain:
        arguments = engine_arguments(MODEL, worker_extension_cls=f"{__name__}.Onlooker")
        plain.start_engine(arguments, {})
        work = Workloads(plain.wait_until_started(), MODEL, oracle, seed=2)
        requests: list[Request] = [work.request(length) for length in (5, 400, 23)]
        assert work.wrong(requests, plain.generate(requests)) == []
        assert plain.rpc("ours_and_runner") == [
            [[], "vllm_ascend.worker.worker", "vllm_ascend.worker.v2.model_runner"]
        ]


def test_installing_the_package_registers_no_vllm_plugin():
    import tomllib
    from pathlib import Path

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert "entry-points" not in project
