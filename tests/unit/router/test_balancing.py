"""Which ranks are routable, and which of them get a request."""

from collections import Counter

import pytest

from ascend_runtime import contract
from ascend_runtime.router.fleet.balancer import Balancer, suspect
from ascend_runtime.router.fleet.ranks import Fleet
from tests.support.router_pods import by_uid, pod


def fleet_of(*pods):
    fleet = Fleet()
    fleet.update(by_uid(pods))
    return fleet


def four_prefill_ranks():
    return Balancer(fleet_of(pod("prefill-0", [1, 2, 3, 4]), pod("decode-0", [5])))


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
    paths = [balancer.claim_path(b"", ()) for _ in range(12)]
    assert all(prefill.rank.pairing == decode.rank.pairing for prefill, decode in paths)
    assert Counter(c.rank.port for path in paths for c in path) == dict.fromkeys(range(1, 7), 4)
    fleet.update(by_uid(pods))
    paths[1][1].release()
    assert balancer.claim_path(b"", ())[1].rank is paths[1][1].rank


def test_a_long_prompt_weighs_more():
    balancer = four_prefill_ranks()
    busy = balancer.claim_path(b"x" * 100_000, ())[0].rank
    assert busy not in [balancer.claim_path(b"", ())[0].rank for _ in range(12)]


def test_shared_prefixes_stay_on_their_rank_and_others_spread():
    balancer, ports = four_prefill_ranks(), {letter: set() for letter in "abc"}
    for turn in range(15):
        letter = "abc"[turn % 3]
        prefill, _ = balancer.claim_path(f"{letter * 2000}{str(turn) * 300}".encode(), ())
        ports[letter].add(prefill.rank.port)
        prefill.release()
    assert ports == {"a": {1}, "b": {2}, "c": {3}}


def test_a_shared_prefix_yields_to_load():
    balancer = four_prefill_ranks()
    ports = [balancer.claim_path(b"a" * 2000, ())[0].rank.port for _ in range(40)]
    assert ports[:3] == [1, 1, 1]
    assert min(Counter(ports)[port] for port in range(1, 5)) >= 7


def test_a_rank_that_just_failed_is_the_last_resort():
    fleet = fleet_of(pod("decode-0", [1, 2], None))
    balancer, (bad, good) = Balancer(fleet), fleet.routable_ranks("decode")
    suspect(bad)
    assert {balancer.claim_one([bad, good], ()).rank for _ in range(4)} == {good}
    assert balancer.claim_one([bad, good], [good]).rank is bad
