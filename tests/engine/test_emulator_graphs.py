"""The emulated graph's rules and the count of host waits, with no engine."""

import threading

import pytest
import torch

from ascend_runtime.ops import library
from ascend_sandbox.npu import waits
from ascend_sandbox.npu.streams import GraphError

npu = torch.npu


@pytest.fixture(autouse=True, params=[torch.no_grad, torch.inference_mode])
def grad_mode(request):
    # Operators reach the recorder whole in one mode, and decomposed in the other.
    with request.param():
        yield


def ones():
    return torch.ones(4, device="npu")


def captured(body, **options):
    graph = npu.NPUGraph()
    with npu.graph(graph, **options):
        result = body()
    return graph, result


def test_asking_for_a_data_type_waits_for_nothing():
    assert captured(lambda: torch.promote_types(torch.bfloat16, torch.float32))[1] is torch.float32


def test_replay_runs_no_python_reads_live_memory_and_keeps_host_arguments():
    x, total, ran, factor = ones(), ones(), [], [2]

    def body():
        ran.append(True)
        total.add_(1)
        return (x + 0) * factor[0]

    graph, y = captured(body)
    assert total[0] == 1 and y.isnan().all()
    x.fill_(5)
    factor[0] = 100
    graph.replay()
    graph.replay()
    assert (ran, total[0], y[0]) == ([True], 3, 10)


def test_a_buffer_on_the_device_is_the_devices_even_if_it_was_asked_to_be_pinned():
    on_device = torch.ones(4, device="npu", pin_memory=True)
    graph, y = captured(lambda: on_device + 1)
    graph.replay()
    assert y[0] == 2
    on_host = torch.ones(4, pin_memory=True)
    with pytest.raises(GraphError, match="host's memory"):
        captured(lambda: on_device + on_host)


def test_freed_address_and_reset_graph_raise():
    held = [ones()]
    graph, _ = captured(lambda: held[0] + 1)
    graph.replay()
    held.clear()
    with pytest.raises(GraphError, match=r"aten.add.* shape \(4,\) that has been freed"):
        graph.replay()
    graph.reset()
    with pytest.raises(GraphError, match="needs a captured graph"):
        graph.replay()


def wait_for_event():
    npu.current_stream().record_event().synchronize()


