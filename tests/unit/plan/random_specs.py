"""Seeded specs that know nothing of the rules, so that admission alone decides which pass."""

import itertools
import json
import random
import re

import yaml

from ascend_operator.admission import topics
from ascend_operator.api.spec import Spec
from ascend_operator.plan.resolved import ResolvedService
from tests.support.shapes import SHAPES
from tests.unit.plan import services

# Drafts serve nothing alone, and MiniMax-M3 is checked only as its example has it.
MODELS = [name for name in SHAPES if "eagle" not in name and "MiniMax" not in name]
_OPTIONS = (
    {"enable_balance_scheduling": True},
    {"enable_cpu_binding": False},
    {"enable_dsa_cp": True},
    {"enable_flashcomm1": True},
    {"enable_fused_mc2": 1},
    {"enable_kv_nz": True},
    {"enable_kvpp": True},
    {"enable_shared_expert_dp": True},
    {"mix_placement": True},
    {"mlapo_keep_prefill_weights": True},
    {"multistream_overlap_shared_expert": True},
    {"recompute_scheduler_enable": True},
    {"weight_nz_mode": 2},
    {"ascend_compilation_config": {"enable_static_kernel": True}},
    {"eplb_config": {"dynamic_eplb": True}},
    {"finegrained_tp_config": {"lmhead_tensor_parallel_size": 2}},
    {"finegrained_tp_config": {"embedding_tensor_parallel_size": 4}},
    {"finegrained_tp_config": {"mlp_tensor_parallel_size": 2}},
    {"finegrained_tp_config": {"oproj_tensor_parallel_size": 2}},
    {"mc2_comm_alg": "hierarchy"},
    {"mc2_comm_alg": "fullmesh_v2"},
    {"scheduler_config": {"dyntra_lb_config": {"enabled": True}}},
    {"scheduler_config": {"short_request_first_config": {"enabled": True}}},
    {"scheduler_config": {"profiling_chunk_config": {"enabled": True}}},
)
_VALUES = {
    "--block-size": (16, 64, 128, 128, 256),
    "--cp-kv-cache-interleave-size": (128,),
    "--gpu-memory-utilization": (0.5, 0.9, 0.95),
    "--long-prefill-token-threshold": (512, 16384),
    "--max-num-batched-tokens": (8, 256, 4096, "8k", "16K"),
    "--max-num-seqs": (1, 8, 48, 512, 4096),
    "--optimization-level": (0, 1, 3),
    "--scheduling-policy": ("fcfs", "priority"),
    "--seed": (0, 1024),
}
_SWITCHES = (
    "--async-scheduling",
    "--no-async-scheduling",
    "--enable-eplb",
    "--enable-lora",
    "--no-enable-chunked-prefill",
    "--no-enable-prefix-caching",
    "--enable-prefix-caching",
)


def _spelled(chance, flag, value):
    flag = chance.choice((flag, "--" + flag[2:].replace("-", "_")))
    return chance.choice(([f"{flag}={value}"], [flag, str(value)]))


def _arguments(chance, shared):
    words = [flag for flag in _SWITCHES if chance.random() < 0.07]
    for flag, values in _VALUES.items():
        if chance.random() < 0.13:
            words += _spelled(chance, flag, chance.choice(values))
    if chance.random() < 0.4:
        options = {
            k: v
            for option in chance.sample(_OPTIONS, chance.randint(1, 2))
            for k, v in option.items()
        }
        if chance.random() < 0.5:
            words += _spelled(chance, "--additional-config", json.dumps(options))
        else:
            words += [f"--additional-config.{k}={json.dumps(v)}" for k, v in options.items()]
    return [*words, *shared]


def _layout(chance):
    def rarely(*sizes):
        return chance.choice(sizes) if chance.random() < 0.12 else 1

    return {
        "data": chance.choice((1, 1, 1, 2, 2, 3, 4, 8, 16, 32)),
        "tensor": chance.choice((1, 1, 2, 2, 4, 4, 7, 8, 8, 16, 32)),
        "pipeline": rarely(2, 3, 4),
        "prefillContext": rarely(2, 4),
        "decodeContext": rarely(2, 4, 8),
        "expert": chance.random() < 0.6,
    }


