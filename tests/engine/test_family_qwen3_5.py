"""Qwen3.5 on an A3, against transformers, and beside an FFN role against the stock engine."""

import itertools
import random

import pytest
import torch

from ascend_sandbox.npu.operators import delta_net
from tests.engine import stock
from tests.engine.instance import Instance, Layout, Request
from tests.support import models
from tests.support.marks import extended

pytestmark = extended

DENSE, MOE = models.folder() / "qwen3.5", models.folder() / "qwen3.5-moe"
DRAFTS = 3
ENGINE = {
    "dtype": "bfloat16",
    "skip_tokenizer_init": False,
    "disable_log_stats": False,
    "max_num_seqs": 4,
    "speculative_config": {"method": "qwen3_5_mtp", "num_speculative_tokens": DRAFTS},
}
GRAPHS = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
# A block of keys and values has to be as large as a layer's state.
BLOCK = 256


def workload(seed, lengths=(5, 41, BLOCK - 6, 400), count=16):
    """One answer crosses into a new block, and one prompt takes two steps."""
    pick = random.Random(seed)
    return [Request([pick.randrange(3, 512) for _ in range(n)], count) for n in lengths]


def generate(engine, requests):
    results = engine.generate(requests)
    assert not any(result.error for result in results), engine.first_error()
    return results


def judge(oracle, model, requests, results):
    pairs = zip(requests, results, strict=True)
    verdict = oracle.judge(model, [(q.prompt, r.tokens, r.logprobs) for q, r in pairs])
    print(verdict)
    return verdict


def assert_drafts_are_the_oracles(oracle, model, requests, results, accepted):
    steps = [
        count
        for request, result in zip(requests, results, strict=True)
        for count in oracle.accepted_drafts(model, request.prompt, result.tokens, DRAFTS)
    ]
    expected = [sum(count > position for count in steps) for position in range(DRAFTS)]
    print(accepted, expected)
    # The MTP layer has near ties too, and the oracle counts no draft past the answer's end.
    assert accepted == pytest.approx(expected, abs=3)
    assert expected[0] > 8 and min(accepted) > 0 and steps.count(0) > 3


def assert_sees_images(engine, oracle, model):
    requests, answers = [], []
    for colour in ("red", "blue"):
        image = models.folder() / "images" / f"{colour}.png"
        parts = [{"type": "image", "path": str(image)}, {"type": "text", "text": "Hue?"}]
        answer = oracle.answer(model, [{"role": "user", "content": parts}], 5)
        # The engine repeats the image's placeholder itself.
        prompt = [token for token, _ in itertools.groupby(answer.prompt)]
        requests.append(Request(prompt, 5, image=image))
        answers.append(answer)
    assert answers[0].logprobs != pytest.approx(answers[1].logprobs, abs=0.06)
    for answer, result in zip(answers, generate(engine, requests), strict=True):
        decided = answer.decided(0.015).tokens
        assert result.tokens[: len(decided)] == decided
        # A near tie changes the token, and hardly its log-probability.
        count = len(decided) + 1
        assert result.logprobs[:count] == pytest.approx(answer.logprobs[:count], abs=0.03)


def _ignore_accepted_rows(kernel, arguments):
    kernel(*arguments[:7], None, *arguments[8:])


def _transpose_states(kernel, arguments):
    kernel(*arguments[:5], arguments[5].mT, *arguments[6:])


def _transpose_final_state(kernel, arguments):
    kernel(*arguments[:-1], arguments[-1].mT)


FAULTS = {
    "convolve": _ignore_accepted_rows,
    "recur": _transpose_states,
    "recur_over_prompts": _transpose_final_state,
}


class Probe(stock.EmulatorProbe):
    def plant(self, name):
        """Put a fault between an operator and its model, where replays meet it too."""
        model = getattr(delta_net, name)
        self.library = torch.library.Library(delta_net.NAMESPACE, "FRAGMENT")
        self.library.impl(name, lambda *arguments: FAULTS[name](model, arguments), "CPU")

    def mend(self):
        self.library._destroy()


