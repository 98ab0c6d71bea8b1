"""The CAMP2P connector beyond the contract: its windows, and its counters under replay."""

import os

import pytest
import torch

from ascend_runtime import ops
from ascend_runtime.afd import connector
from ascend_runtime.afd.camp2p import CAMP2pAFDConnector
from ascend_runtime.afd.settings import AfdError
from ascend_runtime.ops import library
from ascend_sandbox.npu import settings
from tests.engine.instance import ports
from tests.engine.stars import run_members

WIDTH = 1024
ROWS = connector.Rows(2, WIDTH, torch.float32, torch.device("npu:0"))
A3 = {settings.CHIP_VARIABLE: "A3"}


def join(port, member, timeout=30, row_limit=8):
    group = connector.FfnGroup("127.0.0.1", port, member, 2, timeout, row_limit)
    return CAMP2pAFDConnector(group, ROWS)


def fault(link):
    check = link.check()
    return check.fault(check.words.tolist())


def double(link):
    for layer in range(ROWS.layers):
        for stage in (0, 1):
            link.send(stage, layer, 2 * link.receive(stage, layer))


def through_every_layer(link, halves):
    for layer in range(ROWS.layers):
        for stage, rows in enumerate(halves):
            link.send(stage, layer, rows)
        halves = [link.receive(stage, layer) for stage in (0, 1)]
    return torch.stack(halves)


def serve_once(link, count):
    link.begin(1, ((count,), (count,)))
    double(link)
    return fault(link)


def ask_once(link, count):
    link.begin(1, ((count,), (count,)))
    sent = torch.randn(2, count, WIDTH)
    answer = through_every_layer(link, sent)
    return fault(link) or torch.equal(answer, 4 * sent)


@pytest.mark.parametrize(("row_limit", "mebibytes"), [(255, 2), (256, 4)])
def test_a_window_is_just_large_enough_for_the_most_rows(row_limit, mebibytes):
    port = next(ports)

    def attention():
        link = join(port, 1, row_limit=row_limit)
        return ask_once(link, row_limit), link._inboxes[0][0].memory.untyped_storage().nbytes()

    assert run_members(
        lambda: serve_once(join(port, 0, row_limit=row_limit), row_limit),
        attention,
        variables=A3 | {"HCCL_BUFFSIZE": "100"},
    ) == [None, (True, mebibytes * 2**20)]


def test_pods_outside_a_superpod_fail_to_start_with_advice():
    port = next(ports)

    def in_pod(member):
        os.environ["HCCL_IF_IP"] = f"10.244.0.{member + 2}"
        join(port, member)

    variables = A3 | {settings.FABRIC_VARIABLE: "roce"}
    for error in run_members(lambda: in_pod(0), lambda: in_pod(1), variables=variables):
        assert isinstance(error, AfdError)
        assert "HCCL error 2. Attention and FFN pods must be in one configured" in str(error)


def test_windows_smaller_than_asked_for_end_the_start(monkeypatch):
    small = [torch.zeros(9000, dtype=torch.uint8)] * 2
    monkeypatch.setattr(library.load(), "open_windows", lambda *_: small)
    port = next(ports)
    for error in run_members(lambda: join(port, 0), lambda: join(port, 1), variables=A3):
        assert isinstance(error, AfdError)
        assert "windows of 73728 bytes, and got 9000" in str(error)


def test_attention_gives_up_on_an_ffn_that_has_gone():
    port = next(ports)

    def attention():
        link = join(port, 1)
        link._transfers._timeout = 1  # only now, so that a slow start cannot reach it
        return ask_once(link, 4)

    _, said = run_members(lambda: join(port, 0).close(), attention, variables=A3)
    assert "from the FFN, stage 0 timed out after 1 s" in said


def test_what_a_window_held_before_is_never_taken_for_rows(monkeypatch):
    lay_out, port = CAMP2pAFDConnector._lay_out, next(ports)

    def on_used_windows(link, memories, *sizes):
        memories[link.ffn_group.member].view(torch.int32).fill_(1)  # the first sequence number
        lay_out(link, memories, *sizes)
        link._transfers._timeout = 0.2

    monkeypatch.setattr(CAMP2pAFDConnector, "_lay_out", on_used_windows)
    said, _ = run_members(
        lambda: serve_once(join(port, 0), 1), lambda: join(port, 1).close(), variables=A3
    )
    assert "Waiting for" in said


