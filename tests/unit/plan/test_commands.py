"""What the operator adds to an engine's command, and to the router's pod."""

import json

import pytest

from ascend_operator.api.site import Site
from ascend_operator.api.spec import Router, Spec
from ascend_operator.plan import command, layout
from ascend_operator.plan.resolved import ResolvedService
from ascend_operator.render import engine_pod, router
from ascend_operator.render.merge import merge
from ascend_runtime import contract, pins
from tests.unit.admission.builders import judge
from tests.unit.plan import services

QUANTISED_MLA = {
    "accelerator": "A2",
    "model": {"uri": "pvc://models/DeepSeek-R1-W8A8", "quantization": "ascend"},
    "prefill": {},
    "decode": {"args": ["--max-num-batched-tokens=256"]},
}


def flags(role, patch=None):
    raw = merge(QUANTISED_MLA, patch or {})
    service = ResolvedService.of("chat", Spec.model_validate(raw), Site(), services.facts_for(raw))
    (member,) = layout.members(service.spec, role, service.pool)
    return services.settings(command.engine_command(service, member))


def decode_options(**options):
    words = ["--max-num-batched-tokens=256", f"--additional-config={json.dumps(options)}"]
    return {"decode": {"args": words}}


def test_decode_keeps_the_weights_that_a_preempted_request_needs():
    assert flags("decode", decode_options(enable_cpu_binding=False))["--additional-config"] == {
        "enable_cpu_binding": False,
        "mlapo_keep_prefill_weights": True,
    }
    assert "--additional-config" not in flags("prefill")


@pytest.mark.parametrize(
    "patch",
    [
        {"prefill": None},
        {"model": {"uri": "pvc://models/Qwen3-8B"}},
        {"decode": {"args": ["--max-num-batched-tokens=1025"]}},
        decode_options(enable_mlapo=False),
        decode_options(recompute_scheduler_enable=True),
        decode_options(mlapo_keep_prefill_weights=False),
    ],
)
def test_no_device_memory_is_spent_on_them_otherwise(patch):
    options = flags("decode", patch).get("--additional-config", {})
    assert not options.get("mlapo_keep_prefill_weights")


@pytest.mark.parametrize(
    ("decode", "binds"),
    [
        ({"parallelism": {"tensor": 8}}, False),
        ({"parallelism": {"tensor": 16}}, None),
        (decode_options(enable_cpu_binding=True)["decode"], True),
    ],
)
def test_a_pod_that_shares_an_a3_node_pins_no_cores_unless_asked(decode, binds):
    found = flags("decode", {"accelerator": "A3", "decode": decode})
    assert found.get("--additional-config", {}).get("enable_cpu_binding") is binds


def test_the_ffn_has_room_for_every_draft_token_of_its_peers():
    words = ["--max-num-seqs=8", '--speculative-config={"method":"mtp","num_speculative_tokens":3}']
    patch = {"decode": {"args": words, "parallelism": {"data": 2}}, "ffn": {}}
    assert flags("ffn", patch)["--max-num-seqs"] == 2 * 8 * (1 + 3)


def test_each_role_has_its_own_length_and_the_ffn_has_decodes():
    patch = {"model": {"maxLength": 4096}, "prefill": {"maxLength": 1024}, "ffn": {}}
    lengths = [flags(role, patch)["--max-model-len"] for role in ("prefill", "decode", "ffn")]
    assert lengths == [1024, 4096, 4096]
    assert flags("ffn", merge(patch, {"decode": {"maxLength": 2048}}))["--max-model-len"] == 2048