WAITS = {
    "item": lambda x, host: x.sum().item(),
    "tolist": lambda x, host: (x + 1).tolist(),
    "cpu": lambda x, host: x.cpu(),
    "to host": lambda x, host: x.to(host.device),
    "to device": lambda x, host: host.to(x.device),
    "truth": lambda x, host: bool(x[0]),
    "mask": lambda x, host: x[x > 0],
    "nonzero": lambda x, host: x.nonzero(),
    "repeats": lambda x, host: x.repeat_interleave(x.long()),
    "copy in": lambda x, host: x.copy_(host * 2),
    "copy out": lambda x, host: host.copy_(x),
    "assignment": lambda x, host: x.__setitem__(slice(2), host[:2]),
    "list": lambda x, host: torch.tensor([1.0], device=x.device),
    "keyword": lambda x, host: torch.tensor(data=[1.0], device="npu"),
    "device": lambda x, host: npu.synchronize(),
    "stream": lambda x, host: npu.current_stream().synchronize(),
    "event": lambda x, host: wait_for_event(),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_host_wait_is_counted_and_raises_in_capture(wait):
    x, host = ones(), torch.ones(4)
    with waits.counted() as seen:
        wait(x, host)
    assert [each.place.partition(":")[0] for each in seen] == [__file__]
    with pytest.raises(GraphError, match="host wait for the device during capture"):
        captured(lambda: wait(x, host))


def test_compiled_code_may_ask_for_a_size_during_capture():
    x, sizes = ones(), []
    captured(lambda: sizes.append(torch.ops.aten.sym_size.int(x, 0)))
    assert sizes == [len(x)]


def test_host_work_and_copies_that_do_not_block_are_no_waits():
    x, pinned = ones(), torch.arange(4.0).pin_memory()

    def body():
        x.copy_(pinned, non_blocking=True)
        x[x > 2] = 7
        return (torch.from_numpy(pinned.numpy()) + torch.ones(4)).max().item()

    with waits.counted() as seen:
        assert body() == 4
    assert seen == []
    graph, largest = captured(body)
    pinned.add_(1)
    graph.replay()
    assert (largest, x.tolist()) == (4, [1, 2, 7, 7])


def test_default_stream_cannot_be_captured():
    with pytest.raises(GraphError, match="default stream"):
        captured(ones, stream=npu.default_stream())


@pytest.mark.parametrize("rejoin", ["last", "too early", "never"])
def test_side_stream_must_rejoin(rejoin):
    x, side = ones(), npu.Stream()

    def body():
        side.wait_stream(npu.current_stream())
        if rejoin == "too early":
            npu.current_stream().wait_stream(side)
        with npu.stream(side):
            x.add_(1)
        if rejoin == "last":
            npu.current_stream().wait_stream(side)

    if rejoin == "last":
        captured(body)[0].replay()
        assert x[0] == 2
    else:
        with pytest.raises(GraphError, match="side stream that never rejoined"):
            captured(body)


def test_capture_follows_its_stream_into_other_threads():
    x, inference = ones(), torch.is_inference_mode_enabled()

    def add_on(stream, amount):
        def work():
            with npu.stream(stream), torch.inference_mode(inference):
                x.add_(amount)

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()

    graph, _ = captured(lambda: (add_on(npu.current_stream(), 10), add_on(npu.Stream(), 100)))
    assert x[0] == 101
    graph.replay()
    assert x[0] == 111


def test_replay_overwrites_the_results_of_its_pools_later_graphs():
    x, pool = ones(), npu.graph_pool_handle()
    first, a = captured(lambda: x + 1, pool=pool)
    second, b = captured(lambda: a + 1, pool=pool)
    first.replay()
    second.replay()
    assert (a[0], b[0]) == (2, 3)
    first.replay()
    assert b.isnan().all()


class Updatable:
    """Adds a number to a tensor, in a task group that waits for its update."""

    def __init__(self):
        self.x, self.event = ones(), npu.ExternalEvent()
        self.graph, self.handle = captured(self._body)

    def _body(self):
        stream = npu.current_stream()
        self.event.wait(stream)
        self.event.reset(stream)
        npu.graph_task_group_begin(stream)
        self.x.add_(0)
        return npu.graph_task_group_end(stream)

    def update(self, launch):
        with npu.stream(stream := npu.Stream()):
            npu.graph_task_update_begin(stream, self.handle)
            launch()
            npu.graph_task_update_end(stream)
            self.event.record(stream)


def test_replay_waits_for_its_update():
    task = Updatable()
    for amount in (10, 100):
        task.graph.replay()
        task.update(lambda amount=amount: task.x.add_(amount))
    assert task.x[0] == 111
    with pytest.raises(GraphError, match="operators that its group captured"):
        task.update(lambda: task.x.mul_(2))


def test_work_queued_before_the_update_runs_after_the_replay():
    task = Updatable()
    task.graph.replay()
    doubled = (task.x + ones()) * 2
    task.x[0] = 0
    task.update(lambda: task.x.add_(10))
    assert (doubled.tolist(), task.x.tolist()) == ([24] * 4, [0, 11, 11, 11])


@pytest.mark.parametrize(
    "then",
    [
        lambda task: npu.synchronize(),
        lambda task: task.x.tolist(),
        lambda task: task.graph.replay(),
    ],
)
def test_event_never_recorded_raises(then):
    task = Updatable()
    task.graph.replay()
    with pytest.raises(GraphError, match="event never recorded"):
        then(task)


def test_our_operators_are_recorded():
    operators, logits = library.load(), torch.zeros(1, 4, device="npu")
    k, p = torch.ones(1, dtype=torch.int32, device="npu"), torch.ones(1, device="npu")
    graph, _ = captured(lambda: operators.top_k_top_p_(logits, k, p))
    logits.copy_(torch.tensor([[1.0, 3, 2, 0]]))
    graph.replay()
    assert logits.isfinite().tolist() == [[False, True, False, False]]
