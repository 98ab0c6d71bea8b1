"""Split steps and graph replays give the tokens of eager, unsplit ones and of transformers.

Unset memory holds NaN. One engine serves a whole class, whose last test may end it.
"""

import contextlib
import itertools
from dataclasses import replace

import pytest

from tests.engine.instance import Instance, Layout, assert_ends
from tests.engine.workloads import Workloads
from tests.support import models
from tests.support.marks import extended

MLA, GQA = models.folder() / "deepseek-v2", models.folder() / "qwen3-moe"
SIZES = (1, 2, 4, 8)
LAYOUTS = {
    "1A1F": {},
    "2A1F-DP2": {"data": 2},
    "2A1F-TP2": {"tensor": 2},
    "2A2F-EP2": {"data": 2, "ffn": 2},
}


@contextlib.contextmanager
def serving(layout, oracle):
    with Instance(layout) as instance:
        instance.wait_until_started().rpc("start_recording")
        yield Workloads(instance, layout.model, oracle, seed=1)


def layout_of(model, name, connector="P2P", **options):
    options.setdefault("chip", "A3" if connector == "CAMP2P" else "A2")
    return Layout(model, graphs=SIZES, connector=connector, **LAYOUTS[name], **options)


def serve_fixture(*pairing, **options):
    @pytest.fixture(scope="class")
    @classmethod
    def work(_cls, oracle):
        with serving(layout_of(*pairing, **options), oracle) as running:
            yield running

    return work


def interleaving(layers):
    """Each half's rows are with the FFN while the other half computes its attention."""
    middle = ["receive 0", "send 0", "receive 1", "send 1"] * (layers - 1)
    return ["send 0", "send 1", *middle, "receive 0", "receive 1"]


def real_tokens(step):
    return [stage[0] for stage in step["stages"]]


def with_requests(steps):
    """Data-parallel ranks also run dummy steps, before and after a workload."""
    return [step for step in steps if step["scheduled"]]


def replayed(steps):
    """The real and padded tokens of each replay's stages."""
    return [
        [tuple(stage[:2]) for stage in step["stages"]] for step in steps if step["mode"] == "replay"
    ]


def shrinking_batch(work):
    """Ten requests, of which one crosses a cache block. From step to step, 10, 7, 4, 3, 2, 1."""
    counts = [2, 2, 2, 3, 3, 3, 4, 5, 6]
    return [work.request(125, 7), *(work.request(2 + 2 * n, c) for n, c in enumerate(counts))]


class EveryLayout:
    """The cases that hold on every layout; `work` serves one layout to all of them."""

    def test_uneven_prefill_with_a_straddling_prompt_then_decode(self, work):
        steps = work.check([work.request(length) for length in (5, 201, 23)])
        assert real_tokens(steps[0]) == [114, 115]
        assert 114 not in itertools.accumulate(sorted(steps[0]["scheduled"]))
        assert [real_tokens(step) for step in steps[1:]] == [[1, 2]] * 3
        assert all(step["trace"] == interleaving(layers=3) for step in steps)

    def test_replay_of_a_shrinking_batch_with_a_miss_and_padding(self, work):
        steps = with_requests(work.check_replay(shrinking_batch(work)))
        assert (steps[1]["mode"], real_tokens(steps[1])) == ("eager", [5, 5])
        assert replayed(steps) == [
            [(4, 4), (3, 4)],
            [(2, 2), (2, 2)],
            [(2, 2), (1, 2)],
            [(1, 1), (1, 1)],
            [(1, 1)],
        ]

    def test_our_code_never_makes_attention_wait_for_the_device(self, work):
        work.instance.rpc("start_counting_waits")
        _, steps = work.run([work.request(3, 2), work.request(4, 2)], replay=True)
        (places, *_) = work.instance.rpc("places_of_waits")
        assert [step["mode"] for step in with_requests(steps)] == ["eager", "replay"]
        assert any("/vllm/" in place for place in places), "vLLM waits for the tokens"
        assert not [place for place in places if "/ascend_runtime/" in place]


class RandomWorkload(EveryLayout):
    def test_seeded_random_workload_with_late_arrivals_and_an_abort(self, work):
        requests = work.random_mix(6, work.instance.layout.data)
        # These two decode together for long enough that some replay is split.
        requests += [work.request(length, 8, after=12) for length in (3, 4)]
        steps = work.check_replay(requests)
        assert any(step["mode"] == "eager" and len(step["stages"]) == 2 for step in steps)


class OneRank(RandomWorkload):
    def test_chunked_prefill_mixed_with_decodes(self, work):
        steps = work.check([work.request(4, 8), work.request(9, 8), work.request(700, 2, after=2)])
        assert any(1 in step["scheduled"] and max(step["scheduled"]) > 300 for step in steps)

    def test_shared_prefix_arriving_together_and_later(self, work):
        prefix = work.tokens(256)
        late = work.request(290, prefix=prefix, after=8)
        steps = work.check(
            [work.request(270, prefix=prefix), work.request(262, prefix=prefix), late]
        )
        assert [34] in [step["scheduled"] for step in steps], "a settled cache hit is split"