REQUESTS = workload(1)


@pytest.fixture(scope="module", params=[DENSE, MOE], ids=["dense", "moe"])
def model(request):
    return request.param


@pytest.fixture(scope="module")
def engine(model):
    with stock.start(model, **ENGINE, **GRAPHS, worker_extension_cls=f"{__name__}.Probe") as own:
        yield own.wait_until_started()


@pytest.fixture(scope="module")
def expected(engine):
    """The stock engine's results, and how many drafts it accepted at each position."""
    engine.rpc("take_graph_counts")
    results = generate(engine, REQUESTS)
    assert engine.rpc("take_graph_counts")[0]["replays"] > 10
    return results, engine.call("accepted_drafts")


def test_tokens_and_drafts_agree_with_transformers(expected, model, oracle):
    results, accepted = expected
    assert judge(oracle, model, REQUESTS, results).agrees_within_w8a8_rounding
    assert_drafts_are_the_oracles(oracle, model, REQUESTS, results, accepted)


def test_images_do_too(engine, model, oracle):
    assert_sees_images(engine, oracle, model)


def test_a_fault_in_any_operator_model_shows(engine, model, oracle):
    for seed, fault in enumerate(FAULTS, start=10):
        requests = workload(seed, (41, 23), count=6)
        engine.rpc("plant", fault)
        results = generate(engine, requests)
        engine.rpc("mend")
        assert not judge(oracle, model, requests, results).agrees_within_w8a8_rounding, fault


@pytest.fixture(scope="module")
def instance(model):
    layout = Layout(model, dtype="bfloat16", chip="A3", graphs=(2, 4), engine=ENGINE)
    with Instance(layout) as own:
        own.wait_until_started().rpc("start_recording")
        yield own


def run(instance, requests, *, replay):
    """The results, the steps, and how many drafts were accepted at each position."""
    instance.call("reset_prefix_cache")
    instance.rpc("allow_replay", replay)
    instance.rpc("forget_steps")
    before = instance.call("accepted_drafts")
    results = generate(instance, requests)
    accepted = [n - m for m, n in zip(before, instance.call("accepted_drafts"), strict=True)]
    return results, instance.rpc("take_steps")[0], accepted


@pytest.mark.parametrize("mode", ["eager", "replay"])
def test_split_steps_equal_the_stock_engine_bit_for_bit(expected, instance, mode):
    results, steps, accepted = run(instance, REQUESTS, replay=mode == "replay")
    assert (results, accepted) == expected
    split = [step for step in steps if len(step["stages"]) == 2]
    assert mode in {step["mode"] for step in split if max(step["scheduled"]) == 1 + DRAFTS}
    first_halves = [(sorted(step["scheduled"]), step["stages"][0][0]) for step in split]
    assert any(cut not in itertools.accumulate(lengths) for lengths, cut in first_halves)


def test_the_vision_tower_stays_with_attention(instance, model, oracle):
    assert_sees_images(instance, oracle, model)
    assert instance.metric("ffn", "weight_bytes", of="attention") == 0


@pytest.mark.parametrize("fix", ["recurrent_states", "split_point"])
def test_answers_silently_change_without_a_fix(expected, instance, fix):
    instance.rpc("remove_fix", fix)
    results, _, _ = run(instance, REQUESTS[:3], replay=False)
    instance.rpc("restore_fix")
    assert [each.tokens for each in results] != [each.tokens for each in expected[0][:3]]


def test_only_our_worker_answers_a_prompt_of_one_token_that_joins_others(
    engine, instance, model, oracle
):
    requests = [Request([5, 6, 7], 14), Request([77], 8, after=2)]

    def is_right(results):
        return judge(oracle, model, requests[1:], results[1:]).agrees_within_w8a8_rounding

    assert is_right(generate(instance, requests))
    assert not is_right(generate(engine, requests))
