"""Which ranks are routable, and which of them get a request."""

import asyncio
import math
import socket
import tracemalloc
from collections import Counter, deque

import msgspec
import pytest
import pytest_asyncio

from ascend_runtime import contract
from ascend_runtime.router.fleet.balancer import MOST_BLOCKS, Balancer, suspect
from ascend_runtime.router.fleet.cache_model import CacheModel
from ascend_runtime.router.fleet.peers import Hint
from ascend_runtime.router.fleet.probes import note_cache_size
from ascend_runtime.router.fleet.ranks import Fleet
from ascend_runtime.router.protocol.prefix import NO_PREFIX, prefix_of
from ascend_runtime.router.protocol.requests import inference_of
from tests.support.router_pods import by_uid, free_ports, pod, router_pod
from tests.support.router_rig import CHAT, MESSAGES, RESPONSES, Gate, Rig, until

ROLES = ("assistant", "user")


def fleet_of(*pods):
    fleet = Fleet()
    fleet.update(by_uid(pods))
    return fleet


def four_prefill_ranks():
    return Balancer(fleet_of(pod("prefill-0", [1, 2, 3, 4]), pod("decode-0", [5])))


def served_by(balancer, text):
    prefill, _ = balancer.claim_path(prefix_of(text), ())
    prefill.release()
    return prefill.rank.port


@pytest.mark.parametrize(
    ("others", "ports"),
    [
        ([pod("decode-0", size=2)], [1, 2]),
        ([pod("decode-0", [3], size=2), {"metadata": {"labels": {}}}], [1, 2, 3]),
        ([], []),
        ([pod("decode-0", size=2, ready=False)], []),
        ([pod("decode-0", size=2, terminating=True)], []),
        ([pod("decode-0", size=2, epoch="2")], []),
    ],
)
def test_an_instance_is_routable_only_when_whole(others, ports):
    fleet = fleet_of(pod("decode-0", [1, 2], size=2), *others)
    assert [rank.port for rank in fleet.routable_ranks("decode")] == ports


def test_bad_metadata_unroutes_only_its_instance(caplog):
    bad = pod("decode-0", [1])
    bad["metadata"]["annotations"][contract.HTTP_PORTS_ANNOTATION] = "http"
    assert [r.port for r in fleet_of(bad, pod("decode-1", [2])).routable_ranks("decode")] == [2]
    assert "decode-0 epoch 1 has a pod with missing or bad metadata" in caplog.text


def test_load_spreads_over_all_ranks_within_pairings():
    pods = [pod("prefill-0", [1, 2]), pod("decode-0", [3, 4]), pod("decode-2", [9], "c")]
    pods += [pod("prefill-1", [5], "b"), pod("decode-1", [6], "b")]
    fleet = fleet_of(*pods)
    balancer = Balancer(fleet)
    paths = [balancer.claim_path(NO_PREFIX, ()) for _ in range(12)]
    assert all(prefill.rank.pairing == decode.rank.pairing for prefill, decode in paths)
    assert Counter(c.rank.port for path in paths for c in path) == dict.fromkeys(range(1, 7), 4)
    fleet.update(by_uid(pods))
    paths[1][1].release()
    assert balancer.claim_path(NO_PREFIX, ())[1].rank is paths[1][1].rank


def test_a_long_prompt_weighs_more_on_both_roles():
    balancer = Balancer(fleet_of(pod("prefill-0", [1, 2, 3]), pod("decode-0", [4, 5, 6])))
    busy = {claim.rank for claim in balancer.claim_path(prefix_of(b"x" * 200_000), ())}
    assert not busy & {
        claim.rank for _ in range(12) for claim in balancer.claim_path(NO_PREFIX, ())
    }


def test_shared_prefixes_stay_on_their_rank_and_others_spread():
    balancer, ports = four_prefill_ranks(), {letter: set() for letter in "abc"}
    for turn in range(15):
        letter = "abc"[turn % 3]
        ports[letter].add(served_by(balancer, f"{letter * 2000}{str(turn) * 300}".encode()))
    assert ports == {"a": {1}, "b": {2}, "c": {3}}


