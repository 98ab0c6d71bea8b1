"""Real engines behind the operator and the router, against transformers."""

import base64
import contextlib
import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ascend_operator.plan import ports
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.supply import software
from tests.cluster.cluster import Cluster, label, manifest
from tests.support import models
from tests.support.marks import extended
from tests.support.oracle import Oracle

SMALL_STEPS = ["--max-num-batched-tokens=160", "--max-num-seqs=4"]
DBO = {"enabled": True, "decodeTokenThreshold": 2, "prefillTokenThreshold": 2}
EXACT = {"ignore_eos": True, "return_token_ids": True}
PREFILL, DECODE, FFN = (ports.BY_ROLE[role].http for role in ("prefill", "decode", "ffn"))


@pytest.fixture(scope="module")
def cluster():
    with Cluster.running("serving", Settings(nodes=("A2", "A2", "A3"))) as running:
        # One device to a pod spreads even a tiny model over several.
        spread = {"accelerator": "A2", "devicesPerNode": 1}
        on_hosts = {"accelerator": "A2", "devicesPerNode": 1, "hostNetwork": True}
        running.install(replicas=1, pools={"spread": spread, "on-hosts": on_hosts})
        running.provide_models(models.folder())
        yield running


@pytest.fixture(scope="module")
def oracle():
    with contextlib.closing(Oracle(software.engine().python)) as running:
        yield running


def spec_of(uri, **more):
    model = {"uri": uri, "dtype": "float32", "maxLength": 1024}
    return {"accelerator": "A2", "model": model, "decode": {"args": SMALL_STEPS}, **more}


@contextlib.contextmanager
def serving(cluster, name, spec):
    cluster.apply(manifest(name, spec))
    try:
        cluster.settle(name, 500, may_fail=False)
        with cluster.url(name) as url:
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    finally:
        cluster.delete(name)


def assert_tokens_equal_transformers(client, name, oracle, folder, tolerance):
    prompts = [
        [(seed * 37 + 11 * i) % 500 + 3 for i in range(n)] for seed, n in enumerate((5, 23, 300))
    ]
    answers = [oracle.answer(folder, prompt, 10).decided(tolerance) for prompt in prompts]
    assert sum(len(answer.tokens) for answer in answers) >= 15

    def ask(answer):
        return client.completions.create(
            model=name,
            prompt=answer.prompt,
            max_tokens=len(answer.tokens),
            temperature=0,
            logprobs=0,
            extra_body=EXACT,
        ).choices[0]

    with ThreadPoolExecutor(3) as pool:
        for answer, choice in zip(answers, pool.map(ask, answers), strict=True):
            assert choice.token_ids == answer.tokens
            assert choice.logprobs.token_logprobs == pytest.approx(answer.logprobs, abs=tolerance)
    return answers


def total(metrics, name, *labels):
    return sum(
        n
        for key, n in metrics.items()
        if key.startswith(name + "{") and all(x in key for x in labels)
    )


def assert_prompts_came_by_transfer(cluster, name, count=None):
    metrics = cluster.metrics(cluster.role(name, "decode")[0], DECODE)
    transferred = total(metrics, "vllm:prompt_tokens_by_source_total", "external_kv_transfer")
    assert total(metrics, "vllm:prompt_tokens_by_source_total", "local_compute") == 0
    assert transferred == count if count else transferred > 0


def assert_ffn_computed_every_layer(cluster, name, answers, layers):
    ffn = cluster.metrics(cluster.role(name, "ffn")[0], FFN)
    attention = cluster.metrics(cluster.role(name, "decode")[0], ports.AFD_METRICS)
    split, whole = (total(ffn, "ais_afd_steps_total", f'split="{x}"') for x in ("true", "false"))
    assert total(ffn, "ais_afd_tokens_total") == sum(len(answer.tokens) for answer in answers)
    assert total(ffn, "ais_afd_layer_calls_total") == layers * (whole + 2 * split)
    for metrics, own, other in ((ffn, "ffn", "attention"), (attention, "attention", "ffn")):
        assert total(metrics, "ais_afd_weight_bytes", f'of="{own}"') > 0
        assert total(metrics, "ais_afd_weight_bytes", f'of="{other}"') == 0
    return split


def separated(uri, mode, dbo):
    decode = {"args": SMALL_STEPS, **({"dbo": DBO} if dbo else {})}
    return spec_of(
        uri, prefill={"args": SMALL_STEPS}, decode=decode, ffn={}, kvTransfer={"mode": mode}
    )


@pytest.mark.parametrize(
    ("mode", "dbo"), [pytest.param("D2D", False, marks=extended), ("D2H", True)]
)
def test_smollm2_from_the_hub(cluster, oracle, mode, dbo):
    name, folder = f"smol-{mode.lower()}", models.folder() / "smol"
    with serving(cluster, name, separated(f"hf://{models.SMOL}", mode, dbo)) as client:
        answers = assert_tokens_equal_transformers(client, name, oracle, folder, 1e-4)
        assert_prompts_came_by_transfer(cluster, name, sum(len(a.prompt) for a in answers))
        assert (assert_ffn_computed_every_layer(cluster, name, answers, layers=30) > 0) == dbo
        assert_openai_client_works(client, name, oracle, folder)
        assert_only_inference_reaches_the_engines(client, name)
        (pod,) = cluster.role(name, "ffn")
        assert f"--revision={folder.resolve().name}" in pod["spec"]["containers"][0]["args"]


