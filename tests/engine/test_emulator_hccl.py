"""HCCL's own rules, MC2 and the race check, between processes with no engine."""

import faulthandler
import os
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch_npu

from ascend_sandbox.npu import races, settings
from ascend_sandbox.npu.streams import GraphError
from tests.engine.instance import Processes, ports
from tests.engine.stars import FABRICS, run_members

npu = torch.npu


def members(work, timeout=120, variables=({}, {})):
    """`work(rank, group)` for each rank of one HCCL group."""
    port = next(ports)

    def member(rank):
        os.environ.update({settings.CHIP_VARIABLE: "A3"} | variables[rank])
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0)
        dist.init_process_group("hccl", store=store, rank=rank, world_size=2)
        # Joining has no deadline of the test's, however slow the machine is.
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=timeout))
        result = work(rank, group)
        dist.barrier()
        return result

    return [lambda rank=rank: member(rank) for rank in (0, 1)]


def rows(value=0.0):
    return torch.full((4,), value, device="npu")


def open_both_directions(rank, group):
    for sender in (0, 1):
        (dist.send if rank == sender else dist.recv)(rows(), 1 - rank, group)


def exchange(rank, group, *, send_first):
    mine, theirs = rows(rank + 1.0), rows()
    calls = [(dist.isend, mine), (dist.irecv, theirs)][:: 1 if send_first else -1]
    for work in [call(tensor, 1 - rank, group) for call, tensor in calls]:
        work.wait()
    return theirs


def first_rank_ends(work):
    """The exit status and log of rank 0, in a group whose timeout is 3 s."""
    with Processes() as processes:
        first, _ = (
            processes.fork(str(rank), {}, member)
            for rank, member in enumerate(members(work, timeout=3))
        )
        first.join(120)
        return first.exitcode, processes.log("0")


def test_parts_of_different_sizes_are_gathered():
    def work(rank, group):
        whole = torch.zeros(3, device="npu")
        parts = list(whole.tensor_split(2))
        dist.all_gather(parts, torch.full_like(parts[rank], rank + 1.0), group)
        return whole.tolist()

    assert run_members(*members(work)) == [[1.0, 1.0, 2.0]] * 2


def test_mirrored_transfers_arrive():
    def work(rank, group):
        return exchange(rank, group, send_first=rank == 0)[0].item()

    assert run_members(*members(work)) == [2, 1]


def test_two_ranks_that_both_send_first_hang_until_the_watchdog_aborts():
    def work(rank, group):
        faulthandler.disable()
        open_both_directions(rank, group)
        if rank:  # It must outlast rank 0's watchdog.
            queued = [dist.isend(rows(), 0, group), dist.irecv(rows(), 0, group)]
            time.sleep(120 * len(queued))
        exchange(rank, group, send_first=True)

    status, log = first_rank_ends(work)
    assert status == -signal.SIGABRT
    assert "watchdog: A send with rank 1 ran past its group's timeout" in log


def test_first_use_of_each_direction_blocks_the_host():
    def work(rank, group):
        (dist.recv if rank else dist.send)(rows(), 1 - rank, group)
        if rank == 0:
            os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
            with pytest.raises(RuntimeError, match="first transfer from rank 1 to rank 0 blocks"):
                dist.irecv(rows(), 1, group)
            # The direction that is open takes a send that nobody receives yet.
            return dist.isend(rows(), 1, group) is not None
        return True

    assert run_members(*members(work)) == [True, True]


