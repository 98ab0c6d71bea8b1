"""`AIS_SAMPLER=AscendC` in a real engine, with and without an FFN role."""

import asyncio
import uuid
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.sample import sampler as vllm_sampler
from vllm.v1.worker.gpu.sample import states

from ascend_runtime import contract
from ascend_runtime.ops import OperatorError, references, sampler
from ascend_sandbox.npu.operators import registry
from tests.engine import instance, stock
from tests.support import models

MODEL = models.folder() / "qwen3-moe"
VOCABULARY = 512
SEEDED = [
    ([5, 6, 7, 8, 9], {"seed": 1, "top_k": 20, "top_p": 0.8}),
    (list(range(10, 50)), {"seed": 2, "top_p": 0.9, "temperature": 1.5}),
    ([70, 71], {"seed": 3, "top_k": 5}),
    # Alone, this one never reaches the filter.
    ([80, 81, 82], {"seed": 4}),
]


async def sample(engine, requests, count):
    """Runs in the engine's front end. The requests arrive in one step."""

    async def one(prompt, options):
        parameters = SamplingParams(max_tokens=count, ignore_eos=True, **options)
        inputs = {"prompt_token_ids": prompt}
        outputs = [o async for o in engine.llm.generate(inputs, parameters, uuid.uuid4().hex)]
        return outputs[-1].outputs[0]

    await engine.llm.pause_generation(mode="keep", clear_cache=False)
    due = engine._submitted + len(requests)
    tasks = [asyncio.create_task(one(*request)) for request in requests]
    # The engine takes its messages in order, so it has them all when it resumes.
    while engine._submitted < due:
        await asyncio.sleep(0.005)
    await engine.llm.resume_generation()
    # Raising here would leave the front end waiting for its engine to end.
    return await asyncio.gather(*tasks, return_exceptions=True)


def generate(engine, requests, count):
    choices = engine._call("sample", requests, count)
    for choice in choices:
        if isinstance(choice, Exception):
            raise choice
    return choices


@pytest.fixture(scope="module")
def engines():
    options = {"logprobs_mode": "processed_logits", "max_logprobs": VOCABULARY}
    options["worker_extension_cls"] = f"{stock.__name__}.EmulatorProbe"
    registry.calls.clear()
    with pytest.MonkeyPatch.context() as patch, instance.Processes() as plain:
        patch.setenv(contract.SAMPLER, "AscendC")
        patch.setattr(instance._Engine, "sample", sample, raising=False)
        arguments = instance.engine_arguments(MODEL, worker_cls=contract.SAMPLER_WORKER, **options)
        plain.start_engine(arguments, {})
        with instance.Instance(instance.Layout(MODEL, engine=options)) as split:
            patch.undo()
            yield {"plain": plain.wait_until_started(), "with FFN": split.wait_until_started()}


def tokens(engine, requests):
    return [list(choice.token_ids) for choice in generate(engine, requests, 4)]


@pytest.mark.parametrize("name", ["plain", "with FFN"])
def test_the_engine_filters_as_the_reference_and_not_by_the_vendors_operator(engines, name):
    every = {"logprobs": VOCABULARY, "temperature": 2.0}
    requests = [([5, 6, 7], every), ([5, 6, 7], every | {"top_k": 30, "top_p": 0.5})]
    whole, filtered = (
        torch.tensor([[choice.logprobs[0][token].logprob for token in range(VOCABULARY)]])
        for choice in generate(engines[name], requests, 1)
    )
    k, p = torch.tensor([30], dtype=torch.int32), torch.tensor([0.5])
    assert torch.equal(filtered.isfinite(), references.top_k_top_p(whole, k, p).isfinite())
    (operators,) = engines[name].rpc("take_operators_run")
    assert "npu_rms_norm" in operators and "npu_top_k_top_p" not in operators


def test_seeded_tokens_are_the_same_alone_in_any_batch_and_with_dbo(engines):
    plain, split = engines["plain"], engines["with FFN"]
    alone = [tokens(plain, [request])[0] for request in SEEDED]
    reseeded = [(prompt, options | {"seed": 99}) for prompt, options in SEEDED]
    mixed = tokens(plain, reseeded + SEEDED[::-1])
    assert mixed[:3:-1] == alone
    assert all(other != own for other, own in zip(mixed, alone, strict=False))

    split.rpc("start_recording")
    assert tokens(split, SEEDED) == alone
    assert any(len(step["stages"]) == 2 for step in split.rpc("take_steps")[0])


def config(vocabulary=VOCABULARY):
    model = SimpleNamespace(get_vocab_size=lambda: vocabulary)
    return SimpleNamespace(model_config=model)


@pytest.mark.parametrize(
    ("chosen", "patched"), [(None, False), ("Native", False), ("AscendC", True)]
)
def test_upstream_is_patched_only_when_chosen(monkeypatch, chosen, patched):
    for module in (vllm_sampler, states):
        monkeypatch.setattr(module, "apply_top_k_top_p", module.apply_top_k_top_p)
    if chosen:
        monkeypatch.setenv(contract.SAMPLER, chosen)
    sampler.install_if_chosen(config())
    for module in (vllm_sampler, states):
        assert isinstance(module.apply_top_k_top_p, sampler.Filter) == patched


@pytest.mark.parametrize(
    ("chosen", "engine", "message"),
    [
        ("ascendc", config(), "AIS_SAMPLER must be Native or AscendC"),
        ("AscendC", config(vocabulary=262_208), "this model has 262208"),
    ],
)
def test_refusals_name_the_fix(monkeypatch, chosen, engine, message):
    monkeypatch.setenv(contract.SAMPLER, chosen)
    with pytest.raises(OperatorError, match=message):
        sampler.install_if_chosen(engine)


def test_upstream_still_needs_the_sampler_filter_patch():
    from vllm.v1.sample.ops import topk_topp_sampler

    by_name = topk_topp_sampler.apply_top_k_top_p
    assert vllm_sampler.apply_top_k_top_p is states.apply_top_k_top_p is by_name