class SeveralRanks(RandomWorkload):
    def test_a_small_batch_beside_a_large_one_has_real_tokens_in_both_halves(self, work):
        steps = work.check([work.request(14, 1), work.request(225, 1, rank=1)])
        assert [[7, 7, [7, 112]], [7, 7, [7, 113]]] in [step["stages"] for step in steps]

    def test_an_idle_rank_replays_both_halves_with_the_busy_one(self, work):
        steps = work.check_replay([work.request(40, rank=1), work.request(7, rank=1)])
        assert [[0, 1, [1, 23]], [0, 1, [1, 24]]] in [step["stages"] for step in steps]
        assert replayed(steps).count([(0, 1), (0, 1)]) == 3

    def test_a_rank_that_would_have_a_half_of_padding_makes_the_replay_unsplit(self, work):
        # Two requests beside six, and then beside two.
        requests = [work.request(3 + n, 4 if n < 4 else 2, rank=int(n > 1)) for n in range(8)]
        shapes = replayed(work.check_replay(requests))
        assert [(2, 8)] in shapes and [(1, 1), (1, 1)] in shapes


def shows_without(fix, work, requests, *, replay=False, in_capture=False):
    """Whether the requests, which pass with the fix, get wrong tokens and no error without it."""
    assert work.wrong(requests, work.run(requests, replay=replay)[0]) == []
    work.instance.rpc("remove_fix", fix)
    try:
        if in_capture:
            work.instance.rpc("capture_again")
        results, _ = work.run(requests, replay=replay)
    finally:
        work.instance.rpc("restore_fix")
        if in_capture:
            work.instance.rpc("capture_again")
    return work.wrong(requests, results) != []


def four_decodes(work):
    return [work.request(length, 3) for length in (40, 9, 30, 17)]


def assert_fault_in_replay_ends_all(work, name, cause):
    instance, requests = work.instance, four_decodes(work)
    (worker, *_) = instance.rpc("pid")
    # A first use has the start-up limit.
    for _ in range(2):
        steps = work.run(requests, replay=True)[1]
    assert steps[1]["mode"] == "replay" and not any(step["one_off"] for step in steps)
    instance.rpc("signal_at_replay", name, instance.ffn[0].pid)
    for request, result in zip(requests, instance.generate(requests), strict=True):
        assert result.error == "EngineDeadError"
        # Only the prefill's token may have left.
        assert len(result.tokens) <= 1
        assert work.wrong([replace(request, count=len(result.tokens))], [result]) == []
    assert_ends(worker)
    assert cause in instance.cause("engine")


def assert_exception_unwinds_both_halves(work, stage):
    instance = work.instance
    (worker,) = instance.rpc("pid")
    cause = f"Attention rank 0 failed: ZeroDivisionError: planted in stage {stage}"
    left = {"parked": [], "contexts": [], "forward context": False, "open stages": []}
    assert instance.rpc("fail_a_step", stage) == [{"error": cause, **left}]
    (result,) = instance.generate([work.request(5)])
    assert (result.error, result.tokens) == ("EngineDeadError", [])
    assert_ends(worker, instance.ffn[0].pid)
    assert instance.cause("engine") == instance.cause("ffn-0") == cause


class TestMlaOnOneRank(OneRank):
    work = serve_fixture(MLA, "1A1F")

    def test_eager_decode_is_wrong_without_rotary_buffers_for_each_half(self, work):
        assert shows_without("mla_rotary", work, four_decodes(work))

    def test_replay_is_wrong_without_the_lengths_of_each_half(self, work):
        assert shows_without("split_tasks", work, four_decodes(work), replay=True)

    def test_replay_is_wrong_without_rotary_buffers_for_each_half(self, work):
        assert shows_without("mla_rotary", work, four_decodes(work), replay=True, in_capture=True)

    def test_metrics_count_steps_and_waiting_on_both_sides(self, work):
        metric = work.instance.metric

        def counts():
            names = itertools.product(("steps_total", "graph_replays_total"), ("true", "false"))
            by_split = [metric("attention", name, split=split) for name, split in names]
            return [*by_split, metric("attention", "layer_calls_total")]

        before = counts()
        work.run([work.request(10, 3)], replay=True)
        assert [now - then for then, now in zip(before, counts(), strict=True)] == [1, 2, 0, 2, 12]
        for side, other in itertools.permutations(("attention", "ffn")):
            assert metric(side, "wait_seconds_total") > 0
            assert (
                metric(side, "weight_bytes", of=other) == 0 < metric(side, "weight_bytes", of=side)
            )

    def test_ffn_killed_in_a_replay(self, work):
        assert_fault_in_replay_ends_all(work, "SIGKILL", "FFN rank 0 closed the connection")


