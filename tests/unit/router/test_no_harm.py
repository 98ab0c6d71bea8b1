"""Decode never computes a prompt unless its settings allow it."""

import io

import aiohttp
import pytest
from aiohttp import web

from ascend_runtime.router.fleet.ranks import Fleet
from tests.support.router_pods import by_uid, pod
from tests.support.router_rig import (
    CHAT,
    DIES,
    Gate,
    choices_in,
    events_in,
    replying,
    text_in,
    text_of,
)

DP = "--data-parallel-size=2"
RECIPE = [DP, '--additional-config={"recompute_scheduler_enable":true}']
EMBEDS = {"prompt": None, "prompt_embeds": "AAAA"}


async def start_recipe(rig):
    prefill, decode = await rig.start_pair()
    rig.set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port], args=RECIPE))
    return prefill, decode


def traits_of(args):
    fleet = Fleet()
    fleet.update(by_uid([pod("decode-0", [1], args=args)]))
    return fleet.routable_ranks("decode")[0].traits


def check_only_decodes(decode):
    assert decode.bodies
    for body in decode.bodies:
        assert body["kv_transfer_params"]["do_remote_prefill"]
        assert not {"n", "prompt_logprobs", "echo", "use_beam_search"} & body.keys()


@pytest.mark.asyncio
@pytest.mark.parametrize("stream", [False, True])
async def test_each_choice_of_each_prompt_goes_through_prefill(rig, stream):
    prefill, decode = await start_recipe(rig)
    fields = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    response = await rig.post(prompt=[[10], [19, 20]], n=20, seed=5, max_tokens=2, **fields)
    chunks = events_in(await response.read())[:-1] if stream else [await response.json()]
    texts = [
        "".join(choice["text"] for choice in choices_in(chunks) if choice["index"] == index)
        for index in range(40)
    ]
    assert texts == ["<11><12>"] * 20 + ["<21><22>"] * 20
    assert [chunk["usage"] for chunk in chunks if "usage" in chunk] == [
        {"prompt_tokens": 3, "completion_tokens": 80, "total_tokens": 83}
    ]
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert sorted(body["seed"] for body in decode.bodies) == sorted([*range(5, 25)] * 2)
    assert len(prefill.bodies) == 40
    check_only_decodes(decode)


@pytest.mark.asyncio
async def test_one_choice_moves_while_the_others_go_on(rig):
    _, decode = await start_recipe(rig)
    decode.scripts = [{"end": DIES, "after": 2}]
    events = await rig.stream(CHAT, n=2, max_tokens=4)
    for index in (0, 1):
        own = [choice for choice in choices_in(events) if choice["index"] == index]
        assert text_in([{"choices": own}]) == text_of(4)
    check_only_decodes(decode)


@pytest.mark.asyncio
async def test_a_refused_choice_ends_the_others(rig):
    prefill, _ = await start_recipe(rig)
    gate = Gate()

    async def refuse(request):
        await gate.reached.wait()
        return await replying(400, {"error": {"message": "too long"}})(request)

    prefill.scripts = [{"gate": gate}, refuse]
    assert (await rig.post(prompt=["a", "b"])).status == 400
    await gate.abandoned.wait()
    assert await rig.metric("requests_in_flight") == 0


@pytest.mark.asyncio
@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"use_beam_search": True, "n": 2}, "beam-search"),
        ({"prompt_logprobs": 0, "max_tokens": 1}, "prompt-logprobs"),
        ({"prompt": ["a", "b"], "echo": True, "logprobs": 0, "max_tokens": 0}, "prompt-logprobs"),
        (EMBEDS | {"max_tokens": 1}, "prompt-embeds"),
    ],
)
async def test_what_takes_no_decode_step_runs_on_prefill(rig, fields, reason):
    prefill, decode = await start_recipe(rig)
    response = await rig.post(**fields)
    assert (response.status, response.headers["X-AIS-Prefill-Alone"]) == (200, reason)
    assert (prefill.bodies, decode.bodies) == ([{"prompt": "hi"} | fields], [])
    assert await rig.metric("prefill_alone_total", reason=reason) == 1


@pytest.mark.asyncio
async def test_prefill_scores_a_prompt_and_decode_generates(rig):
    prefill, decode = await start_recipe(rig)
    scored = {"choices": [{"text": "x", "prompt_logprobs": [None, {"2": {"logprob": -1}}]}]}
    prefill.scripts = [replying(200, scored)]
    answer = await (await rig.post(prompt_logprobs=0, max_tokens=3)).json()
    assert text_in([answer]) == text_of(3)
    assert answer["choices"][0]["prompt_logprobs"] == scored["choices"][0]["prompt_logprobs"]
    check_only_decodes(decode)