def assert_openai_client_works(client, name, oracle, folder):
    assert [model.id for model in client.models.list()] == [name]
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    chat = {"model": name, "messages": messages, "max_tokens": 7, "temperature": 0}
    whole = client.chat.completions.create(**chat, extra_body=EXACT).choices[0]
    assert whole.token_ids == oracle.answer(folder, messages, 7).tokens
    assert "Paris" in whole.message.content
    pieces = [
        c.choices[0].delta.content for c in client.chat.completions.create(**chat, stream=True)
    ]
    assert "".join(filter(None, pieces)) == whole.message.content
    assert len(pieces) > 2
    sampled = client.completions.create(
        model=name, prompt="Once upon", max_tokens=3, top_p=0.9, stream=True
    )
    assert "".join(chunk.choices[0].text for chunk in sampled)
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="another", prompt="x")


def assert_only_inference_reaches_the_engines(client, name):
    ask = {"model": name, "prompt": "The sky is", "max_tokens": 3, "temperature": 0}
    forged = {
        "kv_transfer_params": {
            "do_remote_prefill": True,
            "remote_host": "127.0.0.1",
            "remote_port": 1,
        }
    }
    with pytest.raises(openai.BadRequestError, match="kv_transfer_params"):
        client.completions.create(**ask, extra_body=forged)
    for route in ("metrics", "load", "version"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            urllib.request.urlopen(str(client.base_url).replace("v1/", route))


@pytest.mark.parametrize(
    ("mode", "dbo"), [("D2D", True), pytest.param("D2H", False, marks=extended)]
)
def test_deepseek_v2_from_a_claim(cluster, oracle, mode, dbo):
    name = f"deepseek-{mode.lower()}"
    with serving(cluster, name, separated("pvc://models/deepseek-v2", mode, dbo)) as client:
        answers = assert_tokens_equal_transformers(
            client, name, oracle, models.folder() / "deepseek-v2", 2e-2
        )
        assert_prompts_came_by_transfer(cluster, name, sum(len(a.prompt) for a in answers))
        assert (assert_ffn_computed_every_layer(cluster, name, answers, layers=3) > 0) == dbo


@pytest.mark.parametrize(("mode", "runner"), [("D2D", "V1"), ("D2H", "V2")])
def test_image_chat(cluster, oracle, mode, runner):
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
        "podTemplate": {"spec": pod},
    }
    spec = spec_of(
        f"hostpath://{folder}",
        prefill=role,
        decode=role,
        kvTransfer={"mode": mode},
        runtime={"modelRunner": runner},
    )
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
        assert_prompts_came_by_transfer(cluster, name)
        with cluster.sandbox.forward(
            cluster.role(name, "prefill")[0]["status"]["podIP"], PREFILL
        ) as port:
            single_engine = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none")
            assert [ask(single_engine, url) for url in urls] == answers


def test_data_parallel_ranks_on_two_nodes_are_all_used(cluster, oracle):
    decode = {"parallelism": {"data": 2, "expert": True}, "args": SMALL_STEPS}
    spec = spec_of(
        "pvc://models/qwen3-moe", decode=decode, pool="on-hosts", runtime={"modelRunner": "V2"}
    )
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
def test_one_rank_across_two_pods(cluster, oracle, kind):
    decode = {"parallelism": {kind: 2}, "args": SMALL_STEPS}
    with serving(
        cluster, kind, spec_of("pvc://models/llama", decode=decode, pool="spread")
    ) as client:
        assert_tokens_equal_transformers(client, kind, oracle, models.folder() / "llama", 1e-4)
        assert [label(pod, "member") for pod in cluster.role(kind, "decode")] == ["0", "1"]


def test_a3_manifest_runs_unchanged_and_substitutions_are_events(cluster, oracle):
    text = "$(HOSTNAME) $$ `id`; 'x'"
    decode = {
        "parallelism": {"data": 2, "expert": True},
        "args": SMALL_STEPS,
        "env": [{"name": "NOTE", "value": text}],
    }
    spec = spec_of("pvc://models/qwen3-moe", accelerator="A3", decode=decode)
    spec["model"]["servedName"] = text
    with serving(cluster, "on-a3", spec) as client:
        assert_tokens_equal_transformers(client, text, oracle, models.folder() / "qwen3-moe", 1e-4)
        (pod,) = cluster.role("on-a3", "decode")
        assert pod["spec"]["nodeName"] == "a3-0"
        assert cluster.processes("ascend_runtime.launch", pod)[0].environ()["NOTE"] == text
        events = cluster.get(
            "events",
            f"--field-selector=reason=EmulatedNPU,involvedObject.uid={pod['metadata']['uid']}",
        )
        notices = json.dumps([event["message"] for event in events])
        for substitution in ("replaced by eager", "replaced by all-gather", "binding is skipped"):
            assert substitution in notices