def _role(chance, shared):
    role = {"parallelism": _layout(chance), "args": _arguments(chance, shared)}
    if chance.random() < 0.3:
        role["graphMode"] = chance.choice(("Eager", "FullDecodeOnly"))
    if chance.random() < 0.3:
        role["replicas"] = chance.randint(1, 2)
    if "dynamic_eplb" in str(role["args"]) and chance.random() < 0.8:
        role["env"] = [{"name": "DYNAMIC_EPLB", "value": "true"}]
    return role


def spec(chance, accelerator=None):
    accelerator = accelerator or chance.choice(("A2", "A2", "A3", "A3", "A5", "310P"))
    model = chance.choice(MODELS)
    shared = []
    if chance.random() < 0.2:
        method, tokens = chance.choice(("mtp", "deepseek_mtp", "ngram")), chance.choice((1, 1, 3))
        shared = ["-sc", json.dumps({"method": method, "num_speculative_tokens": tokens})]
    if chance.random() < 0.1:
        shared.append(f"--kv-cache-dtype={chance.choice(('fp8', 'int8', 'bfloat16'))}")
    found = {
        "accelerator": accelerator,
        "model": {"uri": f"pvc://models/{model}", "trustRemoteCode": chance.random() < 0.5},
        "decode": _role(chance, shared),
    }
    if chance.random() < 0.8:
        found["model"]["maxLength"] = chance.choice((1024, 8192, 32768, 131072))
    if chance.random() < 0.2:
        found["model"]["dtype"] = chance.choice(("bfloat16", "float16", "float32"))
    if "A8" in model or chance.random() < 0.03:
        found["model"]["quantization"] = "ascend"
    pools = [name for name, pool in services.SITE.pools.items() if pool.accelerator == accelerator]
    if pools and chance.random() < 0.4:
        found["pool"] = chance.choice(pools)
    if chance.random() < 0.7:
        found["prefill"] = _role(chance, shared)
        found["kvTransfer"] = chance.choice(
            (
                {},
                {"mode": "D2H"},
                {"connector": "MooncakeConnectorV2"},
                {"connector": "MooncakeHybridConnector"},
            )
        )
    if chance.random() < 0.5:
        found["ffn"] = {
            "connector": chance.choice(("P2P", "P2P", "CAMP2P")),
            "parallelism": {"data": chance.choice((1, 2, 4, 16)), "expert": chance.random() < 0.7},
        }
        found["decode"]["dbo"] = {"enabled": chance.random() < 0.5}
    if chance.random() < 0.3:
        found["runtime"] = chance.choice(
            ({"modelRunner": "V1"}, {"modelRunner": "V2"}, {"sampler": "AscendC"})
        )
    return found


def with_fix(spec, fix):
    """Does what a fix that names a layout says, as a person would. None for any other fix."""
    steps = re.match(r"Set (.*), the nearest layout", fix)
    if steps is None:
        return None
    changed = json.loads(json.dumps(spec))
    for step in steps[1].split(" and "):
        field, _, value = step.partition(" to ")
        _, role, key = field.split(".")
        changed[role][key] = yaml.safe_load(value)
    return changed


def _needs_more_than_a_layout(drawn):
    """Spares the search for a fix that would not be enough."""
    service = ResolvedService.of(
        "test", Spec.model_validate(drawn), services.SITE, services.facts_for(drawn)
    )
    errors = (found for found in topics.check_all(service) if found.severity == "error")
    return not all(topics.BY_ID[error.rule].about_layout for error in errors)


def accepted(seed, count, accelerator=None, release=None):
    """Those that admission takes as drawn, or once its layout fix is applied."""
    chance = random.Random(seed)

    def passing():
        while True:
            drawn = spec(chance, accelerator)
            if release:
                drawn["runtime"] = {**drawn.get("runtime", {}), "release": release}
            if _needs_more_than_a_layout(drawn):
                continue
            errors = services.judge(drawn).errors
            if errors and (fixed := with_fix(drawn, errors[0].fix)):
                drawn, errors = fixed, services.judge(fixed).errors
            if not errors:
                yield drawn

    return list(itertools.islice(passing(), count))
