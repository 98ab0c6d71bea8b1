"""The makers' own clients against real engines: three dialects, tools, adapters and embeddings.

They reach each service by itself, and then both through a gateway.
"""

import contextlib
import json
import math
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import anthropic
import openai
import pytest

from ascend_operator.api.base import GATEWAY_LABEL
from ascend_runtime.router.protocol.inference import CHAT, COMPLETIONS
from ascend_runtime.router.protocol.requests import inference_of
from ascend_runtime.router.streams.continuation import Continuation
from ascend_runtime.router.streams.plain_text import PlainText
from ascend_sandbox.cluster.layout import Settings
from ascend_sandbox.sandbox import bundled
from ascend_sandbox.supply import models as hub
from ascend_sandbox.supply import software
from tests.cluster.cluster import Cluster, manifest, uids, until
from tests.cluster.gateways import Gateway, tenant
from tests.cluster.served import DECODE, EXACT, engine_client
from tests.support import models, prometheus, scraping, traefik
from tests.support.marks import extended
from tests.support.router_clients import DIALECTS, Clients

ROLE = {
    "graphMode": "Eager",
    "args": [
        "--max-num-batched-tokens=256",
        "--max-num-seqs=4",
        "--enable-prompt-tokens-details",
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
    ],
}
MODEL = {"uri": "pvc://models/chat", "dtype": "float32", "maxLength": 512}
ADAPTERS = [{"name": name, "uri": f"pvc://models/{name}"} for name in ("sql", "poems")]
KEY, GATEWAY = "of-the-service", {"namespace": "platform", "name": "llm"}
SERVICES = {
    "chat": {
        "accelerator": "A2",
        "model": MODEL | {"adapters": ADAPTERS},
        "prefill": ROLE,
        "decode": ROLE,
        "router": {
            "limits": {"maxBodyBytes": 100_000},
            "apiKeySecret": {"name": "keys", "key": "chat"},
            "gateways": [GATEWAY],
        },
    },
    "embed": {
        "router": {"gateways": [GATEWAY]},
        "accelerator": "A2",
        "model": {"uri": f"hf://{models.EMBEDDER}", "dtype": "float32"},
        "decode": {"graphMode": "Eager"},
    },
}
QUESTION_TOKENS, NEW_TOKENS = 5, 8


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as made:
        recipe = Path(models.__file__).with_name("router_models.py")
        sources = models.folder() / "llama", hub.ensure(models.EMBEDDER)
        subprocess.run([software.engine().python, "-I", recipe, *sources, made], check=True)
        yield Path(made)


@pytest.fixture(scope="module")
def expected(folder):
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module")
def cluster(folder):
    with Cluster.running("routes", Settings(nodes=("A2",))) as running:
        running.install(replicas=1)
        running.provide_models(folder)
        running.kubectl("create", "secret", "generic", "keys", f"--from-literal=chat={KEY}")
        running.apply(*(manifest(name, spec) for name, spec in SERVICES.items()))
        yield running


def clients_of(cluster, name):
    cluster.settle(name, 700, may_fail=False)
    with cluster.url(name) as url:
        yield Clients(url, KEY)


@pytest.fixture(scope="module")
def chat(cluster):
    yield from clients_of(cluster, "chat")


@pytest.fixture(scope="module")
def embed(cluster):
    yield from clients_of(cluster, "embed")


def post(clients, path, **body):
    return clients.openai.post(str(clients.openai.base_url.join(path)), cast_to=object, body=body)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_greedy_text_is_transformers_in_every_dialect(chat, expected, dialect, stream):
    reply = chat.ask(dialect, "chat", expected["question"], NEW_TOKENS, stream=stream)
    assert reply.text.split() == expected["answers"]["chat"]
    assert reply.usage == (QUESTION_TOKENS, 0, NEW_TOKENS)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_tools_reach_the_prompt_and_a_call_reaches_the_client(chat, expected, dialect, stream):
    forced = {"logit_bias": {expected["toolToken"]: 100}}
    reply = chat.ask(dialect, "chat", expected["question"], 1, stream=stream, tools=True, **forced)
    assert reply.calls == [("weather", {"city": "Oslo"})]
    assert reply.usage[0] == QUESTION_TOKENS + 1