@pytest.mark.asyncio
async def test_a_chats_echo_asks_decode_for_no_prompt_logprobs(rig):
    _, decode = await start_recipe(rig)
    begun = [{"role": "assistant", "content": "So"}]
    assert text_in(await rig.stream(CHAT, messages=begun, echo=True)) == "So" + text_of(16)
    check_only_decodes(decode)


@pytest.mark.asyncio
async def test_prompt_embeddings_run_on_a_decode_that_is_able_and_say_so(rig):
    prefill, decode = await rig.start_pair()
    response = await rig.post(**EMBEDS)
    assert (response.status, response.headers["X-AIS-Decode-Alone"]) == (200, "prompt-embeds")
    assert (prefill.bodies, decode.bodies) == ([], [EMBEDS])
    assert await rig.metric("decode_alone_total", reason="prompt-embeds") == 1


@pytest.mark.asyncio
async def test_what_only_decode_could_compute_is_refused_by_setting(rig):
    prefill, decode = await start_recipe(rig)
    in_chat = [{"role": "user", "content": [{"type": "prompt_embeds", "data": "AAAA"}]}]
    audio = aiohttp.FormData({"file": io.BytesIO(b"RIFF")})
    for response in (
        await rig.post(**EMBEDS),
        await rig.post(CHAT, messages=in_chat),
        await rig.http.post(rig.url("/v1/audio/transcriptions"), data=audio),
    ):
        assert response.status == 400
        assert "`recompute_scheduler_enable`" in (await response.json())["error"]["message"]
    assert prefill.paths == decode.paths == []


@pytest.mark.asyncio
async def test_a_decode_computes_no_prompt_until_the_controller_has_described_it(rig):
    prefill, decode = await rig.start_pair()
    for traits, status in ((None, 503), ("{}", 200)):
        rig.set_pods(
            pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port], traits=traits)
        )
        assert [(await rig.post(**fields)).status for fields in ({}, EMBEDS)] == [200, status]


@pytest.mark.asyncio
async def test_a_prefill_without_a_transfer_never_leaves_the_prompt_to_decode(rig):
    prefill, decode = await start_recipe(rig)

    async def no_transfer(_request):
        return web.json_response({"choices": [{}], "kv_transfer_params": {"remote_port": 1}})

    prefill.scripts = [no_transfer] * 3
    assert ((await rig.post()).status, decode.bodies) == (502, [])


@pytest.mark.parametrize(
    ("args", "setting"),
    [
        (RECIPE, "recompute_scheduler_enable"),
        (
            [
                DP,
                "--additional-config",
                '{"scheduler_config": {"recompute_scheduler_enable": true}}',
            ],
            "recompute_scheduler_enable",
        ),
        (
            [DP, "--additional-config.recompute_scheduler_enable", "True"],
            "recompute_scheduler_enable",
        ),
        ([DP, '--additional-config={"recompute_scheduler_enable": false}'], None),
        (RECIPE[1:], None),
        (["--data-parallel-size=1", *RECIPE[1:]], None),
        (["--additional-config.enable_kv_nz=t"], "enable_kv_nz"),
        (["--additional-config.sparse_kv_offload_config.enabled=1"], "sparse_kv_offload_config"),
        (["--additional-config.sparse_kv_offload_config.enabled=false"], None),
        (["--max-num-batched-tok=256"], "--max-num-batched-tokens=256"),
        (
            ['--additional-config={"finegrained_tp_config":{"oproj_tensor_parallel_size":8}}'],
            "finegrained_tp_config",
        ),
        (["--max-num-batched-tokens", "256"], "--max-num-batched-tokens=256"),
        (["--max_num_batched_tokens=1K"], "--max-num-batched-tokens=1024"),
        (["--max-num-batched-tokens=2k"], None),
        (
            [
                "--max-num-batched-tokens=256",
                '--additional-config={"mlapo_keep_prefill_weights":true}',
            ],
            None,
        ),
    ],
)
def test_decodes_settings_reach_the_router(args, setting):
    assert traits_of(args).obstacle_to("prompt-embeds") == setting


@pytest.mark.parametrize(
    ("args", "setting"),
    [(["--max-num-batched-tokens=256"], None), (RECIPE[1:], "recompute_scheduler_enable")],
)
def test_audio_has_obstacles_of_its_own(args, setting):
    assert traits_of(args).obstacle_to("audio") == setting
