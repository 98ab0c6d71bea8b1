"""The models of a gated delta net's operators, against transformers' own functions."""

import pytest
import torch
from fla_npu.ops import ascendc
from transformers.models.qwen3_5 import modeling_qwen3_5 as reference

from ascend_sandbox.npu.operators.registry import KernelRefusalError
from ascend_sandbox.npu.triton_shortcuts import SHORTCUTS
from tests.engine.stars import run_members

KEY_HEADS, HEADS, WIDTH = 2, 4, 16
SCALE = WIDTH**-0.5


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def halves(*shape):
    return torch.randn(shape, device="npu").bfloat16()


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device="npu")


def assert_close(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), atol=1e-3, rtol=1e-2)


def convolved(rows, weight):
    return reference.causal_conv1d_fn(rows.T[None], weight.T.float(), activation="silu")[0].T


def test_a_convolution_goes_on_from_a_prompt_and_from_the_last_accepted_draft():
    rows, weight, states = halves(12, 32), halves(4, 32), halves(4, 5, 32)
    expected, untouched = convolved(rows, weight), states[:3].clone()
    common = {"activation": "silu", "null_block_id": 0}

    def prefill(start, end):
        by_head = ascendc.causal_conv1d_fn(
            rows[start:end],
            weight,
            None,
            conv_states=states,
            query_start_loc=int32([0, end - start]),
            cache_indices=int32([3]),
            has_initial_state=int32([start]).bool(),
            pad_slot_id=-1,
            head_num=2,
            **common,
        )
        assert_close(by_head.transpose(0, 1).flatten(1), expected[start:end])

    def verify(start, right, accepted_before):
        """Three tokens, of which the first are the text's, and then one row of padding."""
        step = torch.cat([rows[start : start + right], halves(4 - right, 32)])
        found = ascendc.causal_conv1d_update(
            step,
            states,
            weight,
            bias=None,
            conv_state_indices=int32([3, 0]),
            num_accepted_tokens=int32([accepted_before, 1]),
            query_start_loc=int32([0, 3, 4]),
            max_query_len=3,
            out=torch.empty_like(step),
            **common,
        )
        assert_close(found[:right], expected[start : start + right])

    prefill(0, 2)
    prefill(2, 6)
    verify(6, 2, 1)
    verify(8, 3, 2)
    verify(11, 1, 3)
    assert torch.equal(states[:3], untouched)


def delta_rule(query, key, value, g, beta, state):
    """transformers' chunked form, which keeps its state with the key's axis first."""
    query, key = (each.repeat_interleave(HEADS // KEY_HEADS, dim=1) for each in (query, key))
    out, final = reference.torch_chunk_gated_delta_rule(
        *(each[None].float() for each in (query, key, value, g, beta)),
        initial_state=state.mT[None],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return out[0], final[0].mT


def heads(tokens):
    return [halves(tokens, count, WIDTH) for count in (KEY_HEADS, KEY_HEADS, HEADS)]


@pytest.mark.parametrize("layout", ["BSND", "BNSD"])
def test_packed_prompts_each_go_on_from_their_own_state(layout):
    inputs = *heads(75), -torch.rand(75, HEADS) / 9, halves(75, HEADS).sigmoid()
    initial = torch.randn(2, HEADS, WIDTH, WIDTH)
    batch = [each[None] for each in inputs]
    if layout == "BNSD":
        batch[:3] = (each.transpose(1, 2) for each in batch[:3])
    out, final = ascendc.chunk_gated_delta_rule_fwd(
        *batch,
        initial_state=initial,
        output_final_state=True,
        chunk_size=64,
        cu_seqlens=(0, 70, 75),
        chunk_indices=(0, 0, 0, 1, 1, 0),
        scale=SCALE,
        layout=layout,
        use_exp2=False,
        use_qk_l2norm_in_kernel=True,
        use_beta_sigmoid_in_kernel=False,
        allow_neg_eigval=False,
        disable_recompute=False,
        state_v_first=True,
    )
    for request, rows in enumerate((slice(70), slice(70, 75))):
        expected = delta_rule(*(each[rows] for each in inputs), initial[request])
        assert_close(out[0, rows], expected[0])
        assert_close(final[request], expected[1])


def test_a_decode_step_starts_at_the_accepted_state_and_stores_one_for_each_token():
    qkv, a, b = heads(2), halves(2, HEADS), halves(2, HEADS)
    a_log, dt_bias = torch.randn(2, HEADS)
    states = torch.randn(6, HEADS, WIDTH, WIDTH)
    before = states.clone()

    def step(accepted):
        return ascendc.recurrent_gated_delta_rule(
            *qkv,
            states,
            g=a,
            beta=b,
            scale=SCALE,
            actual_seq_lengths=int32([0, 2, 0]),
            ssm_state_indices=int32([[4, 1, 5], [0, 0, 0]]),
            num_accepted_tokens=int32([accepted, 1]),
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
            A_log=a_log,
            dt_bias=dt_bias,
        )

    out = step(3)
    inputs = *qkv, -a_log.exp() * (a + dt_bias).exp().log1p(), b.float().sigmoid()
    for count, slot in ((1, 4), (2, 1)):
        expected = delta_rule(*(each[:count] for each in inputs), before[5])
        assert_close(out[:count], expected[0])
        assert_close(states[slot], expected[1])
    assert all(torch.equal(states[slot], before[slot]) for slot in (0, 2, 3, 5))
    with pytest.raises(KernelRefusalError, match="overruns in request 0"):
        step(4)


def test_gemmas_norm_adds_one_to_its_weights():
    rows, norm = halves(3, WIDTH), reference.Qwen3_5RMSNorm(WIDTH).requires_grad_(False)
    norm.weight.normal_()
    assert_close(torch.ops._C_ascend.npu_gemma_rms_norm(rows, norm.weight)[0], norm(rows))


def upstreams_kernels():
    from vllm_ascend.ops.triton.fla.fused_gdn_prepare import fused_gdn_prepare
    from vllm_ascend.ops.triton.linearnorm import split_qkv_rmsnorm_mrope as attention
    from vllm_ascend.ops.triton.mamba.state_index import gather_ssm_states, scatter_ssm_states_

    torch.manual_seed(0)
    split = attention.triton_split_qkv_rmsnorm_mrope(
        *(halves(3, 6 * 64), halves(64), halves(64), halves(3, 3, 32)),
        *(2, 1, 64, 1e-6, [7, 5, 4], True, 32),
        has_gate=True,
    )
    prepared = fused_gdn_prepare(halves(3, 96), halves(3, 4), 64, 2, 16)
    states = torch.randn(5, 3, 8, 8)[:, :2]
    gathered = gather_ssm_states(states, int32([3, 1]), int32([1, 0]).bool())
    scatter_ssm_states_(states, int32([4, 2]), gathered)
    return *split, *prepared, gathered, states


def test_shortcuts_equal_the_triton_kernels_that_they_replace():
    def both():
        from vllm_ascend.ops.triton.triton_utils import init_device_properties_triton

        init_device_properties_triton()
        taken = []
        for name, shortcut in SHORTCUTS.items():
            SHORTCUTS[name] = lambda call, run=shortcut: taken.append(run(call)) or taken[-1]
        quick = upstreams_kernels()
        SHORTCUTS.clear()
        torch.testing.assert_close(quick, upstreams_kernels())
        return taken

    assert run_members(both) == [[True] * 4]