def test_the_engines_take_a_translated_tool_result(chat):
    question = {"role": "user", "content": "w300"}
    use = {"type": "tool_use", "id": "one", "name": "weather", "input": {"city": "Oslo"}}
    result = {"type": "tool_result", "tool_use_id": "one", "content": "w301 w302"}
    turns = [
        question,
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    message = chat.anthropic.messages.create(model="chat", messages=turns, max_tokens=4)
    items = [
        question,
        {"type": "function_call", "call_id": "one", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "one", "output": "w301 w302"},
    ]
    response = chat.openai.responses.create(model="chat", input=items, max_output_tokens=4)
    counted = chat.anthropic.messages.count_tokens(model="chat", messages=turns)
    in_message = message.usage.input_tokens + (message.usage.cache_creation_input_tokens or 0)
    assert in_message == response.usage.input_tokens == counted.input_tokens >= 4


def test_adapters_are_listed_and_give_pefts_tokens_in_one_batch(chat, expected):
    answers = expected["answers"]
    assert {model.id for model in chat.openai.models.list()} == {"chat", "sql", "poems"}
    assert len(set(map(tuple, answers.values()))) == 3

    def ask(model, dialect):
        return chat.ask(dialect, model, expected["question"], NEW_TOKENS, stream=True).text.split()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(ask, answers, DIALECTS)) == list(answers.values())
    with pytest.raises(anthropic.NotFoundError, match="absent"):
        ask("absent", "messages")


@pytest.mark.parametrize("dialect", DIALECTS)
def test_cached_tokens_are_what_one_engine_would_report(chat, dialect):
    text = " ".join([f"w{400 + DIALECTS.index(dialect)}"] * 189)
    usages = [chat.ask(dialect, "chat", text, 2, stream=stream).usage for stream in (False, True)]
    assert usages == [(190, 0, 2), (190, 128, 2)]


def test_both_roles_cut_an_overlong_prompt_alike(chat, expected):
    question, answer = (
        [int(word[1:]) for word in words]
        for words in (expected["question"].split(), expected["answers"]["chat"])
    )
    # `max_tokens` leaves room for the question alone, and a stop token ends the answer early.
    (choice,) = chat.openai.completions.create(
        model="chat",
        prompt=[7] * 600 + [*question, 9],
        max_tokens=MODEL["maxLength"] - QUESTION_TOKENS,
        temperature=0,
        extra_body={
            "truncate_prompt_tokens": -1,
            "truncation_side": "left",
            "stop_token_ids": answer[-1:],
            "return_token_ids": True,
        },
    ).choices
    assert choice.token_ids == answer[: answer.index(answer[-1]) + 1]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_a_real_engines_tokens_need_no_parsing(cluster, chat, expected, path):
    question = expected["question"]
    prompt = {"messages": [{"role": "user", "content": question}]} if path == CHAT else {}
    body = (prompt or {"prompt": question}) | {"max_tokens": NEW_TOKENS, "stream": True}
    (pod,) = cluster.role("chat", "decode")
    with engine_client(cluster, pod, DECODE, root="") as engine:
        asked = body | EXACT | {"temperature": 0}
        first, rest = engine.post(path, cast_to=bytes, body=asked).split(b"\n\n", 1)
    transcript = Continuation(inference_of(path, body, 1))
    transcript.feed(first + b"\n\n", [])
    events, left = PlainText(transcript).pass_on(rest)
    assert events.startswith(b"data:")
    assert b"token_ids" not in events
    assert b'"finish_reason":null' not in left


def test_text_is_tokenised_and_detokenised(chat):
    assert post(chat, "/tokenize", prompt="w300 w41")["tokens"] == [300, 41]
    assert post(chat, "/detokenize", tokens=[300, 41])["prompt"].split() == ["w300", "w41"]


def test_a_limit_from_the_manifest_holds_and_is_named(chat):
    with pytest.raises(openai.APIStatusError, match=r"100000 bytes.*router\.limits\.maxBodyBytes"):
        chat.ask("chat", "chat", "w5 " * 40_000, 1, stream=False)


