"""Real decode runs out of KV cache and hands requests back; the router's answers stay whole."""

import asyncio
import json
import os
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import anthropic
import pytest
import uvloop
from prometheus_client.parser import text_string_to_metric_families
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.entry import run_server
from vllm.utils.argparse_utils import FlexibleArgumentParser

from tests.engine.instance import Processes, ports
from tests.support import models
from tests.support.marks import extended
from tests.support.router_clients import Clients
from tests.support.router_pods import router_command
from tests.support.router_requests import check_no_request_harms_another

CHECKOUT = Path(__file__).parents[2]
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
CHAT_TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}w9"
BLOCK, PROMPT_TOKENS, NEW_TOKENS = 128, 116, 36
# One block is reserved. Three prompts fit, but only one of them can grow into a second block.
DECODE_BLOCKS, CLIENTS = 5, 3


def serve(flags):
    uvloop.run(run_server(make_arg_parser(FlexibleArgumentParser()).parse_args(flags)))


def engine_flags(model, port, kv_role):
    one_rank = {"dp_size": 1, "tp_size": 1}
    transfer = {
        "kv_connector": "MooncakeConnectorV2",
        "kv_role": kv_role,
        "kv_port": port + 10,
        "kv_connector_extra_config": {"prefill": one_rank, "decode": one_rank},
    }
    return [
        f"--model={model}",
        "--served-model-name=tiny",
        "--host=127.0.0.1",
        f"--port={port}",
        "--dtype=float32",
        "--enforce-eager",
        f"--block-size={BLOCK}",
        f"--max-model-len={2 * BLOCK}",
        "--max-num-seqs=8",
        "--no-enable-prefix-caching",
        f"--chat-template={CHAT_TEMPLATE}",
        f"--kv-transfer-config={json.dumps(transfer)}",
    ]


class Service:
    def __init__(self):
        self.model = models.folder() / "llama"
        self.prefill, self.decode, self.port, self.admin = (next(ports) for _ in range(4))
        self.url = f"http://127.0.0.1:{self.port}"

    def prompt_tokens_computed_on_decode(self):
        name = "vllm:prompt_tokens_by_source_total"
        return self.metric(self.decode, name, source="local_compute")

    def metric(self, port, name, **labels):
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics", timeout=30) as reply:
            families = text_string_to_metric_families(reply.read().decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )

    async def ask_at_once(self, path, bodies):
        """Each answer as a list of chunks; an unstreamed one is a single chunk."""

        async def ask(body):
            async with http.post(self.url + path, json=body) as response:
                text = await response.text()
            assert response.status == 200, text
            if not body["stream"]:
                return [json.loads(text)]
            *events, last = text.strip().split("\n\n")
            assert last == "data: [DONE]"
            return [json.loads(event.removeprefix("data: ")) for event in events]

        async with aiohttp.ClientSession() as http:
            return await asyncio.gather(*map(ask, bodies))


def answers_health(port):
    try:
        urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
    except OSError:
        return False
    return True


@pytest.fixture(scope="module")
def service():
    made = Service()
    decode_flags = [
        *engine_flags(made.model, made.decode, "kv_consumer"),
        f"--num-gpu-blocks-override={DECODE_BLOCKS}",
        '--additional-config={"scheduler_config": {"recompute_scheduler_enable": true}}',
    ]
    prefill_flags = engine_flags(made.model, made.prefill, "kv_producer")
    pods = [
        {"instance": "prefill-0", "ports": [made.prefill]},
        {"instance": "decode-0", "ports": [made.decode], "args": decode_flags},
    ]
    python = os.environ.get("AIS_PYTHON", str(CHECKOUT / ".venv/bin/python"))
    command = router_command(python, pods, made.port, made.admin)

    def route():
        # The emulator's variables are for the engine's Python alone.
        return subprocess.call(command, cwd=CHECKOUT, env={"PATH": os.defpath})

    with Processes() as processes:
        started = {
            "prefill": (made.prefill, processes.fork("prefill", {}, serve, prefill_flags)),
            "decode": (made.decode, processes.fork("decode", {}, serve, decode_flags)),
            "router": (made.port, processes.fork("router", {}, route)),
        }
        for name, (port, process) in started.items():
            while not answers_health(port):
                assert process.is_alive(), processes.log(name)[-6000:]
                time.sleep(0.2)
        yield made


