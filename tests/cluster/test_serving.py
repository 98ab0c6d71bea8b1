"""Real engines behind the operator and the router, against transformers."""

import base64
from pathlib import Path

import openai
import pytest

from ascend_runtime import pins
from ascend_sandbox.cluster.layout import Settings
from tests.cluster import miniature, served
from tests.cluster.cluster import Cluster, label
from tests.cluster.served import (
    DECODE,
    EXACT,
    PREFILL,
    assert_tokens_equal_transformers,
    serving,
    total,
)
from tests.support import models
from tests.support.marks import extended
from tests.support.router_requests import check_no_request_harms_another

SMALL_STEPS = ["--max-num-batched-tokens=160", "--max-num-seqs=4"]
STOCK = f"registry.example/vllm-ascend:v{pins.VLLM_ASCEND}"
DBO = {"enabled": True, "decodeTokenThreshold": 2, "prefillTokenThreshold": 2}


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("serving", Settings(nodes=("A2", "A2", "A3", "A3"))) as running:
        # One device to a pod spreads even a tiny model over several.
        spread = {"accelerator": "A2", "devicesPerNode": 1}
        on_hosts = {"accelerator": "A2", "devicesPerNode": 1, "hostNetwork": True}
        pools = {"spread": spread, "on-hosts": on_hosts}
        running.install(replicas=1, pools=pools | {"a3-on-hosts": on_hosts | {"accelerator": "A3"}})
        running.provide_models(models.folder())
        yield running


def spec_of(uri, **more):
    model = {"uri": uri, "dtype": "float32", "maxLength": 1024}
    return {"accelerator": "A2", "model": model, "decode": {"args": SMALL_STEPS}, **more}


def separated(uri, mode, dbo):
    decode = {"args": SMALL_STEPS, **({"dbo": DBO} if dbo else {})}
    return spec_of(
        uri, prefill={"args": SMALL_STEPS}, decode=decode, ffn={}, kvTransfer={"mode": mode}
    )


@extended  # CI asserts the same of the demo's service, in test_installed.py.
@pytest.mark.parametrize(("mode", "dbo"), [("D2D", False), ("D2H", True)])
def test_smollm2_from_the_hub(cluster, oracle, mode, dbo):
    name = f"smol-{mode.lower()}"
    with serving(cluster, name, separated(f"hf://{models.SMOL}", mode, dbo)) as client:
        served.assert_smollm2_serves(cluster, client, name, oracle, dbo=dbo, graphs=False)


@extended  # CI has sparse MLA in both roles below, and dense MLA in tests/engine.
@pytest.mark.parametrize(("mode", "dbo"), [("D2D", True), ("D2H", False)])
def test_deepseek_v2_from_a_claim(cluster, oracle, mode, dbo):
    name, folder = f"deepseek-{mode.lower()}", models.folder() / "deepseek-v2"
    with serving(cluster, name, separated("pvc://models/deepseek-v2", mode, dbo)) as client:
        served.assert_three_roles_share_the_work(
            cluster, client, name, oracle, folder, 2e-2, layers=3, dbo=dbo, graphs=False
        )