def test_captured_transfers_travel_at_each_replay_and_the_watchdog_skips_them():
    def work(rank, group):
        mine, theirs, graph = rows(), rows(), npu.NPUGraph()
        with npu.graph(graph):
            calls = [(dist.isend, mine), (dist.irecv, theirs)][:: -1 if rank else 1]
            for transfer in [call(tensor, 1 - rank, group) for call, tensor in calls]:
                transfer.wait()
            total = theirs + 0
            dist.all_reduce(total)
        seen = []
        for step in (1, 2):
            mine.fill_(10 * step + rank)
            time.sleep(4 if rank == step else 0)
            graph.replay()
            seen.append((theirs[0].item(), total[0].item()))
        with pytest.raises(GraphError, match="transfer that nothing waits for"):  # noqa: SIM117
            with npu.graph(npu.NPUGraph()):
                dist.isend(mine, 1 - rank, group)
        return seen

    assert run_members(*members(work, timeout=3)) == [[(11, 21), (21, 41)], [(10, 21), (20, 41)]]


def captured(operation):
    graph = npu.NPUGraph()
    with npu.graph(graph):
        operation()
    return graph


def one_way(rank, group):
    (dist.recv if rank else dist.send)(LASTING, 1 - rank, group)


def summed(_rank, group):
    dist.all_reduce(LASTING, group=group)


LASTING = rows(1.0)


@pytest.mark.parametrize(("fabric", "together"), [("HCCS", 0), ("HCCS", 1), ("RoCE", 1)])
@pytest.mark.parametrize("operation", [one_way, summed])
def test_a_capture_blocks_for_its_peer_once_over_hccs_and_always_over_roce(
    operation, fabric, together
):
    def work(rank, group):
        operation(rank, group)
        for _ in range(together):
            captured(lambda: operation(rank, group)).replay()
        if rank == 0:
            os.environ["HCCL_CONNECT_TIMEOUT"] = "1"
            try:
                captured(lambda: operation(rank, group))
            except RuntimeError as error:
                return str(error)
        return "captured"

    alone = run_members(*members(work), fabric=fabric)[0]
    assert ("blocks until" in alone) == (fabric == "RoCE" or not together), alone


@pytest.mark.parametrize(
    ("operation", "fabric", "other"),
    [
        *((one_way, fabric, "eager") for fabric in FABRICS),
        (one_way, "RoCE", "second graph"),
        (summed, "RoCE", "eager"),
    ],
)
def test_a_replay_meets_only_what_was_captured_with_it(operation, fabric, other):
    def work(rank, group):
        operation(rank, group)
        first, second = (captured(lambda: operation(rank, group)) for _ in range(2))
        first.replay()
        os.environ["HCCL_EXEC_TIMEOUT"] = "1"
        with pytest.raises(RuntimeError, match=r"Timed out|Connection (closed|reset)"):
            if rank == 0:
                first.replay()
            elif other == "eager":
                operation(rank, group)
            else:
                second.replay()

    unwatched = [{"HCCL_ASYNC_ERROR_HANDLING": "0"}] * 2
    assert run_members(*members(work, 3, unwatched), fabric=fabric) == [None, None]


def communicator(rank, group):
    return group._get_backend(torch.device("npu")).get_hccl_comm_name(rank)


@pytest.mark.parametrize(
    ("second_address", "chip", "fabric", "outcome"),
    [
        ("10.0.0.1", "A2", "", "windows"),
        ("10.0.0.2", "A3", "superpod", "windows"),
        ("10.0.0.2", "A3", "roce", "no windows"),
        ("10.0.0.2", "A2", "superpod", "refused"),
    ],
)
def test_a_server_is_known_by_its_address(second_address, chip, fabric, outcome):
    shared = {settings.CHIP_VARIABLE: chip, settings.FABRIC_VARIABLE: fabric}
    variables = [shared | {"HCCL_IF_IP": address} for address in ("10.0.0.1", second_address)]
    name = run_members(*members(communicator, variables=variables))[0]
    if outcome == "refused":
        assert "takes 10.0.0.1 and 10.0.0.2 for different servers" in str(name)
    else:
        assert name.endswith("!") == (outcome == "no windows")


EXPERTS = 4


