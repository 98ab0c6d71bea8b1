"""No connector lets two streams use the same memory without a wait between them."""

import pytest
import torch

from ascend_runtime.afd import connector
from ascend_sandbox.npu import races
from ascend_sandbox.npu.settings import CHIP_VARIABLE
from tests.engine.instance import ports
from tests.engine.stars import LINKS, run_members

ROWS = connector.Rows(3, 64, torch.float32, torch.device("npu:0"))
COUNTS = ((3, 1), (2, 4))
TRANSFERS = {"P2P": "recv", "CAMP2P": "ais.window_collect.default"}


def ffn_step(link, receive):
    for layer in range(ROWS.layers):
        for stage in range(connector.STAGES):
            link.send(stage, layer, receive(stage, layer) * 2)
    link.join()


def attention_step(link, receive):
    """As under DBO, one half's rows are away while the other half computes."""
    member = link.ffn_group.member
    for stage, counts in enumerate(COUNTS):
        link.send(stage, 0, torch.ones(counts[member - 1], ROWS.width, device=ROWS.device))
    for layer in range(ROWS.layers):
        for stage in range(connector.STAGES):
            rows = receive(stage, layer) + 1
            if layer + 1 < ROWS.layers:
                link.send(stage, layer + 1, rows)
    link.join()


def checked_members(name, fabric="HCCS", *, receiving_stream):
    """Each member's races and launches over two eager transactions and two replayed ones."""
    port = next(ports)

    def member(number):
        group = connector.FfnGroup("127.0.0.1", port, number, 3, 120, 8)
        link, graph = connector.lookup(name)(group, ROWS), torch.npu.NPUGraph()
        step = attention_step if number else ffn_step
        counts = tuple((each[number - 1],) for each in COUNTS) if number else COUNTS

        def receive(stage, layer):
            with torch.npu.stream(receiving_stream):
                return link.receive(stage, layer)

        link.begin(0, counts)
        with torch.npu.graph(graph):
            step(link, link.receive)
        with races.checked() as check:
            for transaction in (1, 2, 3, 4):
                link.begin(transaction, counts)
                graph.replay() if transaction % 2 == 0 else step(link, receive)
                if verification := link.check():
                    assert verification.fault(verification.words.tolist()) is None
        return check.races, check.launches

    outcomes = run_members(
        *(lambda number=number: member(number) for number in range(3)),
        variables={CHIP_VARIABLE: "A3"},
        fabric=fabric,
    )
    assert not [each for each in outcomes if isinstance(each, Exception)]
    return outcomes


@pytest.mark.parametrize(("name", "fabric"), LINKS)
def test_no_race_in_eager_or_replayed_transactions(name, fabric):
    for peers, (found, launches) in zip(
        (2, 1, 1), checked_members(name, fabric, receiving_stream=None), strict=True
    ):
        assert found == []
        assert launches[TRANSFERS[name]] == 4 * ROWS.layers * connector.STAGES * peers


def test_an_ffns_receives_in_the_order_of_a_capture_are_no_race(monkeypatch):
    """The emulator replays on one stream, so a graph's own streams show only in an eager step."""
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)
    assert [found for found, _ in checked_members("P2P", receiving_stream=None)] == [[]] * 3


@pytest.mark.parametrize("name", connector.CLASSES)
def test_receiving_on_a_stream_that_nothing_waits_for_is_a_race(name):
    for found, _ in checked_members(name, receiving_stream=torch.npu.Stream()):
        assert any("reads what" in race and "writes on another stream" in race for race in found)