@pytest.mark.parametrize(
    ("mode", "graph_mode"),
    [pytest.param("D2D", "FullDecodeOnly", marks=extended), ("D2H", "Eager")],
)
def test_image_chat(cluster, oracle, mode, graph_mode):
    name, folder, images = (
        f"images-{mode.lower()}",
        models.folder() / "qwen2.5-vl",
        models.folder() / "images",
    )
    pod = {
        "containers": [
            {"name": "engine", "volumeMounts": [{"name": "images", "mountPath": "/images"}]}
        ],
        "volumes": [{"name": "images", "hostPath": {"path": str(images)}}],
    }
    role = {
        "args": ["--max-num-seqs=4", "--allowed-local-media-path=/images", "--skip-mm-profiling"],
        "graphMode": "Eager",
        "podTemplate": {"spec": pod},
    }
    spec = spec_of(
        f"hostpath://{folder}",
        prefill=role,
        decode=role | {"graphMode": graph_mode},
        kvTransfer={"mode": mode},
    )
    # The router's own pod serves the images, on loopback.
    store = pod["containers"][0] | {
        "name": "store",
        "image": f"ascend-operator:{pins.VERSION}",
        "command": ["python3", "-m", "http.server", "8080", "--bind=127.0.0.1", "-d", "/images"],
    }
    spec["router"] = {"podTemplate": {"spec": pod | {"containers": [store]}}}
    spec["model"]["mediaHosts"] = ["127.0.0.1:8080"]
    inline = "data:image/png;base64," + base64.b64encode((images / "red.png").read_bytes()).decode()
    question = {"type": "text", "text": "What colour is the circle?"}

    def ask(client, url):
        content = [{"type": "image_url", "image_url": {"url": url}}, question]
        messages = [{"role": "user", "content": content}]
        reply = client.chat.completions.create(
            model=name, messages=messages, max_tokens=8, temperature=0, extra_body=EXACT
        )
        return reply.choices[0].token_ids

    def expected(colour):
        content = [{"type": "image", "path": str(images / f"{colour}.png")}, question]
        return oracle.answer(folder, [{"role": "user", "content": content}], 8).tokens

    with serving(cluster, name, spec) as client:
        urls = (inline, "file:///images/blue.png")
        answers = [ask(client, url) for url in urls]
        assert answers == [expected("red"), expected("blue")]
        assert answers[0] != answers[1]
        assert ask(client, "http://127.0.0.1:8080/blue.png") == answers[1]
        with pytest.raises(openai.BadRequestError, match="mediaHosts"):
            ask(client, "http://localhost:8080/blue.png")
        received, computed = served.prompt_tokens(cluster, name)
        assert received > 0 and computed == 0
        (prefill,) = cluster.role(name, "prefill")
        with served.engine_client(cluster, prefill, PREFILL) as single_engine:
            assert [ask(single_engine, url) for url in urls] == answers
            with pytest.raises(openai.APIStatusError, match="allowed domains"):
                ask(single_engine, f"http://127.0.0.1:{PREFILL}/health")


@extended  # GLM-5.2 in miniature has such ranks too.
def test_data_parallel_ranks_on_two_nodes_are_all_used(cluster, oracle):
    decode = {"parallelism": {"data": 2, "expert": True}, "args": SMALL_STEPS}
    spec = spec_of("pvc://models/qwen3-moe", decode=decode, pool="on-hosts")
    with serving(cluster, "data", spec) as client:
        assert_tokens_equal_transformers(
            client, "data", oracle, models.folder() / "qwen3-moe", 1e-4
        )
        pods = cluster.role("data", "decode")
        assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
        assert all(
            total(cluster.metrics(pod, DECODE), "vllm:generation_tokens_total") for pod in pods
        )


@pytest.mark.parametrize("kind", [pytest.param("tensor", marks=extended), "pipeline"])
def test_one_rank_across_two_pods_of_a_stock_image(cluster, oracle, kind):
    text = "$(HOSTNAME) $$ `id`; 'x'"
    decode = {
        "parallelism": {kind: 2},
        "args": SMALL_STEPS,
        "graphMode": "Eager",
        "env": [{"name": "NOTE", "value": text}],
    }
    spec = spec_of("pvc://models/llama", decode=decode, pool="spread", runtime={"image": STOCK})
    spec["model"]["servedName"] = text
    with serving(cluster, kind, spec) as client:
        assert_tokens_equal_transformers(client, text, oracle, models.folder() / "llama", 1e-4)
        pod, _ = pods = cluster.role(kind, "decode")
        assert [label(pod, "member") for pod in pods] == ["0", "1"]
        log = cluster.kubectl("logs", pod["metadata"]["name"], "-c", "engine")
        assert "Preflight passed" in log
        served.assert_engines_ask_for_their_key(cluster, kind)
        launcher, *_ = cluster.processes("/opt/ais-launcher", pod)
        assert launcher.environ()["NOTE"] == text
        in_container = Path(f"/proc/{launcher.pid}/root/opt")
        assert not (in_container / "ascend-inference/ascend_runtime").exists()
        assert (in_container / "ais-launcher/ascend_runtime").exists()
        events = cluster.get(
            "events",
            f"--field-selector=reason=EmulatedNPU,involvedObject.uid={pod['metadata']['uid']}",
        )
        assert any("binding is skipped" in event["message"] for event in events)


