"""Each example of an earlier model renders its recipe, but for what docs/recipes.md lists.

The values here are the recipes' own, from vllm-ascend and afd-plugin.
"""

from dataclasses import dataclass, field

import pytest

from tests.unit.plan import services

# A process's place, name and probes are the operator's to choose in every recipe.
PLACEMENT_FLAGS = {
    *("", "--host", "--port", "--data-parallel-address", "--data-parallel-rpc-port"),
    *(
        "--data-parallel-rank",
        "--enable-server-load-tracking",
        "--disable-access-log-for-endpoints",
    ),
}
PLACEMENT_VARIABLES = {
    *("ASCEND_RT_VISIBLE_DEVICES", "HCCL_IF_IP", "VLLM_HOST_IP", "PYTHONUNBUFFERED"),
    *(
        "GLOO_SOCKET_IFNAME",
        "HCCL_SOCKET_IFNAME",
        "TP_SOCKET_IFNAME",
        "VLLM_ENGINE_READY_TIMEOUT_S",
        "VLLM_USE_BREAKABLE_CUDAGRAPH",
    ),
}
GRAPH = {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
EAGER = {"enforce_eager": True}
BASE = {"seed": 1024, "trust_remote_code": True, "enable_prefix_caching": False}
MOE = BASE | {"enable_expert_parallel": True}
QUANTISED = MOE | {"quantization": "ascend"}
NPU = {"HCCL_OP_EXPANSION_MODE": "AIV", "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True"}
STEP = {"VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": 30000}
SHELL = {"LD_PRELOAD": "jemalloc", "LD_LIBRARY_PATH": "mooncake"}


@dataclass
class Recipe:
    flags: dict
    variables: dict = field(default_factory=dict)
    # Nodes, and engine processes on each.
    shape: tuple = (1, 1)
    # The names on which we differ. Each must be explained in the docs.
    differences: tuple = ()


def limits(length, tokens, sequences, memory):
    names = ("max_model_len", "max_num_batched_tokens", "max_num_seqs", "gpu_memory_utilization")
    return {
        name: value
        for name, value in zip(names, (length, tokens, sequences, memory), strict=True)
        if value
    }


def threads(count):
    return {"OMP_PROC_BIND": "false", "OMP_NUM_THREADS": count}


def options(**given):
    return {"additional_config": given}


def pair(prefill, decode, connector="MooncakeConnectorV2", **extra):
    """Both roles' sizes and connector settings, from (data, tensor) of each."""
    sides = {"prefill": prefill, "decode": decode}
    extra |= {side: {"dp_size": data, "tp_size": tensor} for side, (data, tensor) in sides.items()}
    return [
        {
            **({"data_parallel_size": data} if data > 1 else {}),
            "tensor_parallel_size": tensor,
            "kv_transfer_config": {
                "kv_connector": connector,
                "kv_role": role,
                "kv_connector_extra_config": extra,
            },
        }
        for role, (data, tensor) in (("kv_producer", prefill), ("kv_consumer", decode))
    ]


def qwen25_vl(*connector, **extra):
    both = BASE | limits(40000, 40000, None, 0.9) | {"served_model_name": ["qwen25vl"]}
    prefill, decode = pair((1, 1), (1, 1), *connector, **extra)
    return {
        "prefill": Recipe(both | prefill, threads(10), differences=("--enforce-eager",)),
        "decode": Recipe(both | decode, threads(10), differences=("--compilation-config",)),
    }


def v2_lite():
    both = EAGER | {"tensor_parallel_size": 1, "enable_expert_parallel": True} | options(afd={})
    plugin = ("--additional-config", "VLLM_PLUGINS")
    plugin += ("--max-num-batched-tokens", "--max-num-seqs")
    variables = {"VLLM_PLUGINS": "ascend,afd"}
    return {
        "decode": Recipe(both, variables, differences=(*plugin, "--worker-cls")),
        "ffn": Recipe(both, variables, differences=plugin),
    }


def qwen3():
    prefill, decode = pair((2, 8), (32, 1), use_ascend_direct=True)
    kernels = {"enable_npugraph_ex": True, "enable_static_kernel": True}
    shared = {"enable_flashcomm1": True, "ascend_compilation_config": kernels}
    balancing = {"window_size": 4000, "step_interval": 4200, "num_redundant_experts": 0}
    prefill |= (
        limits(36864, 16384, 16, 0.9) | EAGER | {"enable_chunked_prefill": True} | options(**shared)
    )
    # The recipe has enable_flashcomm1 here too, which does nothing with a tensor size of 1.
    decode |= limits(36864, 4096, 15, 0.9) | options(
        ascend_compilation_config=kernels,
        finegrained_tp_config={"lmhead_tensor_parallel_size": 8},
    )
    decode |= {"enable_eplb": True, "eplb_config": balancing | {"use_async": True}}
    host = SHELL | {"VLLM_USE_MODELSCOPE": "true"}
    variables = NPU | STEP | host
    return {
        "prefill": Recipe(
            QUANTISED | prefill, variables | {"HCCL_BUFFSIZE": 256}, (1, 2), (*host,)
        ),
        "decode": Recipe(
            QUANTISED | decode,
            variables | {"HCCL_BUFFSIZE": 1024},
            (2, 16),
            (*host, "--compilation-config"),
        ),
    }


def attention_and_ffn():
    plugin = {
        "enable_dbo": True,
        "ubatch_size": 2,
        "dbo_decode_token_threshold": 2,
        "dbo_prefill_token_threshold": 12,
    }
    both = (
        QUANTISED
        | plugin
        | GRAPH
        | options(afd={})
        | {
            "tensor_parallel_size": 1,
            "async_scheduling": True,
            "tokenizer_mode": "deepseek_v32",
            "reasoning_parser": "deepseek_v3",
        }
    )
    differences = (
        *(f"--{name.replace('_', '-')}" for name in plugin),
        *("--additional-config", "--compilation-config", "--enforce-eager"),
        "VLLM_PLUGINS",
    )
    variables = NPU | {"VLLM_PLUGINS": "ascend,afd"}
    return {
        "decode": Recipe(
            both
            | limits(18432, 28, 28, 0.93)
            | {"data_parallel_size": 64, "data_parallel_size_local": 16},
            variables | {"HCCL_BUFFSIZE": 512},
            (4, 16),
            (*differences, "--worker-cls", "--data-parallel-size-local"),
        ),
        "ffn": Recipe(
            both | limits(18432, 112, 112, 0.93) | {"data_parallel_size": 16},
            variables | {"HCCL_BUFFSIZE": 2048},
            (1, 16),
            (*differences, "--async-scheduling", "--reasoning-parser", "--tokenizer-mode"),
        ),
    }


RECIPES = {
    "deepseek-v3.2-64a16f": attention_and_ffn(),
    "deepseek-v2-lite-1a1f": v2_lite(),
    "qwen2.5-vl-1p1d": qwen25_vl(),
    "qwen2.5-vl-1p1d-d2h": qwen25_vl("MooncakeD2RHConnectorV1"),
    "qwen3-235b": qwen3(),
}


def _rendered(process, recipe):
    flags = services.settings([word for word in process.command if word != "-m"])
    if transfer := flags.get("--kv-transfer-config"):
        del transfer["kv_port"]
        transfer.pop("kv_connector_module_path", None)
        for port in ("d2rh_zmq_port", "d2rh_scheduler_ready_port"):
            transfer["kv_connector_extra_config"].pop(port, None)
    if "served_model_name" not in recipe.flags:
        flags.pop("--served-model-name", None)
    placement = PLACEMENT_FLAGS | PLACEMENT_VARIABLES
    found = flags | process.environment
    return {k: v for k, v in found.items() if k not in placement and not k.startswith("AIS_")}


@pytest.mark.parametrize("name", RECIPES)
def test_an_example_renders_its_recipe(name):
    path = services.EXAMPLES / f"{name}.yaml"
    document, page = services.manifest(path), (services.ROOT / "docs/recipes.md").read_text()
    verdict = services.judge(document["spec"])
    assert not verdict.errors
    assert len(path.read_text().splitlines()) <= 40
    assert path.name in page
    assert set(verdict.spec.engines()) == set(RECIPES[name])
    for role, recipe in RECIPES[name].items():
        wanted = {f"--{flag.replace('_', '-')}": value for flag, value in recipe.flags.items()}
        wanted |= {variable: str(value) for variable, value in recipe.variables.items()}
        pods = services.pods(verdict.spec, role)
        instances = document["spec"][role].get("replicas", 1)
        for pod in pods:
            processes = services.launched(pod)
            assert (instances * len(pods), len(processes)) == recipe.shape
            ours = _rendered(processes[-1], recipe)
            differing = {key for key in ours | wanted if ours.get(key) != wanted.get(key)}
            assert differing == set(recipe.differences), role
        assert [key for key in recipe.differences if f"`{key}`" not in page] == []


def test_the_kthena_guides_deployment_is_refused_until_its_connector_flags_go():
    spec = services.manifest(services.EXAMPLES / "refused/kthena-1p1d.yaml")["spec"]
    assert [error.rule for error in services.judge(spec).errors] == ["args-owned"] * 2
    for role in ("prefill", "decode"):
        spec[role]["args"].pop()
    assert services.judge(spec).accepted
