"""Operator models at the edges of their kernels, which no agreement of tokens would show."""

import inspect

import pytest
import torch
import torch_npu
from cann_ops_transformer import ops
from torch.fx.experimental.proxy_tensor import make_fx

from ascend_sandbox.npu import schemas
from ascend_sandbox.npu.operators import limits, registry

X, NONE = torch.ones(2, 4), torch.ones(0, 4)
IDS = torch.zeros(2, 1, dtype=torch.int32)
ASCEND = torch.ops._C_ascend


def test_unpermute_never_reads_a_row_of_no_weight_or_past_the_end():
    # vllm-ascend points every expert of another rank at row 1, which may be unset padding.
    rows = torch.tensor([[1.0, 2], [torch.nan, torch.nan], [10, 20]])
    indices = torch.tensor([0, 1, 1, 2, 3, 2], dtype=torch.int32)
    weights = torch.tensor([[0.5, 0], [0, 2], [1, 1]])
    merged = torch_npu.npu_moe_token_unpermute(rows, indices, weights)
    assert merged.tolist() == [[0.5, 1], [20, 40], [10, 20]]


def test_grouped_product_leaves_the_rows_after_its_last_group_unset():
    weights, counts = torch.stack([torch.eye(4), 2 * torch.eye(4)]), torch.tensor([0, 1])
    (product,) = torch_npu.npu_grouped_matmul(
        [X], [weights], group_list=counts, split_item=2, group_type=0, group_list_type=1
    )
    assert product[0].tolist() == [2] * 4 and product[1].isnan().all()


def test_a_query_that_sees_no_key_gives_zeros():
    query, key = torch.ones(3, 1, 4), torch.ones(2, 1, 4)
    output, _ = torch_npu.npu_fused_infer_attention_score(
        *(query, key, key),
        atten_mask=torch.ones(1, dtype=torch.bool),
        actual_seq_lengths=[3],
        actual_seq_lengths_kv=[2],
        input_layout="TND",
        sparse_mode=3,
    )
    assert output[:, 0, 0].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("call", "refusal"),
    [
        (lambda: torch_npu.npu_dynamic_quant(X), "takes no input of torch.float32"),
        (lambda: torch_npu.npu_moe_init_routing_v2(X, IDS.long()), "no expert_idx of torch.int64"),
        (lambda: torch_npu.npu_interleave_rope(NONE, NONE, NONE), "takes no empty x"),
        (lambda: ASCEND.npu_add_rms_norm_bias(NONE, NONE, X[0]), "takes no empty x1"),
        (
            lambda: torch_npu.npu_moe_gating_top_k(X.bfloat16(), 1, bias=X[0]),
            "a bias only of its scores' type",
        ),
    ],
)
def test_what_a_kernel_refuses_raises(call, refusal):
    with pytest.raises(registry.KernelRefusalError, match=refusal):
        call()


def test_every_limit_names_an_argument_of_a_modelled_operator():
    known = schemas.load().namespaces
    arguments = {
        name: {each.name for each in torch._C.parse_schema(known[namespace][name]).arguments}
        for namespace, name in registry.MODELS
    }
    for name, wrapper in vars(ops).items():
        if callable(wrapper):
            arguments[name] = inspect.signature(wrapper).parameters.keys()
    for operator, types in limits.DATA_TYPES.items():
        assert types.keys() <= arguments[operator]
    for operator, argument in limits.NOT_EMPTY.items():
        assert argument in arguments[operator]


def test_fused_mla_preprocess_equals_its_steps_in_float32():
    from cann_ops_transformer import mla_prolog

    torch.manual_seed(0)
    heads, plain, rotary, latent = 2, 8, 4, 16
    x, angles = torch.randn(3, 32).bfloat16(), torch.randn(3, rotary // 2)
    shapes = {"dq": (32, 24), "uq_qr": (24, heads * (plain + rotary)), "dkv_kr": (32, 20)}
    weights = {name: torch.randint(-127, 128, shape).char() for name, shape in shapes.items()}
    scales = {name: (1 + torch.rand(1, shape[1])) / 500 for name, shape in shapes.items()}
    up, gammas = torch.randn(heads, plain, latent).bfloat16(), (1 + torch.rand(40)).split(24)
    latents, keys = (torch.zeros(2, 4, 1, width).bfloat16() for width in (latent, rotary))
    slots, (integers, scale) = torch.tensor([5, 0, 2]), torch_npu.npu_dynamic_quant(x)

    absorbed, rotated, *_ = mla_prolog(
        token_x=integers,
        dequant_scale_x=scale.view(-1, 1),
        **{f"weight_{name}": weight for name, weight in weights.items()},
        **{f"dequant_scale_w_{name}": each for name, each in scales.items()},
        weight_uk=up,
        rmsnorm_gamma_cq=gammas[0].bfloat16(),
        rmsnorm_gamma_ckv=gammas[1].bfloat16(),
        rope_cos=angles.cos().repeat(1, 2).bfloat16(),
        rope_sin=angles.sin().repeat(1, 2).bfloat16(),
        kv_cache=latents,
        kr_cache=keys,
        cache_index=slots,
        weight_quant_mode=2,
    )

    def norm(rows, gamma):
        return torch.nn.functional.rms_norm(rows, gamma.shape, gamma)

    def rotate(rows):
        turned = torch.complex(rows[..., 0::2], rows[..., 1::2]) * (1j * angles).exp()[:, None]
        return torch.cat([turned.real, turned.imag], dim=-1)

    real = {name: weights[name] * scales[name] for name in shapes}
    query = (norm(x.float() @ real["dq"], gammas[0]) @ real["uq_qr"]).view(3, heads, -1)
    kv = (x.float() @ real["dkv_kr"]).unsqueeze(1)
    for found, expected in [
        (absorbed, torch.einsum("thp,hpl->thl", query[..., :plain], up.float())),
        (rotated, rotate(query[..., plain:])),
        (latents.flatten(0, 1)[slots], norm(kv[..., :latent], gammas[1])),
        (keys.flatten(0, 1)[slots], rotate(kv[..., latent:])),
    ]:
        assert (found - expected).norm() < 0.03 * expected.norm()


def test_tracing_mrope_leaves_the_number_of_tokens_open():
    def rotate(positions, query):
        return torch_npu.npu_mrope(
            positions, query, query, query.new_ones(9, 6), 6, mrope_section=[1, 1, 1]
        )[0]

    positions, query = torch.zeros(3, 5, dtype=torch.int64), torch.ones(5, 12)
    traced = make_fx(rotate, tracing_mode="symbolic")(positions, query)
    (output,) = traced.graph.output_node().all_input_nodes
    assert output.meta["val"].shape[0].node.expr.free_symbols