def assert_prefill_and_every_decode_rank_serve(cluster, client, name, oracle, checkpoint):
    """Return the sum of decode's metrics, each of whose ranks must have a pod of its own."""
    model = client.models.list().data[0].id
    completions = served.assert_tokens_agree_with_quantised_transformers(
        client, model, oracle, models.folder() / checkpoint
    )
    pods = cluster.role(name, "decode")
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    ranks = [cluster.metrics(pod, DECODE) for pod in pods]
    assert all(total(rank, "vllm:generation_tokens_total") for rank in ranks)
    decode = ranks[0] | ranks[1]  # Every sample is labelled with its rank.
    sources = "vllm:prompt_tokens_by_source_total"
    assert total(decode, sources, "local_compute") == 0
    prompts = sum(len(prompt) for prompt, _, _ in completions)
    assert total(decode, sources, "external_kv_transfer") == prompts
    return decode


def test_glm_with_prefill_in_miniature(cluster, oracle):
    """With fewer workers than in test_family_glm.py, and with decode's ranks on two nodes."""
    name, checkpoint = "glm", "glm-5.2-w8a8"
    spec = miniature.spec_of(
        "glm-5.2-1p1d",
        checkpoint,
        prefill={"tensor": 2, "expert": True},
        decode={"data": 2, "expert": True},
    )
    spec["pool"] = "a3-on-hosts"
    with serving(cluster, name, spec) as client:
        decode = assert_prefill_and_every_decode_rank_serve(
            cluster, client, name, oracle, checkpoint
        )
        assert total(decode, "vllm:spec_decode_num_accepted_tokens_total") > 0
        for pod in cluster.role(name, "decode"):
            log = cluster.kubectl("logs", pod["metadata"]["name"], "-c", "engine")
            assert "ACL graph replay is active" in log
        model = client.models.list().data[0].id
        check_no_request_harms_another(str(client.base_url).removesuffix("/v1/"), model)
        assert [each["restarts"] for each in cluster.instances(name).values()] == [0, 0]


def test_deepseek_64a16f_in_miniature(cluster, oracle):
    name, checkpoint = "deepseek-64a16f", "deepseek-v3.2-w8a8"
    spec = miniature.spec_of("deepseek-v3.2-64a16f", checkpoint)
    with serving(cluster, name, spec) as client:
        served.assert_tokens_agree_with_quantised_transformers(
            client, name, oracle, models.folder() / checkpoint
        )
        attention, ffn = served.afd_metrics(cluster, name)
        served.assert_each_side_holds_only_its_weights(attention, ffn)
        assert total(ffn, "ais_afd_steps_total", 'split="true"') > 0


@extended
def test_qwen3_235b_in_miniature(cluster, oracle):
    name, checkpoint = "qwen3-235b", "qwen3-moe-w8a8"
    spec = miniature.spec_of(name, checkpoint) | {"pool": "a3-on-hosts"}
    with serving(cluster, name, spec) as client:
        assert_prefill_and_every_decode_rank_serve(cluster, client, name, oracle, checkpoint)
        log = cluster.aisctl("logs", name, "decode").stdout
        assert "Ascend async EPLB cycle committed" in log
        # These answers come from the experts where they now are.
        served.assert_tokens_agree_with_quantised_transformers(
            client, name, oracle, models.folder() / checkpoint
        )
