"""What every connector promises, checked on each."""

import pytest
import torch

from ascend_runtime.afd import connector
from ascend_runtime.afd.settings import AfdError
from ascend_sandbox.npu import waits
from ascend_sandbox.npu.settings import CHIP_VARIABLE
from tests.engine.instance import ports
from tests.engine.stars import run_members

LAYERS, WIDTH, ROW_LIMIT = 3, 64, 70
NPU = torch.device("npu:0")


@pytest.fixture(params=connector.CLASSES)
def join(request, monkeypatch):
    monkeypatch.setenv(CHIP_VARIABLE, "A3")  # the chip that has every connector
    port = next(ports)

    def joined(member, size, dtype=torch.float32, timeout=30, with_token_ids=False):
        ffn_group = connector.FfnGroup("127.0.0.1", port, member, size, timeout, ROW_LIMIT)
        rows = connector.Rows(LAYERS, WIDTH, dtype, NPU, with_token_ids)
        return connector.lookup(request.param)(ffn_group, rows)

    return joined


def rows_of(count, dtype, *identity):
    generator = torch.Generator().manual_seed(hash(identity) % 2**31)
    return torch.randint(-60, 60, (count, WIDTH), generator=generator).to(NPU, dtype)


def fault_of(link):
    check = link.check()
    return check and check.fault(check.words.tolist())


def double_layers(link, stages):
    received = []
    for layer in range(LAYERS):
        for stage in range(stages):
            received.append(link.receive(stage, layer).clone())
            link.send(stage, layer, received[-1] * 2)
    link.join()
    return received


def double_everything(link, transaction, counts):
    link.begin(transaction, counts)
    received = double_layers(link, len(counts))
    return fault_of(link) or [rows.tolist() for rows in received]


def send_layers(link, rows):
    answers = []
    for layer in range(LAYERS):
        link.send(0, layer, rows)
        answers.append(link.receive(0, layer).clone())
    return answers


def send_everything(link, transaction, announced, rows):
    link.begin(transaction, ((announced,),))
    send_layers(link, rows.to(NPU))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_unequal_peers_and_stages_over_several_transactions(join, dtype):
    # For each transaction and stage, the rows of the two attention ranks.
    transactions = [((3, 1), (4, ROW_LIMIT)), ((1, 2),), ((5, 5), (1, 1))]

    def ffn():
        link = join(0, 3, dtype)
        seen = [double_everything(link, *each) for each in enumerate(transactions, start=1)]
        link.close()
        return seen

    def attention(member):
        link = join(member, 3, dtype)
        for transaction, counts in enumerate(transactions, start=1):
            link.begin(transaction, tuple((stage[member - 1],) for stage in counts))
            for layer in range(LAYERS):
                sent = [
                    rows_of(stage[member - 1], dtype, transaction, layer, index, member)
                    for index, stage in enumerate(counts)
                ]
                # Both stages go out before either answer is awaited.
                for stage, rows in enumerate(sent):
                    link.send(stage, layer, rows)
                for stage, rows in enumerate(sent):
                    assert torch.equal(link.receive(stage, layer), rows * 2)
            assert not fault_of(link)
        link.close()

    seen, *others = run_members(ffn, lambda: attention(1), lambda: attention(2))
    assert others == [None, None]
    assert not [fault for fault in seen if isinstance(fault, str)]
    joined = torch.cat([rows_of(4, dtype, 1, 0, 1, 1), rows_of(ROW_LIMIT, dtype, 1, 0, 1, 2)])
    assert seen[0][1] == joined.tolist()


@pytest.mark.parametrize("given", [0, 2])
def test_rows_not_given_arrive_as_zeros(join, given):
    def ffn():
        link = join(0, 2)
        double_everything(link, 1, ((5,),))
        return double_everything(link, 2, ((5,),))

    def attention():
        link = join(1, 2)
        send_everything(link, 1, 5, torch.full((5, WIDTH), torch.nan))
        send_everything(link, 2, 5, torch.ones(given, WIDTH))

    received, _ = run_members(ffn, attention)
    assert received == [[[1] * WIDTH] * given + [[0] * WIDTH] * (5 - given)] * LAYERS


def test_token_ids_arrive_in_the_order_of_their_rows_and_outlast_the_layers(join):
    transactions = [((3, 1), (4, ROW_LIMIT)), ((2, 5),)]

    def ids_of(count, *identity):
        """The last row is padding. The ids need all of their bits."""
        return [2**31 - 1 - hash((row, *identity)) % 2**20 for row in range(count - 1)]

    def ffn():
        link, seen = join(0, 3, torch.bfloat16, with_token_ids=True), []
        for transaction, counts in enumerate(transactions, start=1):
            link.begin(transaction, counts)
            ids = []
            for layer in range(LAYERS):
                for stage in range(len(counts)):
                    rows = link.receive(stage, layer)
                    if layer == 0:
                        ids.append(link.receive_token_ids(stage))
                    link.send(stage, layer, rows * 2)
            link.join()
            seen.append(fault_of(link) or [each.tolist() for each in ids])
        return seen

    def attention(member):
        link = join(member, 3, torch.bfloat16, with_token_ids=True)
        for transaction, counts in enumerate(transactions, start=1):
            own = [stage[member - 1] for stage in counts]
            link.begin(transaction, tuple(zip(own)))
            for stage, count in enumerate(own):
                ids = torch.tensor(ids_of(count, stage, member), dtype=torch.int32)
                link.send_token_ids(stage, ids.to(NPU))
            for layer in range(LAYERS):
                sent = [rows_of(count, torch.bfloat16, layer, member) for count in own]
                for stage, rows in enumerate(sent):
                    link.send(stage, layer, rows)
                for stage, rows in enumerate(sent):
                    assert torch.equal(link.receive(stage, layer), rows * 2)

    seen, *others = run_members(ffn, lambda: attention(1), lambda: attention(2))
    assert others == [None, None]
    assert seen == [
        [
            [*ids_of(first, stage, 1), 0, *ids_of(second, stage, 2), 0]
            for stage, (first, second) in enumerate(counts)
        ]
        for counts in transactions
    ]


def test_no_method_waits_for_the_device(join):
    def member(number, work):
        link, rows = join(number, 2), rows_of(4, torch.float32)
        with waits.counted() as counted:
            link.begin(1, ((4,),))
            work(link, rows)
            link.check()
        return counted

    assert run_members(
        lambda: member(0, lambda link, _rows: double_layers(link, 1)),
        lambda: member(1, send_layers),
    ) == [[], []]


def test_rows_of_another_transaction_are_a_fault_on_the_ffn(join):
    fault, _ = run_members(
        lambda: double_everything(join(0, 2, timeout=3), 7, ((4,),)),
        lambda: send_everything(join(1, 2, timeout=3), 8, 4, torch.ones(4, WIDTH)),
    )
    assert "'transaction': 8" in fault and "announced" in fault


def test_fewer_rows_than_announced_are_a_fault_on_the_ffn(join):
    def ffn():
        link = join(0, 2, timeout=3)
        link.begin(7, ((4,),))
        for layer in range(LAYERS):
            link.send(0, layer, link.receive(0, layer)[:3])
        link.join()
        return fault_of(link)

    fault, _ = run_members(
        ffn, lambda: send_everything(join(1, 2, timeout=3), 7, 3, torch.ones(3, WIDTH))
    )
    assert "'rows': 3" in fault and "announced" in fault


def test_unknown_connector_is_named():
    with pytest.raises(AfdError, match="no connector 'RDMA'"):
        connector.lookup("RDMA")