def through_experts(rank, group, x, ids, **options):
    """Dispatch and combine, where expert `e` multiplies by `e + 1` and every weight is a half."""
    common = {
        "group_ep": communicator(rank, group),
        "ep_world_size": 2,
        "ep_rank_id": rank,
        "moe_expert_num": EXPERTS,
        **options,
    }
    arrived, _, assist, counts, sent, *_ = torch_npu.npu_moe_distribute_dispatch_v2(
        x, ids, expert_token_nums_type=0, **common
    )
    local = (torch.arange(len(arrived), device="npu") >= counts[0]).unsqueeze(1)
    weights = torch.full(ids.shape, 0.5, device="npu")
    answers = arrived * (2 * rank + local + 1)
    return torch_npu.npu_moe_distribute_combine_v2(answers, ids, assist, sent, weights, **common)


def batch(count, width=8):
    ids = torch.rand(count, EXPERTS, device="npu").topk(2).indices.int()
    return torch.randint(-9, 9, (count, width), device="npu").float(), ids


def test_mc2_takes_rows_to_their_experts_and_back():
    def work(rank, group):
        torch.manual_seed(rank)

        def expected(x, ids):
            return x * (ids + 1).sum(dim=1, keepdim=True) / 2

        x, ids = batch(3 + rank)
        assert torch.equal(through_experts(rank, group, x, ids, global_bs=12), expected(x, ids))

        (x, ids), graph = batch(5), npu.NPUGraph()
        mask = torch.arange(5, device="npu") < 2 + rank
        with npu.graph(graph):
            replayed = through_experts(rank, group, x, ids, x_active_mask=mask)
        ids.copy_(batch(5)[1])
        graph.replay()
        assert torch.equal(replayed[mask], expected(x, ids)[mask])
        assert replayed[~mask].isnan().all()

    assert run_members(*members(work)) == [None, None]


def test_mc2_refuses_what_its_kernel_does():
    def work(rank, group):
        def refusal(count, width=8, **options):
            with pytest.raises(RuntimeError, match="npu_moe_distribute_dispatch_v2") as caught:
                through_experts(rank, group, *batch(count, width), **options)
            return str(caught.value)

        assert "needs equal batches or one global_bs, and got [3, 4] rows" in refusal(3 + rank)
        assert "takes 1 to 512 rows, not 513" in refusal(513)
        assert "takes 1 to 512 rows, not 0" in refusal(0)
        assert "which global_bs=4 does not hold" in refusal(3, global_bs=4)
        # A row of 7,168 takes 14,848 bytes at each of 4 experts and 14,336 for each of 2 answers,
        # twice over: 176,128 bytes, so 2 MiB hold 11 rows.
        os.environ["HCCL_BUFFSIZE"] = "2"
        through_experts(rank, group, *batch(11, 7168))
        assert "needs an HCCL_BUFFSIZE of 3, and has 2" in refusal(12, 7168)
        assert "needs an HCCL_BUFFSIZE of 3" in refusal(1, 7168, global_bs=24)
        # An A2 takes 4 MiB, and 4 bytes a value at 2 experts for each of 2 ranks: 114,688 a row.
        os.environ.update({settings.CHIP_VARIABLE: "A2", "HCCL_BUFFSIZE": "5"})
        through_experts(rank, group, *batch(9, 7168))
        assert "needs an HCCL_BUFFSIZE of 6, and has 5" in refusal(10, 7168)
        assert "takes 1 to 256 rows, not 257" in refusal(257)

    assert run_members(*members(work)) == [None, None]


@pytest.mark.parametrize("order", ["none", "stream", "event", "host"])
def test_race_check_finds_a_missing_wait(order):
    x, side = rows(), npu.Stream()
    with races.checked() as check:
        with npu.stream(side):
            x[:3].add_(1)
            done = side.record_event()
        x[3:].add_(1)
        assert check.races == []
        {
            "none": lambda: None,
            "stream": lambda: npu.current_stream().wait_stream(side),
            "event": done.wait,
            "host": side.synchronize,
        }[order]()
        x[2:].sum()
    found = ["aten.sum.default reads what aten.add_.Tensor writes on another stream"]
    assert check.races == (found if order == "none" else [])