@pytest.mark.parametrize(("owed", "stays"), [(14_000, True), (17_000, False)])
def test_a_history_is_left_where_sixteen_times_its_tokens_are_owed(owed, stays):
    balancer, history = four_prefill_ranks(), b"h" * 4096
    first, _ = balancer.claim_path(prefix_of(history), ())
    first.weigh(owed, 0)
    assert (served_by(balancer, history + b"more") == first.rank.port) == stays


@pytest.mark.parametrize("pairing", ["a", None])
def test_one_hot_prefix_reaches_every_rank_under_light_load(pairing):
    prompting = pod("prefill-0" if pairing else "decode-0", [1, 2, 3, 4], pairing)
    balancer = Balancer(fleet_of(prompting, *([pod("decode-0", [5])] if pairing else [])))
    running, ports = deque(), []
    for number in range(400):
        text = b"s" * 40_000 + b"%4d" % number * 1000
        prefill, decode = balancer.claim_path(prefix_of(text), ())
        running.append(prefill or decode)
        ports.append(running[-1].rank.port)
        if len(running) > 3:
            running.popleft().release()
    assert ports[:3] == [1] * 3
    assert Counter(ports[-100:]) == dict.fromkeys(range(1, 5), 25)


def test_agents_that_never_wait_still_use_every_ranks_cache():
    fleet = fleet_of(pod("prefill-0", [1, 2, 3, 4]), pod("decode-0", [5]))
    for rank in fleet.taking_prompts:
        rank.cache_tokens = 100_000
    balancer, system = Balancer(fleet), b"s" * 8000
    # Their histories would fill one cache nearly twice.
    histories = [system + b"%4d" % number * 4000 for number in range(44)]
    first = [served_by(balancer, history) for history in histories]
    assert set(first[:10]) == {1} and set(first) == {1, 2, 3, 4}
    before = balancer.cached_tokens
    assert [served_by(balancer, history + b"more") for history in histories] == first
    assert balancer.cached_tokens - before > 0.85 * len(histories) * len(histories[0]) / 4


def test_a_document_is_copied_only_once_it_has_been_asked_about_often():
    balancer, document = four_prefill_ranks(), b"d" * 4096
    first, _ = balancer.claim_path(prefix_of(document), ())
    first.weigh(10_000, 0)
    ports = [served_by(balancer, document + b"%d" % question) for question in range(4)]
    assert ports == [1, 1, 1, 2]


@pytest.mark.parametrize(
    ("labels", "tokens", "remembers"),
    [
        ('block_size="128",num_gpu_blocks="20",kv_cache_size_tokens="None"', 2560, False),
        ('block_size="128",num_gpu_blocks="20",kv_cache_size_tokens="9000"', 9000, True),
        ('enable_prefix_caching="False",kv_cache_size_tokens="9000"', 9000, False),
        ('block_size="128",num_gpu_blocks="None"', None, True),
        ('broken="', None, True),
    ],
)
def test_a_cache_forgets_what_its_engines_size_cannot_hold(labels, tokens, remembers):
    fleet = fleet_of(pod("decode-0", [1], None))
    balancer, (rank,) = Balancer(fleet), fleet.taking_prompts
    note_cache_size(rank, b"# HELP\nvllm:cache_config_info{%b} 1.0\n" % labels.encode())
    for letter in b"abcda":
        balancer.claim_path(prefix_of(bytes([letter]) * 4096), ())
    assert (rank.cache_tokens, balancer.cached_tokens > 0) == (tokens, remembers)


def test_a_prompt_larger_than_the_cache_leaves_its_model_alone():
    fleet = fleet_of(pod("decode-0", [1], None))
    balancer, fleet.taking_prompts[0].cache_tokens = Balancer(fleet), 2000
    for text in (b"a" * 2048, b"b" * 100_000, b"a" * 2048):
        balancer.claim_path(prefix_of(text), ())
    assert balancer.cached_tokens == 512


def test_all_cache_models_together_are_bounded(monkeypatch):
    monkeypatch.setattr("ascend_runtime.router.fleet.balancer.MOST_BLOCKS", 100)
    fleet = fleet_of(pod("decode-0", [1, 2, 3, 4], None))
    balancer = Balancer(fleet)
    for number in range(100):
        balancer.claim_path(prefix_of(b"%4d" % number * 1000), ())
    assert sum(len(rank.cache) for rank in fleet.taking_prompts) == 100