def test_embeddings_scores_and_ranks_agree_with_transformers(embed, expected):
    vectors = expected["embeddings"]
    answer = embed.openai.embeddings.create(model="embed", input=list(vectors))
    for item, wanted in zip(answer.data, vectors.values(), strict=True):
        assert item.embedding == pytest.approx(wanted, abs=1e-4)
    query, *documents = vectors
    cosines = [
        sum(a * b for a, b in zip(vectors[query], vectors[text], strict=True)) for text in documents
    ]
    scored = post(embed, "/score", text_1=query, text_2=documents)["data"]
    assert [item["score"] for item in scored] == pytest.approx(cosines, abs=1e-3)
    ranked = post(embed, "/v1/rerank", query=query, documents=documents)["results"]
    assert ranked[0]["index"] == cosines.index(max(cosines))
    (pooled,) = post(embed, "/pooling", input=query, task="embed")["data"]
    assert pooled["data"] == pytest.approx(vectors[query], abs=1e-4)


@extended  # The tutorial runs bench in CI.
def test_bench_measures_embeddings_against_a_target(cluster, embed):
    refused = cluster.aisctl("bench", "embed", "--token-seconds=1")
    assert "Give --request-seconds" in refused.stderr
    words = ("--input-tokens=16", "--requests=4", "--request-seconds=600", "-o=json")
    result = cluster.aisctl("bench", "embed", *words)
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)
    assert run["fit"] == {"users": 4, "missedAt": None}
    assert [(p["concurrency"], p["completed"]) for p in run["points"]] == [(1, 4), (2, 4), (4, 4)]
    assert all(0 < p["latencyMedianMs"] <= p["latencyP99Ms"] for p in run["points"])


def test_a_model_of_another_kind_says_so(chat, embed):
    with pytest.raises(openai.NotFoundError, match="does not serve /v1/embeddings"):
        chat.openai.embeddings.create(model="chat", input="w5")
    with pytest.raises(openai.NotFoundError, match="does not serve /v1/audio/transcriptions"):
        chat.openai.audio.transcriptions.create(model="chat", file=("a.wav", b"RIFF"))
    with pytest.raises(openai.NotFoundError, match="does not serve /v1/chat/completions"):
        embed.ask("chat", "embed", "w5", 1, stream=False)


@pytest.fixture(scope="module")
def gateway(cluster):
    """In another namespace than its services, of which `chat` has keys."""
    found = Gateway(cluster, namespace=GATEWAY["namespace"])
    keys = [f"--from-literal={name}=key-of-{name}" for name in ("search", "support")]
    cluster.kubectl("create", "namespace", found.namespace)
    cluster.kubectl("create", "secret", "generic", "tenants", "-n", found.namespace, *keys)
    served = {"assistant": "chat", "sql": "chat", "embed": "embed"}
    models = [
        {"name": name, "services": [{"namespace": "default", "name": service}]}
        for name, service in served.items()
    ]
    tenants = [tenant("search"), tenant("support", models=["assistant"])]
    cluster.apply(found.manifest(models=models, tenants=tenants))
    for name in SERVICES:
        cluster.settle(name, 700, may_fail=False)
    found.wait("ModelsResolved", "Resolved")
    found.wait()
    with cluster.sandbox.forward(*cluster.sandbox.service_address("llm", found.namespace)) as port:
        found.url = f"http://127.0.0.1:{port}"
        yield found


def test_two_tenants_at_one_address_share_neither_models_nor_a_cache(gateway, expected):
    search, support = (Clients(gateway.url, f"key-of-{name}") for name in ("search", "support"))
    assert [model.id for model in support.openai.models.list()] == ["assistant"]
    with pytest.raises(openai.NotFoundError):
        support.openai.embeddings.create(model="embed", input="w5")
    text, vector = next(iter(expected["embeddings"].items()))
    embedded = search.openai.embeddings.create(model="embed", input=text)
    assert embedded.data[0].embedding == pytest.approx(vector, abs=1e-4)
    adapted = search.ask("responses", "sql", expected["question"], NEW_TOKENS, stream=True)
    assert adapted.text.split() == expected["answers"]["sql"]

    long = " ".join(["w450"] * 189)
    told = [
        [clients.ask(d, "assistant", long, 2, stream=d != "responses").usage for d in DIALECTS]
        for clients in (search, support)
    ]
    assert told == [[(190, 0, 2), (190, 128, 2), (190, 128, 2)]] * 2
    (pod,) = gateway.pods()
    metrics = gateway.cluster.metrics(pod, 9000, gateway.namespace)
    series = 'ais_gateway_tokens_total{{kind="{}",model="{}",tenant="{}"}}'
    kinds = ("prompt", "cached", "completion")
    assert [metrics[series.format(kind, "assistant", "support")] for kind in kinds] == [570, 256, 6]
    assert metrics[series.format("prompt", "embed", "search")] == embedded.usage.prompt_tokens
    log = until(lambda: (said := gateway.aisctl("logs").stdout).count('"support"') == 5 and said)
    assert "key-of" not in log


