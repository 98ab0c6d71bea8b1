"""What the suites assert of a service that has real engines."""

import base64
import contextlib
import json
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from ascend_operator.plan import ports
from ascend_runtime.guard import key
from tests.cluster.cluster import label, manifest
from tests.support import models

EXACT = {"ignore_eos": True, "return_token_ids": True}
PREFILL, DECODE, FFN = (ports.BY_ROLE[role].http for role in ("prefill", "decode", "ffn"))


@contextlib.contextmanager
def serving(cluster, name, spec):
    cluster.apply(manifest(name, spec))
    try:
        cluster.settle(name, 800, may_fail=False)
        with cluster.url(name) as url:
            yield openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    except BaseException:
        for options in (["--previous"], []):
            print(cluster.aisctl("logs", name, "--tail=80", *options).stdout)
        raise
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


def assert_tokens_agree_with_quantised_transformers(client, name, oracle, folder):
    prompts = [
        [(seed * 37 + 11 * i) % 500 + 3 for i in range(length)]
        for seed, length in enumerate((5, 23, 70, 9, 12, 41))
    ]

    def ask(prompt):
        (choice,) = client.completions.create(
            model=name, prompt=prompt, max_tokens=10, temperature=0, logprobs=0, extra_body=EXACT
        ).choices
        assert len(choice.token_ids) == 10
        return prompt, choice.token_ids, choice.logprobs.token_logprobs

    with ThreadPoolExecutor(len(prompts)) as pool:
        completions = list(pool.map(ask, prompts))
    verdict = oracle.judge(folder, completions)
    assert verdict.agrees_within_w8a8_rounding, verdict
    return completions


def total(metrics, name, *labels):
    return sum(
        n
        for key, n in metrics.items()
        if key.startswith(name + "{") and all(x in key for x in labels)
    )


def prompt_tokens(cluster, name):
    """How many prompt tokens decode's first rank has received, and how many it has computed."""
    metrics = cluster.metrics(cluster.role(name, "decode")[0], DECODE)
    sources = ("external_kv_transfer", "local_compute")
    return tuple(total(metrics, "vllm:prompt_tokens_by_source_total", each) for each in sources)


def afd_metrics(cluster, name):
    """The metrics of the first attention rank and of the first FFN rank."""
    return (
        cluster.metrics(cluster.role(name, "decode")[0], ports.AFD_METRICS),
        cluster.metrics(cluster.role(name, "ffn")[0], FFN),
    )


def assert_each_side_holds_only_its_weights(attention, ffn):
    for metrics, own, other in ((ffn, "ffn", "attention"), (attention, "attention", "ffn")):
        assert total(metrics, "ais_afd_weight_bytes", f'of="{own}"') > 0
        assert total(metrics, "ais_afd_weight_bytes", f'of="{other}"') == 0


def assert_three_roles_share_the_work(
    cluster, client, name, oracle, folder, tolerance, *, layers, dbo, graphs
):
    """Tokens are right, prompts came by KV transfer, and the FFN computed every layer."""
    received_before, before = prompt_tokens(cluster, name)[0], afd_metrics(cluster, name)
    answers = assert_tokens_equal_transformers(client, name, oracle, folder, tolerance)
    prompts = sum(len(answer.prompt) for answer in answers)
    assert prompt_tokens(cluster, name) == (received_before + prompts, 0)
    attention, ffn = (
        {key: value - earlier.get(key, 0) * ("_total" in key) for key, value in now.items()}
        for now, earlier in zip(afd_metrics(cluster, name), before, strict=True)
    )

    def whole_and_split(metrics, metric):
        return [total(metrics, metric, f'split="{split}"') for split in ("false", "true")]

    whole, split = whole_and_split(ffn, "ais_afd_steps_total")
    replays = whole_and_split(ffn, "ais_afd_graph_replays_total")
    assert (split > 0) == dbo
    assert replays == whole_and_split(attention, "ais_afd_graph_replays_total")
    assert (replays[1] > 0 if dbo else replays[0] > 0) if graphs else replays == [0, 0]
    assert total(ffn, "ais_afd_tokens_total") == sum(len(answer.tokens) for answer in answers)
    assert total(ffn, "ais_afd_layer_calls_total") == layers * (whole + 2 * split)
    assert_each_side_holds_only_its_weights(attention, ffn)


def assert_smollm2_serves(cluster, client, name, oracle, *, dbo, graphs):
    """All that a service of SmolLM2 from the hub, with prefill, decode and FFN roles, must show."""
    folder = models.folder() / "smol"
    assert_three_roles_share_the_work(
        cluster, client, name, oracle, folder, 1e-4, layers=30, dbo=dbo, graphs=graphs
    )
    assert_openai_client_works(client, name, oracle, folder)
    assert_only_inference_reaches_the_engines(client, name)
    assert_engines_ask_for_their_key(cluster, name)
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


def engine_key_header(cluster, name):
    secret = cluster.get("secret", f"{name}-engine-key")
    return {key.HEADER: base64.b64decode(secret["data"]["key"]).decode()}


@contextlib.contextmanager
def engine_client(cluster, pod, port, root="/v1"):
    """A client of one engine, past the router."""
    headers = engine_key_header(cluster, label(pod, "service"))
    with cluster.sandbox.forward(pod["status"]["podIP"], port) as local:
        url = f"http://127.0.0.1:{local}{root}"
        yield openai.OpenAI(base_url=url, api_key="none", default_headers=headers)


def assert_engines_ask_for_their_key(cluster, name):
    """On every route that the engine itself lists, but for those of probes and Prometheus."""
    address = cluster.role(name, "decode")[0]["status"]["podIP"]
    with cluster.sandbox.forward(address, DECODE) as port:

        def call(method, path, headers):
            body = b"{}" if method == "POST" else None
            request = urllib.request.Request(
                f"http://127.0.0.1:{port}{path}", body, headers, method=method
            )
            try:
                return urllib.request.urlopen(request)
            except urllib.error.HTTPError as error:
                return error

        listed = json.load(call("GET", "/openapi.json", engine_key_header(cluster, name)))["paths"]
        routes = {(method.upper(), path) for path in listed for method in listed[path]}
        assert {("POST", "/invocations"), ("POST", "/tokenize")} <= routes
        for headers in ({}, {key.HEADER: "wrong"}):
            is_open = {route for route in routes if call(*route, headers).status != 401}
            assert is_open - {("GET", "/metrics")} == {("GET", "/health"), ("GET", "/load")}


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
