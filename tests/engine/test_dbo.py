"""Split steps give the tokens of unsplit ones and of transformers, with NaN in unset memory."""

import contextlib
import itertools
import urllib.request
from dataclasses import replace

import pytest

from tests.engine.instance import Instance, Layout
from tests.engine.workloads import Workloads
from tests.support import models
from tests.support.marks import extended

MLA, GQA = models.folder() / "deepseek-v2", models.folder() / "qwen3-moe"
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


def interleaving(layers):
    """Each half's rows are with the FFN while the other half computes its attention."""
    middle = ["receive 0", "send 0", "receive 1", "send 1"] * (layers - 1)
    return ["send 0", "send 1", *middle, "receive 0", "receive 1"]


def real_tokens(step):
    return [stage[0] for stage in step["stages"]]


class EveryLayout:
    """The cases that hold on every layout; `work` serves one layout to all of them."""

    def test_uneven_prefill_with_a_straddling_prompt_then_decode(self, work):
        steps = work.check([work.request(length) for length in (5, 201, 23)])
        assert real_tokens(steps[0]) == [114, 115]
        assert 114 not in itertools.accumulate(sorted(steps[0]["scheduled"]))
        assert [real_tokens(step) for step in steps[1:]] == [[1, 2]] * 3
        assert all(step["trace"] == interleaving(layers=3) for step in steps)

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

    def test_seeded_random_workload(self, work):
        work.check(work.random_mix(8, work.instance.layout.data))


class SeveralRanks(EveryLayout):
    def test_padding_only_second_half(self, work):
        steps = work.check([work.request(14, 1), work.request(225, 1, rank=1)])
        assert [[14, 112, [112, 112]], [0, 113, [113, 113]]] in [step["stages"] for step in steps]

    def test_idle_rank_leaves_dbo_on(self, work):
        steps = work.check([work.request(40, rank=1), work.request(7, rank=1)])
        assert steps[0]["stages"] == [[0, 1, [1, 23]], [0, 1, [1, 24]]]


def shows_without(fix, work, requests):
    work.check(requests)
    work.instance.rpc("remove_fix", fix)
    try:
        results, _ = work.run(requests)
    finally:
        work.instance.rpc("restore_fix")
    return work.wrong(requests, results) != []


def serve_fixture(model, name):
    @pytest.fixture(scope="class")
    @staticmethod
    def work(oracle):
        with serving(Layout(model, **LAYOUTS[name]), oracle) as running:
            yield running

    return work


class TestMlaOnOneRank(EveryLayout):
    work = serve_fixture(MLA, "1A1F")

    @pytest.mark.parametrize("fix", ["kv_lengths", "mla_rotary"])
    def test_decode_is_wrong_without(self, work, fix):
        assert shows_without(fix, work, [work.request(length) for length in (40, 9, 30, 17)])

    def test_metrics_count_steps_and_waiting_on_both_sides(self, work):
        def scrape(offset):
            url = f"http://127.0.0.1:{work.instance.port + offset}/metrics"
            lines = urllib.request.urlopen(url).read().decode().splitlines()
            return {name: float(n) for name, n in (x.split() for x in lines if x[0] != "#")}

        before = scrape(20)
        work.run([work.request(10, 3)])
        attention, ffn = scrape(20), scrape(40)
        for split, steps in (("true", 1), ("false", 2)):
            name = f'ais_afd_steps_total{{rank="0",side="attention",split="{split}"}}'
            assert attention[name] - before[name] == steps
        assert attention['ais_afd_wait_seconds_total{rank="0",side="attention"}'] > 0
        assert ffn['ais_afd_wait_seconds_total{rank="0",side="ffn"}'] > 0
        assert attention['ais_afd_weight_bytes{of="ffn",rank="0",side="attention"}'] == 0
        assert ffn['ais_afd_weight_bytes{of="attention",rank="0",side="ffn"}'] == 0


class TestGqaOnOneRank(EveryLayout):
    work = serve_fixture(GQA, "1A1F")

    def test_decode_is_wrong_without_kv_lengths(self, work):
        assert shows_without("kv_lengths", work, [work.request(n) for n in (40, 9, 30, 17)])

    def test_straddling_prompt_is_wrong_without_attention_state(self, work):
        assert shows_without("attention_state", work, [work.request(60)])

    def test_shared_prefix_is_wrong_without_its_guard(self, work):
        prefix = work.tokens(256)
        requests = [work.request(270, prefix=prefix), work.request(262, prefix=prefix)]
        work.check(requests)
        # Other prompts of these lengths, so that no block still holds the right values.
        prefix = work.tokens(256)
        requests = [work.request(270, prefix=prefix), work.request(262, prefix=prefix)]
        work.instance.rpc("remove_fix", "shared_prefix")
        results, _ = work.run(requests)
        work.instance.rpc("restore_fix")
        assert work.wrong(requests, results) != []


class TestMlaOnTensorRanks(EveryLayout):
    work = serve_fixture(MLA, "2A1F-TP2")


@extended
class TestGqaOnTensorRanks(EveryLayout):
    work = serve_fixture(GQA, "2A1F-TP2")


@extended
class TestMlaOnDataRanks(SeveralRanks):
    work = serve_fixture(MLA, "2A1F-DP2")


class TestGqaOnDataRanks(SeveralRanks):
    work = serve_fixture(GQA, "2A1F-DP2")


class TestMlaWithExpertParallelism(SeveralRanks):
    work = serve_fixture(MLA, "2A2F-EP2")


@extended
class TestGqaWithExpertParallelism(SeveralRanks):
    work = serve_fixture(GQA, "2A2F-EP2")

    def test_padding_spoils_real_tokens_without_its_fix(self, work):
        # The fault needs a padded row to sort second among one rank's experts.
        attempts = ([work.request(2, 1), work.request(n, 1, rank=1)] for n in (5, 7, 9, 12, 20, 40))
        assert any(shows_without("padding_rows", work, requests) for requests in attempts)


def test_smollm2(oracle):
    with serving(Layout(models.folder() / "smol", batch_tokens=64), oracle) as work:
        steps = work.check([work.request(length) for length in (5, 41, 12)])
        assert all(step["trace"] == interleaving(layers=30) for step in steps)


@pytest.mark.parametrize("name", ["qwen2", "qwen3", "deepseek-v3"])
def test_other_splittable_architectures(name, oracle):
    with serving(Layout(models.folder() / name), oracle) as work:
        work.check([work.request(length) for length in (5, 41, 12)])


def test_profiler_records_split_steps(oracle, tmp_path):
    profiler = {"profiler": "torch", "torch_profiler_dir": str(tmp_path), "ignore_frontend": True}
    with serving(replace(Layout(GQA), engine={"profiler_config": profiler}), oracle) as work:
        requests = [work.request(12, 2), work.request(5, 2)]
        work.instance.call("start_profile")
        results, steps = work.run(requests)
        work.instance.call("stop_profile")
        assert work.wrong(requests, results) == []
        assert [len(step["stages"]) for step in steps] == [2, 2]
        (trace,) = tmp_path.rglob("*.json")
        # Three layers, two halves, two steps.
        assert trace.read_text().count('"name": "npu::npu_scatter_pa_kv_cache"') == 12
        work.check(requests)