@extended
def test_a_new_tenant_needs_no_restart_and_a_new_key_pair_fails_no_request(gateway):
    cluster, pods = gateway.cluster, uids(gateway.pods())
    change = {"stringData": {"late": "key-of-late"}}
    cluster.patch("secret", "tenants", change, "-n", gateway.namespace)
    gateway.edit(tenants=[*gateway.get()["spec"]["tenants"], tenant("late")])
    clients = Clients(gateway.url, "key-of-late")

    def is_answered():
        with contextlib.suppress(openai.AuthenticationError):
            return clients.ask("chat", "assistant", "w5", 1, stream=True).text

    until(is_answered)
    assert uids(gateway.pods()) == pods

    (old_key,) = gateway.get()["status"]["publicKeys"]
    cluster.kubectl("delete", "secret", "-n", gateway.namespace, "-l", GATEWAY_LABEL)
    cluster.kubectl("rollout", "restart", "-n", gateway.namespace, "deployment/llm-gateway")

    def is_replaced():
        assert is_answered()
        return old_key not in gateway.get()["status"]["publicKeys"]

    until(is_replaced, explain=lambda: gateway.aisctl("status").stdout)
    assert is_answered() and uids(gateway.pods()).isdisjoint(pods)


@extended
def test_traefik_takes_the_routes_of_a_gateway_and_a_service_and_ends_tls(gateway, expected):
    cluster = gateway.cluster
    traefik.install_definitions(cluster)
    address, certificate = traefik.start(cluster)
    public = [{"name": "public", "namespace": "default"}]
    gateway.edit(parentRefs=public, hostnames=[traefik.HOST])
    cluster.edit("chat", router={"parentRefs": public, "hostnames": ["chat.example.com"]})
    gateway.wait("Routed", "Accepted")
    cluster.wait("chat", "Routed", "Accepted")
    trust = ssl.create_default_context(cadata=certificate)
    with cluster.sandbox.forward(address, traefik.PORT) as port:
        for key, model, host in (
            ("key-of-support", "assistant", traefik.HOST),
            (KEY, "chat", "chat.example.com"),
        ):
            clients = Clients(f"https://{traefik.HOST}:{port}", key)
            http = openai.DefaultHttpxClient(verify=trust, headers={"Host": host}, trust_env=False)
            clients.openai = clients.openai.with_options(http_client=http)
            until(partial(is_listed, clients, model))
            reply = clients.ask("chat", model, expected["question"], NEW_TOKENS, stream=True)
            assert reply.text.split() == expected["answers"]["chat"]
    gateway.edit(parentRefs=None, hostnames=None)
    until(lambda: not cluster.get("httproutes", "-n", gateway.namespace))


def is_listed(clients, model):
    """Traefik writes a route's status a moment before it serves the route."""
    with contextlib.suppress(openai.NotFoundError, openai.APIConnectionError):
        return model in [found.id for found in clients.openai.models.list()]


@extended
def test_every_panel_of_the_gateways_dashboard_has_data(gateway):
    cluster, clients = gateway.cluster, Clients(gateway.url, "key-of-search")
    text = bundled("charts/ascend-operator/files/gateway-dashboard.json").read_text()
    panels = json.loads(text.replace("$gateway", "llm").replace("$__range", "1h"))["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    with cluster.sandbox.forward(scraping.start_prometheus(cluster), scraping.PORT) as port:
        api = prometheus.Prometheus(port)
        until(api.is_ready)

        def without_data():
            clients.ask("chat", "assistant", "w5", 1, stream=True)
            return [query for query in queries if all(map(math.isnan, api.values(query)))]

        until(lambda: not without_data(), explain=without_data)