def test_the_most_blocks_fit_in_the_stated_memory():
    cache, blocks = CacheModel(), MOST_BLOCKS // 64
    tracemalloc.start()
    try:
        # A table that has dropped entries is at its largest.
        for first in range(2**31, 2**31 + 3 * blocks, 50):
            cache.add(list(range(first, first + 50)))
            cache.trim(math.inf, blocks)
        taken = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(cache) == blocks and 64 * taken < 96 * 2**20


def test_a_rank_that_just_failed_is_the_last_resort():
    fleet = fleet_of(pod("decode-0", [1, 2], None))
    balancer, (bad, good) = Balancer(fleet), fleet.routable_ranks("decode")
    suspect(bad)
    assert {balancer.claim_one([bad, good], ()).rank for _ in range(4)} == {good}
    assert balancer.claim_one([bad, good], [good]).rank is bad


def hashes_of(**body):
    return inference_of(
        CHAT, {"messages": [{"role": "user", "content": "x" * 999}]} | body, 1
    ).prefix


@pytest.mark.parametrize(
    "other", [{"cache_salt": "s"}, {"cache_salt": "s" * 999}, {"model": "sql"}, {"tools": [{}]}]
)
def test_the_salt_the_adapter_and_the_tools_are_part_of_a_prefix(other):
    assert hashes_of(temperature=0).hashes == hashes_of().hashes != []
    assert not set(hashes_of(**other).hashes) & set(hashes_of().hashes)


def test_an_image_counts_by_its_identity_and_not_by_its_size():
    def with_image(data):
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        return hashes_of(messages=[{"role": "user", "content": [image]}])

    small, large = with_image("A"), with_image("A" * 10**6)
    assert small.size == large.size and small.hashes != large.hashes


async def start_prefills(rig, count=4):
    prefills, decode = [await rig.engine() for _ in range(count)], await rig.engine()
    await rig.start()
    pods = [pod("prefill-0", [engine.port for engine in prefills]), pod("decode-0", [decode.port])]
    rig.set_pods(*pods)
    return prefills, decode, pods


@pytest.mark.asyncio
@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
async def test_a_conversations_next_turn_finds_its_history(rig, path):
    prefills, _, _ = await start_prefills(rig)
    for turn in range(3):
        for name in "abc":
            history = [{"role": "user", "content": name * 900}]
            for earlier in range(turn):
                history += [{"role": role, "content": str(earlier) * 300} for role in ROLES]
            field = "input" if path == RESPONSES else "messages"
            assert (await rig.post(path, **{field: history})).status == 200
    seen = [[body["messages"][0]["content"][0] for body in each.bodies] for each in prefills]
    assert sorted(seen) == [[], ["a"] * 3, ["b"] * 3, ["c"] * 3]
    cached = await rig.metric("cached_tokens_total", counted_by="router")
    assert 0.3 < cached / await rig.metric("prompt_tokens_total", counted_by="router") < 0.6


@pytest.mark.asyncio
async def test_the_engines_own_count_of_cached_tokens_is_exported(rig):
    prefill, decode = await rig.start_pair()
    prefill.cached_tokens, decode.cached_tokens = 2, 3
    await rig.post()
    await rig.until_metric(2, "cached_tokens_total", counted_by="engine")
    assert await rig.metric("prompt_tokens_total", counted_by="engine") == 3


@pytest.mark.asyncio
async def test_each_rank_is_asked_for_its_cache_once(rig):
    engine = await rig.engine()
    engine.metrics = lambda: 'vllm:cache_config_info{enable_prefix_caching="False"} 1'
    await rig.start()

    async def is_asked():
        rig.set_pods(pod("decode-0", [engine.port], None))
        return engine.scrapes and (await rig.post()).status == 200

    await until(is_asked)
    for _ in range(2):
        await rig.post(prompt="x" * 4000)
    assert (engine.scrapes, await rig.metric("cached_tokens_total")) == (1, 0)


