"""The emulator is held to upstream's signatures, and refuses by name what it does not model."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch_npu

from ascend_runtime import pins
from ascend_sandbox.npu import schemas
from ascend_sandbox.npu.operators import registry
from ascend_sandbox.npu.triton_shortcuts import SHORTCUTS
from tests.engine.stars import run_members

X = torch.ones(2, 4)


def test_operators_have_the_schemas_of_the_pinned_wheel():
    known = schemas.load()
    assert known.torch_npu_version == torch_npu.__version__ == pins.TORCH_NPU
    assert len(known.namespaces["npu"]) > 300
    with pytest.raises(RuntimeError, match="num_heads"):
        torch_npu.npu_fused_infer_attention_score_v2(X, X, X, num_heads=1)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: torch_npu.npu_fast_gelu(X), "npu::npu_fast_gelu"),
        (lambda: torch.ops._C_ascend.swap_blocks(X, X, X), "_C_ascend::swap_blocks"),
        (
            lambda: torch_npu.npu_transpose_batchmatmul(X, X, bias=X),
            "Option bias of npu::npu_transpose_batchmatmul",
        ),
        (
            lambda: torch_npu.npu_fused_infer_attention_score(X, X, X, pre_tokens=5),
            "Option pre_tokens",
        ),
        (
            lambda: torch_npu.npu_rotary_mul(X, X, X, "quarter"),
            "npu_rotary_mul with rotary_mode='quarter'",
        ),
    ],
)
def test_what_is_not_modelled_raises_by_name(call, named):
    with pytest.raises(NotImplementedError, match=named):
        call()


def test_model_with_an_argument_that_upstream_lacks_is_refused():
    with pytest.raises(TypeError, match="axis"):
        registry._kernel(
            "swiglu", torch.ops.npu.npu_swiglu.default._schema, lambda input, axis: input
        )


def test_a_seed_on_the_device_repeats_its_numbers():
    def drawn(seed):
        generator = torch.Generator(device=torch.device("npu:0")).manual_seed(seed)
        return torch.empty(4, device="npu").exponential_(generator=generator).tolist()

    assert drawn(1) == drawn(1) != drawn(2)


def test_a_transfer_is_a_copy_and_unset_memory_is_nan():
    host = torch.zeros(3)
    host.to("npu").add_(1)
    assert host.tolist() == [0, 0, 0]
    assert torch.empty(3, device="npu").isnan().all()


def test_cpu_binder_is_never_loaded_and_could_change_nothing():
    from vllm_ascend import cpu_binding
    from vllm_ascend.worker import worker

    assert worker.bind_cpus.__module__ == "ascend_sandbox.npu.substitutions"
    assert not hasattr(cpu_binding, "CpuAlloc")
    assert all(
        os.statvfs(path).f_flag & os.ST_RDONLY for path in ("/proc/irq", "/proc/sys", "/sys")
    )


def test_without_a_nodes_driver_there_is_no_emulator():
    code = (
        "import importlib.util, torch; print(importlib.util.find_spec('torch_npu'), "
        "hasattr(torch, 'npu'))"
    )
    isolated = subprocess.run(
        [Path(sys.executable), "-I", "-c", code], capture_output=True, text=True, check=True
    )
    assert isolated.stdout.split() == ["None", "False"]


def rotate(neox):
    from vllm_ascend.ops.triton.rope import rope_forward_triton

    query, key, table = torch.randn(5, 4, 32), torch.randn(5, 2, 32), torch.randn(50, 16)
    options = {"cos_sin_cache": table, "positions": torch.tensor([0, 7, 3, 49, 7]), "rope_dim": 16}
    return torch.cat(rope_forward_triton(query, key, is_neox_style=neox, **options), dim=1)


def rotate_one(neox):
    from vllm_ascend.ops.triton.rope import rope_forward_triton_siso

    cos, sin = torch.randn(2, 5, 16)
    heads = torch.randn(5, 4, 32)
    return rope_forward_triton_siso(heads, cos, sin, rope_dim=16, is_neox_style=neox)


def sample_greedily():
    from vllm_ascend.ops.triton.sample.categorical_sample import categorical_sample

    rows = torch.arange(3, dtype=torch.int32)
    return categorical_sample(
        torch.randn(3, 700), rows, torch.zeros(3), rows.long(), rows.long(), False, False
    )


def score_tokens():
    from vllm_ascend.worker.v2.sample.logprob import compute_topk_scores

    scores = compute_topk_scores(torch.randn(3, 700), 2, torch.tensor([5, 699, 0]))
    return scores.logprobs, scores.selected_token_ranks


@pytest.mark.parametrize(
    "kernel",
    [
        lambda: rotate(True),
        lambda: rotate(False),
        lambda: rotate_one(True),
        lambda: rotate_one(False),
        sample_greedily,
        score_tokens,
    ],
)
def test_shortcuts_equal_the_kernels_that_they_replace(kernel):
    def both():
        from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

        init_device_properties_triton()
        taken = []
        for name, shortcut in SHORTCUTS.items():
            SHORTCUTS[name] = lambda call, run=shortcut: taken.append(run(call)) or taken[-1]
        torch.manual_seed(0)
        quick = kernel()
        SHORTCUTS.clear()
        torch.manual_seed(0)
        torch.testing.assert_close(quick, kernel())
        return set(taken)

    assert run_members(both) == [{True}]


def test_a_triton_kernel_computes_in_bfloat16():
    def is_right():
        from vllm_ascend.ops.triton.muls_add import muls_add_triton
        from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

        init_device_properties_triton()
        x, y = torch.randn(2, 3, 64, dtype=torch.bfloat16, device="npu")
        return torch.equal(muls_add_triton(x, y, 2.5), x * 2.5 + y)

    assert run_members(is_right) == [True]