def test_windows_leave_no_files(monkeypatch, tmp_path):
    monkeypatch.setenv(settings.WINDOWS_VARIABLE, str(tmp_path))
    port = next(ports)
    assert run_members(
        lambda: serve_once(join(port, 0), 1), lambda: ask_once(join(port, 1), 1), variables=A3
    ) == [None, True]
    assert list(tmp_path.iterdir()) == []


def captured(link, work):
    """Return a function that replays `work`, and gives its result."""
    link.begin(0, ((3,), (3,)))
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        result = work()
    return lambda: graph.replay() or result


def replaying_pair(ffn_steps, attention_steps):
    """Run each side's steps, given as (transaction, whether it replays), and say how each went."""
    port = next(ports)

    def ffn():
        link, faults = join(port, 0), []
        replay = captured(link, lambda: double(link))
        for transaction, replays in ffn_steps:
            link.begin(transaction, ((3,), (3,)))
            replay() if replays else double(link)
            faults.append(fault(link))
        return faults

    def attention():
        link, outcomes = join(port, 1), []
        sent = torch.zeros(2, 3, WIDTH, device=ROWS.device)
        # Long enough for a slow FFN, where the test expects an answer to every step.
        link._transfers._timeout = 30 if ffn_steps[-1][0] == attention_steps[-1][0] else 5
        replay = captured(link, lambda: through_every_layer(link, sent))
        for transaction, replays in attention_steps:
            sent.normal_()
            link.begin(transaction, ((3,), (3,)))
            answer = replay() if replays else through_every_layer(link, sent)
            outcomes.append(fault(link) or torch.equal(answer, 4 * sent))
        return outcomes

    return run_members(ffn, attention, variables=A3)


def test_replays_and_eager_steps_follow_each_other_in_any_order():
    ffn = list(enumerate([True, True, False, True, False, True], start=1))
    attention = list(enumerate([True, True, False, False, True, True], start=1))
    assert replaying_pair(ffn, attention) == [[None] * 6, [True] * 6]


def test_a_replay_checks_the_transaction_of_its_own_step_and_answers_nothing_after_a_fault():
    ffn, attention = replaying_pair([(1, True), (2, True)], [(1, True), (3, True)])
    assert (ffn[0], attention[0]) == (None, True)
    found, due = ffn[1].split("arrived from the FFN's attention peer 1, stage 0")
    assert "'transaction': 3" in found and "'transaction': 2" in due
    assert "Waiting for {'transaction': 3, 'layer': 0" in attention[1]


def test_a_replay_never_takes_the_rows_of_the_replay_before_it():
    """The stamps are equal here, so only the sequence number tells the two steps apart."""
    port = next(ports)

    def attention():
        link = join(port, 1)
        link.begin(1, ((3,),))
        link.send(0, 0, torch.ones(3, WIDTH))
        link._store.set("posted", "")
        link._store.wait(["done"])

    def ffn():
        link = join(port, 0)
        link._transfers._timeout = 0.2
        replay = captured(link, lambda: link.receive(0, 0))
        link._store.wait(["posted"])
        link.begin(1, ((3,),))
        seen = [(replay().unique().tolist(), fault(link)) for _ in range(2)]
        link._store.set("done", "")
        return seen

    (first, second), _ = run_members(ffn, attention, variables=A3)
    assert first == ([1], None)
    assert second[0] == [0] and "timed out" in second[1]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({settings.CHIP_VARIABLE: "A2"}, "CAMP2P needs an A3, and this is Ascend910B1"),
        (A3 | {ops.DIRECTORY_VARIABLE: ""}, "This image has no AscendC operators"),
    ],
)
def test_refusals_come_before_any_peer_is_awaited(variables, message):
    (error,) = run_members(lambda: join(next(ports), 0), variables=variables)
    assert isinstance(error, AfdError)
    assert message in str(error)