@pytest.mark.asyncio
async def test_what_a_stream_has_generated_counts_as_held(rig, clock):
    _, decode = await rig.start_pair()
    decode.scripts = [{"gate": Gate(), "after": 100}]
    response = await rig.post(CHAT, stream=True, max_tokens=200)
    await response.content.readuntil(b"<103>")
    await clock.skip(1)
    assert await rig.metric("rank_load_tokens", role="decode", rank="most") > 4096 + 50


@pytest_asyncio.fixture
async def two_routers(rig):
    prefills, _, pods = await start_prefills(rig, 2)
    async with Rig() as peer:
        await peer.start()
        # The third has died, and is still listed.
        routers = [router_pod(port) for port in (rig.admin_port, peer.admin_port, *free_ports(1))]
        for each in (rig, peer):
            each.set_pods(*pods, *routers)
        yield peer, prefills


async def hold_one(rig, prefills, prompt):
    """Send a prompt that waits at a gate. The engine that has it is given before the other."""
    gate = Gate()
    for engine in prefills:
        engine.scripts = [{"gate": gate}]
    asking = asyncio.create_task(rig.post(prompt=prompt))
    await gate.reached.wait()
    first, second = sorted(prefills, key=lambda engine: not engine.bodies)
    second.scripts = []
    return asking, gate, first, second


@pytest.mark.asyncio
async def test_routers_that_choose_at_one_moment_take_different_ranks(rig, two_routers, clock):
    peer, prefills = two_routers
    for _ in range(2):
        await clock.skip(1)
        for router in (rig, peer):
            await router.until_metric(1, "peers")
    # From now on neither hears of the other's choice.
    for router in (rig, peer):
        router.set_pods(pod("decode-1", [engine.port for engine in prefills], pairing=None))
        assert (await router.post()).status == 200
    assert [len(engine.bodies) for engine in prefills] == [1, 1]


@pytest.mark.asyncio
async def test_routers_know_each_others_load_and_prefixes(rig, two_routers):
    peer, prefills = two_routers
    asking, gate, first, second = await hold_one(rig, prefills, "a" * 4094)
    await peer.until_metric(1024 + 128, "rank_load_tokens", role="prefill", rank="most")
    assert await rig.metric("rank_load_tokens", role="prefill", rank="most") == 1024 + 128
    for prompt in ("b", "c", "a" * 5000):
        await peer.post(prompt=prompt)
    assert [[body["prompt"][0] for body in each.bodies] for each in (first, second)] == [
        ["a", "a"],
        ["b", "c"],
    ]
    gate.opened.set()
    await asking
    await peer.until_metric(0, "rank_load_tokens")
    assert await rig.metric("peers") == await peer.metric("peers") == 1


@pytest.mark.asyncio
async def test_waits_at_one_router_make_another_copy_the_prefix(rig, two_routers):
    peer, prefills = two_routers
    asking, gate, first, second = await hold_one(rig, prefills, "a" * 4094 + "b" * 4096)
    for question in "123":
        await rig.post(prompt="a" * 4094 + question)
    await peer.until_metric(2048 + 128, "rank_load_tokens", role="prefill", rank="most")
    await peer.post(prompt="a" * 4094 + "4")
    assert (len(first.bodies), len(second.bodies)) == (4, 1)
    gate.opened.set()
    await asking


@pytest.mark.asyncio
async def test_hints_come_only_from_routers_and_lapse_with_their_sender(rig, clock):
    (engine,), _, pods = await start_prefills(rig, 1)
    peer, stranger = (rig.enter_context(socket.socket(type=socket.SOCK_DGRAM)) for _ in range(2))
    peer.bind(("127.0.0.1", 0))
    rig.set_pods(*pods, router_pod(peer.getsockname()[1]))

    def hint(sender, owed):
        return msgspec.msgpack.encode(Hint(sender, [(f"127.0.0.1:{engine.port}", owed, 0)], None))

    sent = (stranger, hint(1, 9)), (peer, b"\x93junk"), (peer, hint(2, -9)), (peer, hint(3, 500))
    for plug, datagram in sent:
        plug.sendto(datagram, ("127.0.0.1", rig.admin_port))
    await rig.until_metric(500, "rank_load_tokens", rank="most")
    await clock.skip(5)
    assert await rig.metric("rank_load_tokens") == await rig.metric("peers") == 0