class TestGqaOnOneRank(OneRank):
    work = serve_fixture(GQA, "1A1F", timeout=20)

    def test_decode_is_wrong_without_kv_lengths(self, work):
        assert shows_without("kv_lengths", work, four_decodes(work))

    def test_straddling_prompt_is_wrong_without_attention_state(self, work):
        assert shows_without("attention_state", work, [work.request(60)])

    @pytest.mark.parametrize("fix", ["thread_context", "attention_state in a graph"])
    def test_replay_is_wrong_without(self, work, fix):
        assert shows_without(fix, work, four_decodes(work), replay=True, in_capture=True)

    def test_shared_prefix_is_wrong_without_its_guard(self, work):
        # No earlier test has had these prompts, so no block still holds the right values.
        prefix = work.tokens(256)
        requests = [work.request(270, prefix=prefix), work.request(262, prefix=prefix)]
        work.instance.rpc("remove_fix", "shared_prefix")
        results, _ = work.run(requests)
        work.instance.rpc("restore_fix")
        assert work.wrong(requests, results) != []

    def test_ffn_silent_in_a_replay(self, work):
        assert_fault_in_replay_ends_all(work, "SIGSTOP", "FFN rank 0")


class TestMlaOnTensorRanks(EveryLayout):
    work = serve_fixture(MLA, "2A1F-TP2", "CAMP2P")


class TestGqaOnDataRanks(SeveralRanks):
    work = serve_fixture(GQA, "2A1F-DP2")


def test_graphs_with_dbo_off_and_a_clean_stop(oracle):
    with serving(Layout(models.folder() / "qwen2", dbo=False, graphs=SIZES), oracle) as work:
        steps = work.check_replay(shrinking_batch(work))
        assert replayed(steps) == [[(7, 8)], [(4, 4)], [(3, 4)], [(2, 2)], [(1, 1)]]
        instance = work.instance
        instance.ffn[0].terminate()
        instance.shut_down_engine()
        instance.ffn[0].join(60)
        assert (instance.engine.exitcode, instance.ffn[0].exitcode) == (0, 0)
        assert "fatal" not in instance.log("engine") + instance.log("ffn-0")


@extended  # The demo serves SmolLM2 in CI.
def test_eager_smollm2_and_then_an_exception(oracle):
    with serving(Layout(models.folder() / "smol", batch_tokens=64), oracle) as work:
        steps = work.check([work.request(length) for length in (5, 41, 12)])
        assert all(step["trace"] == interleaving(layers=30) for step in steps)
        assert_exception_unwinds_both_halves(work, stage=1)


def test_eager_qwen3_under_the_profiler_and_then_an_exception(oracle, tmp_path):
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path), "ignore_frontend": True}
    layout = Layout(models.folder() / "qwen3", engine={"profiler_config": profiler})
    with serving(layout, oracle) as work:
        work.check([work.request(length) for length in (5, 41, 12)])
        requests = [work.request(12, 1)]
        work.instance.call("start_profile")
        results, steps = work.run(requests)
        work.instance.call("stop_profile")
        assert work.wrong(requests, results) == []
        assert [len(step["stages"]) for step in steps] == [2]
        (trace,) = tmp_path.rglob("*.json")
        # Three layers and two halves.
        assert trace.read_text().count('"name": "npu::npu_scatter_pa_kv_cache"') == 6
        assert_exception_unwinds_both_halves(work, stage=0)


@extended
def test_eager_deepseek_v3(oracle):
    with serving(Layout(models.folder() / "deepseek-v3"), oracle) as work:
        work.check([work.request(length) for length in (5, 41, 12)])


_IN_CI = {
    (MLA, "1A1F", "P2P"),
    (GQA, "1A1F", "P2P"),
    (MLA, "2A1F-TP2", "CAMP2P"),
    (GQA, "2A1F-DP2", "P2P"),
}


@extended
@pytest.mark.parametrize(
    ("model", "name", "connector"),
    [
        pytest.param(*pairing, id="-".join([pairing[0].name, *pairing[1:]]))
        for pairing in itertools.product((GQA, MLA), LAYOUTS, ("P2P", "CAMP2P"))
        if pairing not in _IN_CI
    ],
)
def test_every_other_pairing(model, name, connector, oracle):
    with serving(layout_of(model, name, connector), oracle) as work:
        # This has split prefills and an eager split decode too.
        EveryLayout().test_replay_of_a_shrinking_batch_with_a_miss_and_padding(work)
        if work.instance.layout.data > 1:
            work.check_replay([work.request(3 + n, 3, rank=int(n > 2)) for n in range(7)])