def test_an_ffn_rank_compiles_nothing_when_decode_replays_graphs():
    patch = {"decode": {"graphMode": "FullDecodeOnly", "args": ["--max-num-seqs=8"]}, "ffn": {}}
    decode, ffn = flags("decode", patch), flags("ffn", patch)
    assert decode["--compilation-config"] == {"cudagraph_mode": "FULL_DECODE_ONLY"}
    assert "--enforce-eager" not in decode
    assert ffn["--enforce-eager"]
    assert "--compilation-config" not in ffn


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_every_role_loads_the_adapters(role):
    adapters = [
        {"name": "sql=v2, new", "uri": "pvc://models/lora/sql"},
        {"name": "chat", "uri": "hf://org/chat-lora"},
    ]
    patch = {"model": {"adapters": adapters}}
    found = flags(role, patch)
    assert (found["--enable-lora"], found["--max-loras"]) == (True, 2)
    assert list(map(json.loads, found["--lora-modules"])) == [
        {"name": "chat", "path": "/models/cache/hf/org/chat-lora/main"},
        {"name": "sql=v2, new", "path": "/models/ais-adapter-1/lora/sql"},
    ]
    (pod,) = services.pods(Spec.model_validate(merge(QUANTISED_MLA, patch)), role)
    mounts = {m["mountPath"]: m["name"] for m in services.container_of(pod)["volumeMounts"]}
    assert mounts["/models/ais-adapter-1"] == mounts["/models/main"]


def test_the_router_gets_the_limits_that_are_set_and_its_keys_as_a_file():
    settings = {"limits": {"queueSeconds": 30}, "apiKeySecret": {"name": "keys", "key": "all"}}
    *_, deployment = router.objects("chat", Router.model_validate(settings), 300, Site(), "a2")
    pod_spec = deployment["spec"]["template"]["spec"]
    (container,), (volume, _) = pod_spec["containers"], pod_spec["volumes"]
    assert {"--drain-seconds=300", "--queue-seconds=30"} <= {*container["args"]}
    (mount, _), (item,) = container["volumeMounts"], volume["secret"]["items"]
    assert (volume["secret"]["secretName"], item["key"]) == ("keys", "all")
    file = {"name": contract.API_KEY_FILE, "value": f"{mount['mountPath']}/{item['path']}"}
    assert file in container["env"]


@pytest.mark.parametrize(
    ("resources", "memory"),
    [
        ({}, "4608Mi"),
        ({"limits": {"memory": "1Gi"}}, "1Gi"),
        ({"requests": {"memory": "9Gi"}}, "9Gi"),
    ],
)
def test_a_router_has_the_limits_that_a_quota_demands(resources, memory):
    template = {"spec": {"containers": [{"name": "router", "resources": resources}]}}
    *_, deployment = router.objects("chat", Router(pod_template=template), 300, Site(), "a2")
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    assert container["resources"]["limits"] == {"cpu": "2", "memory": memory}


@pytest.mark.parametrize(
    ("given", "expected"), [([], "837"), ([{"name": "HCCL_BUFFSIZE", "value": "2048"}], "2048")]
)
def test_the_ffn_gets_the_buffer_that_mc2_needs_unless_one_is_given(given, expected):
    raw = services.manifest(services.EXAMPLES / "deepseek-v3.2-64a16f.yaml")["spec"]
    raw["ffn"]["env"] = given
    service = ResolvedService.of("chat", Spec.model_validate(raw), Site(), services.facts_for(raw))
    members = layout.members(service.spec, "ffn", service.pool)
    variables = services.container_of(engine_pod.template(service, members[0], members))["env"]
    assert [v["value"] for v in variables if v["name"] == "HCCL_BUFFSIZE"] == [expected]


@pytest.mark.parametrize(
    ("flags", "worker"),
    [("--spec-method=mtp, --spec-tokens=1", contract.SAMPLER_WORKER), ("", None)],
)
def test_a_hybrid_model_gets_our_worker_if_it_drafts(flags, worker):
    shape = {"linear_layers": 1, "prediction_layers": 1}
    service = judge(f"decode: {{args: [{flags}]}}", shape=shape).service
    (member,) = layout.members(service.spec, "decode", service.pool)
    words = dict(word.partition("=")[::2] for word in command.engine_command(service, member))
    assert words.get("--worker-cls") == worker


@pytest.mark.parametrize(
    ("release", "worker"), [(pins.VLLM_ASCEND, contract.SAMPLER_WORKER), ("0.30.0rc2", None)]
)
def test_whisper_gets_our_worker_where_the_engine_would_transcribe_wrongly(release, worker):
    service = judge(f"runtime: {{release: {release}}}", shape={"model_type": "whisper"}).service
    (member,) = layout.members(service.spec, "decode", service.pool)
    words = dict(word.partition("=")[::2] for word in command.engine_command(service, member))
    assert words.get("--worker-cls") == worker