@pytest.fixture(scope="module")
def expected(service, oracle):
    # The tokenizer would split any word that begins like its end token, `w2`.
    prompts = [
        [300 + (client * 131 + position * 7) % 200 for position in range(PROMPT_TOKENS - 1)] + [9]
        for client in range(CLIENTS)
    ]
    return [oracle.answer(service.model, prompt, NEW_TOKENS) for prompt in prompts]


def words(token_ids):
    """The test tokenizer spells token 7 as `w7`, so equal text means equal tokens."""
    return [f"w{token}" for token in token_ids]


def text_of(choice):
    return (
        choice.get("text")
        or (choice.get("delta") or choice.get("message") or {}).get("content")
        or ""
    )


def request_body(path, prompt, **fields):
    if path == CHAT:
        fields["messages"] = [{"role": "user", "content": " ".join(words(prompt[:-1]))}]
    else:
        fields["prompt"] = " ".join(words(prompt))
    if fields["stream"]:
        fields["stream_options"] = {"include_usage": True}
    return {
        "max_tokens": NEW_TOKENS,
        "temperature": 0,
        "ignore_eos": True,
        "skip_special_tokens": False,
        **fields,
    }


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        pytest.param(COMPLETIONS, {"stream": False}, id="completion-restarted", marks=extended),
        pytest.param(CHAT, {"stream": False}, id="chat-restarted"),
        pytest.param(
            COMPLETIONS, {"stream": True, "stream_interval": 4}, id="completion-continued"
        ),
        pytest.param(CHAT, {"stream": True}, id="chat-continued"),
        pytest.param(COMPLETIONS, {"stream": True, "stop": "never"}, id="completion-replayed"),
    ],
)
def test_answers_stay_whole_when_decode_runs_out_of_kv_cache(service, expected, path, fields):
    before = service.metric(service.admin, "ais_router_recomputes_total")
    bodies = [request_body(path, answer.prompt, **fields) for answer in expected]
    answers = asyncio.run(service.ask_at_once(path, bodies))

    for chunks, wanted in zip(answers, expected, strict=True):
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        assert "".join(map(text_of, choices)).split() == words(wanted.tokens)
        assert [c["finish_reason"] for c in choices if c.get("finish_reason")] == ["length"]
        usage = chunks[-1]["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (PROMPT_TOKENS, NEW_TOKENS)
        assert len({chunk["id"] for chunk in chunks}) == 1
    assert service.metric(service.admin, "ais_router_recomputes_total") > before
    assert service.metric(service.admin, "ais_router_engine_failures_total") == 0
    assert service.prompt_tokens_computed_on_decode() == 0
    by_source = service.decode, "vllm:prompt_tokens_by_source_total"
    assert service.metric(*by_source, source="external_kv_transfer") > 0
    if "stream_interval" in fields:
        assert service.metric(service.decode, "http_requests_total", handler="/detokenize") > 0


def test_a_sampled_chat_is_replayed_whole(service, expected):
    before = service.metric(service.admin, "ais_router_recomputes_total")
    sampled = {"stream": True, "temperature": 1, "return_token_ids": True}
    bodies = [request_body(CHAT, answer.prompt, **sampled) for answer in expected]
    for chunks, greedy in zip(
        asyncio.run(service.ask_at_once(CHAT, bodies)), expected, strict=True
    ):
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        tokens = [token for choice in choices for token in choice.get("token_ids") or ()]
        assert len(tokens) == NEW_TOKENS
        assert tokens != greedy.tokens
        assert "".join(map(text_of, choices)).split() == words(tokens)
    assert service.metric(service.admin, "ais_router_recomputes_total") > before


@pytest.mark.parametrize("stop", ["stop", "stop_token_ids"])
def test_prefill_hands_over_even_if_its_one_token_is_a_stop(service, expected, stop):
    wanted = expected[0]
    first = wanted.tokens[:1]
    body = request_body(COMPLETIONS, wanted.prompt, stream=False)
    body[stop] = words(first) if stop == "stop" else first
    ((answer,),) = asyncio.run(service.ask_at_once(COMPLETIONS, [body]))
    assert answer["choices"][0]["stop_reason"] == body[stop][0]
    assert answer["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_several_prompts_and_choices_each_get_their_own_answer(service, expected, stream):
    # Greedy sampling refuses n > 1; top_k=1 gives the same tokens.
    body = request_body(COMPLETIONS, [], stream=stream, max_tokens=4, n=2, temperature=1, top_k=1)
    body["prompt"] = [wanted.prompt for wanted in expected[:2]]
    (chunks,) = asyncio.run(service.ask_at_once(COMPLETIONS, [body]))
    for index in range(4):
        choices = [c for chunk in chunks for c in chunk["choices"] if c["index"] == index]
        assert "".join(map(text_of, choices)).split() == words(expected[index // 2].tokens[:4])


@pytest.mark.parametrize(("stream", "new_tokens"), [(False, 1), (False, 3), (True, 3)])
def test_prompt_logprobs_cover_the_whole_prompt(service, expected, stream, new_tokens):
    wanted = expected[0]
    prompt, whole = wanted.prompt + wanted.tokens[:4], wanted.tokens[: 4 + new_tokens]
    body = request_body(
        COMPLETIONS, prompt, stream=stream, max_tokens=new_tokens, echo=True, logprobs=0
    )
    (chunks,) = asyncio.run(service.ask_at_once(COMPLETIONS, [body]))
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    logprobs, offsets, tokens = (
        [item for choice in choices for item in choice["logprobs"][name]]
        for name in ("token_logprobs", "text_offset", "tokens")
    )
    assert "".join(map(text_of, choices)).split() == words(wanted.prompt + whole)
    assert logprobs[PROMPT_TOKENS:] == pytest.approx(wanted.logprobs[: len(whole)], abs=1e-3)
    assert offsets == sorted(set(offsets)) and len(offsets) == len(tokens) == len(logprobs)


def test_beam_search_of_width_one_is_greedy(service, expected):
    body = request_body(CHAT, expected[0].prompt, stream=True, max_tokens=3, use_beam_search=True)
    (chunks,) = asyncio.run(service.ask_at_once(CHAT, [body]))
    text = "".join(text_of(choice) for chunk in chunks for choice in chunk["choices"])
    assert text.split() == words(expected[0].tokens[:3])


@pytest.mark.parametrize("dialect", ["responses", "messages"])
def test_a_hand_back_is_invisible_in_the_other_dialects(service, expected, dialect):
    before = service.metric(service.admin, "ais_router_recomputes_total")
    clients = Clients(service.url)

    def ask(wanted):
        text = " ".join(words(wanted.prompt[:-1]))
        return clients.ask(
            dialect, "tiny", text, NEW_TOKENS, stream=True, skip_special_tokens=False
        )

    with ThreadPoolExecutor(CLIENTS) as pool:
        for reply, wanted in zip(pool.map(ask, expected), expected, strict=True):
            assert reply.text.split() == words(wanted.tokens)
            assert reply.usage == (PROMPT_TOKENS, 0, NEW_TOKENS)
    assert service.metric(service.admin, "ais_router_recomputes_total") > before


def test_limits_on_length_and_thinking_suit_agents(service):
    messages = Clients(service.url).anthropic.messages
    asked = {"model": "tiny", "max_tokens": 4 * BLOCK, "extra_body": {"ignore_eos": True}}
    thinking = {"type": "enabled", "budget_tokens": 1024}
    nearly_full = [{"role": "user", "content": "w5 " * (2 * BLOCK - 4)}]
    answer = messages.create(**asked, messages=nearly_full, thinking=thinking)
    assert (answer.stop_reason, answer.usage.output_tokens) == ("model_context_window_exceeded", 3)
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(**asked, messages=nearly_full * 2)


def test_no_request_makes_decode_compute_a_prompt(service):
    check_no_request_harms_another(service.url, "tiny", tolerance=1e-3)
    begun = [{"role": "assistant", "content": "w5 w6"}]
    body = request_body(CHAT, [], stream=False, max_tokens=2, echo=True) | {"messages": begun}
    ((answer,),) = asyncio.run(service.ask_at_once(CHAT, [body]))
    assert text_of(answer["choices"][0]).split()[:2] == ["w5", "w6"]
    assert len(answer["prompt_logprobs"]) == answer["usage"]["prompt_tokens"]
    assert service.prompt_tokens_computed_on_decode() == 0
