"""GLM-5.2 and DeepSeek-V3.2, whose attention sees only the 32 keys that an indexer picks."""

import json
import random
from pathlib import Path

import pytest

from tests.engine import stock
from tests.engine.instance import Instance, Layout, Request
from tests.engine.test_ffn_w8a8 import kinds, run
from tests.support import models
from tests.support.marks import extended

pytestmark = extended

GLM, DEEPSEEK = models.folder() / "glm-5.2", models.folder() / "deepseek-v3.2"
DRAFTS = 3
OPTIONS = {
    "enable_prefix_caching": False,
    "disable_log_stats": False,
    "worker_extension_cls": f"{__name__}.Probe",
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS},
    "enforce_eager": False,
    "compilation_config": {
        "cudagraph_mode": "FULL_DECODE_ONLY",
        "decode_cudagraph_capture_request_sizes": [2, 4],
    },
}


def workload():
    """The second prompt outgrows the indexer's choice as it is answered, and the last a block."""
    pick = random.Random(1)
    prompts = [[pick.randrange(3, 512) for _ in range(length)] for length in (5, 26, 70, 150)]
    return [Request(prompt, 12) for prompt in prompts]


REQUESTS = workload()


def _worst_keys(pick):
    return lambda score, *more: pick(lambda request: -score(request), *more)


def _earlier_keys(attend):
    return lambda query, read, picked, *more, **named: attend(
        query, read, picked.where(picked < 1, picked - 1), *more, **named
    )


FAULTS = {"pick_keys": _worst_keys, "attend_to_picked": _earlier_keys}


class Probe(stock.EmulatorProbe):
    def plant(self, name):
        self.spoil(f"sparse_attention.{name}", FAULTS[name])


def generate(engine):
    results = engine.generate(REQUESTS)
    assert not any(result.error for result in results), engine.first_error()
    return results


def judge(oracle, model, results):
    pairs = zip(REQUESTS, results, strict=True)
    verdict = oracle.judge(model, [(q.prompt, r.tokens, r.logprobs) for q, r in pairs])
    print(verdict, f"worst error {max(verdict.errors):.1e}")
    return verdict


def wrong(oracle, model, results):
    """The lengths of the prompts whose answers are not those of transformers' own `generate`."""
    answers = [oracle.answer(model, request.prompt, request.count) for request in REQUESTS]
    return [
        len(answer.prompt)
        for answer, result in zip(answers, results, strict=True)
        if result.tokens != answer.tokens
        or result.logprobs != pytest.approx(answer.logprobs, abs=1e-4)
    ]


def expected_drafts(oracle, model, results):
    steps = [
        accepted
        for request, result in zip(REQUESTS, results, strict=True)
        for accepted in oracle.accepted_drafts(model, request.prompt, result.tokens, DRAFTS)
    ]
    return [sum(count > position for count in steps) for position in range(DRAFTS)]


def estimated_values_per_token(model, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "operator")
    from ascend_operator.facts import footprint, model_config

    shape = model_config.shape_of(json.loads((model / "config.json").read_text()))
    return sum(
        footprint.cached_values(part, tokens=1, tensor=1) + footprint.index_values(part, tokens=1)
        for part in (shape, footprint.prediction_layer(shape))
    )


@pytest.mark.parametrize(("model", "chip"), [(GLM, "A3"), (DEEPSEEK, "A2")], ids=["glm", "v3.2"])
def test_stock_graphs_and_mtp_equal_transformers(oracle, model, chip, monkeypatch):
    with stock.start(model, chip=chip, **OPTIONS) as engine:
        results = generate(engine.wait_until_started())
        judge(oracle, model, results)
        assert wrong(oracle, model, results) == []
        accepted = engine.call("accepted_drafts")
        # The engine also counts drafts beyond an answer's last token.
        assert accepted == pytest.approx(expected_drafts(oracle, model, results), abs=2)
        assert min(accepted) > 0
        assert engine.rpc("take_graph_counts")[0]["replays"] > 5
        cached = 4 * estimated_values_per_token(model, monkeypatch)
        assert engine.rpc("cache_bytes_per_token") == [cached]
        # The first prompt is too short for the indexer's choice to matter.
        for fault, spoilt in (("pick_keys", [26, 70, 150]), ("attend_to_picked", [5, 26, 70, 150])):
            engine.rpc("plant", fault)
            assert wrong(oracle, model, generate(engine)) == spoilt
            engine.rpc("mend")


def test_stock_w8a8_agrees_with_the_fake_quantised_model(oracle):
    model = models.folder() / "glm-5.2-w8a8"
    with stock.start(model, quantization="ascend", dtype="bfloat16", **OPTIONS) as engine:
        results = generate(engine.wait_until_started())
        assert judge(oracle, model, results).agrees_within_w8a8_rounding
        engine.rpc("plant", "pick_keys")
        assert not judge(oracle, model, generate(engine)).agrees_within_w8a8_rounding


@pytest.mark.parametrize("drafts", [DRAFTS, 0], ids=["mtp", "plain"])
def test_beside_an_ffn_role_each_half_has_its_own_indices(oracle, drafts):
    engine = {name: OPTIONS[name] for name in ("enable_prefix_caching", "disable_log_stats")}
    if drafts:
        engine["speculative_config"] = OPTIONS["speculative_config"]
    layout = Layout(GLM, chip="A3", graphs=(2, 4), batch_tokens=128, engine=engine)
    with Instance(layout) as instance:
        instance.wait_until_started().rpc("start_recording")
        for mode in ("eager", "replay"):
            results, steps, accepted = run(
                instance, REQUESTS, thresholds=(2, 2), replay=mode == "replay"
            )
            assert (mode, 2) in kinds(steps)
            assert wrong(oracle, GLM, results) == []
            if drafts:
                assert accepted == pytest.approx(expected_drafts(oracle, GLM, results), abs=2)
        for fix in ("sparse_indices", "mla_rotary"):
            instance.rpc("remove_fix", fix)
            assert wrong(oracle, GLM, run(instance, REQUESTS, replay=False)[0])
            instance.rpc("restore_fix")
