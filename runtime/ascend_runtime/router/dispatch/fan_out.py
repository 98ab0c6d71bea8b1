"""Split a request for text into parts that one KV transfer can serve, and join their answers.

Under the published recipes' settings, decode dies or hangs if it has to compute a prompt. So
each choice of each prompt goes through prefill by itself, and prefill scores the prompts.
"""

import asyncio
from collections.abc import Iterator
from functools import partial

from ascend_runtime.kube import Object
from ascend_runtime.router.dispatch.generation import Generation
from ascend_runtime.router.dispatch.prompt_scores import (
    PromptScores,
    generating_request,
    scoring_request,
)
from ascend_runtime.router.dispatch.response import Response, Sink
from ascend_runtime.router.dispatch.retries import Backend
from ascend_runtime.router.errors import EngineRefusalError
from ascend_runtime.router.protocol.inference import Inference
from ascend_runtime.router.protocol.large_answers import packed
from ascend_runtime.router.protocol.usage import take_cache_counts, total_of

# One request has at most this many choices under way, so it cannot crowd out the others.
_CHOICES_AT_ONCE = 32


async def generate(backend: Backend, response: Response, inference: Inference) -> None:
    """Answer a chat or completion request."""
    while True:
        try:
            return await _answer(backend, response, inference)
        except EngineRefusalError as refusal:
            if response.request.started or not (changes := response.dialect.after_refusal(refusal)):
                raise
            inference = inference.changed(changes)


async def _answer(backend: Backend, response: Response, inference: Inference) -> None:
    reason = inference.why_no_transfer
    if reason and backend.fleet.may_use_prefill and _can_be_split(inference, reason):
        answer = await _FanOut(backend, response, inference).run()
    else:
        generation = Generation.of(backend, response, inference)
        try:
            answer = await generation.run()
        finally:
            response.record.usage = generation.usage
    if answer is None:
        response.record.streamed_choices = inference.choices
    else:
        response.send_answer(answer)
    if inference.choices == 1 and (prompt_tokens := response.record.usage.get("prompt_tokens")):
        backend.balancer.learn(inference.prefix, prompt_tokens)


def _can_be_split(inference: Inference, reason: str) -> bool:
    if reason == "prompt-logprobs":
        # Scoring alone, as evaluations do it, is one call to prefill.
        return not inference.only_computes_prompts
    return reason in ("several-prompts", "several-choices")


class _FanOut:
    """Runs a generation for each choice, and presents them as one answer."""

    def __init__(self, backend: Backend, response: Response, inference: Inference) -> None:
        self._backend, self._response, self._inference = backend, response, inference
        # The first answer's own fields, and each choice as JSON.
        self._whole: Object = {}
        self._choices: dict[int, object] = {}
        self._usages: dict[int, Object] = {}
        self._identity: Object = {}
        self._usage_chunk: Object | None = None

    async def run(self) -> Object | None:
        inference = self._inference
        indexes = iter(range(inference.choices))
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(min(inference.choices, _CHOICES_AT_ONCE)):
                    workers.create_task(self._work(indexes))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            usage = total_of(self._usages, inference.fields.get("n") or 1)
            self._response.record.usage = usage
        if inference.streamed:
            ending = [self._usage_chunk | {"usage": usage}] if self._usage_chunk else []
            self._response.send_chunks(ending, last=True)
            return None
        choices = [self._choices.pop(index) for index in range(inference.choices)]
        return self._whole | {"choices": choices, "usage": usage}

    async def _work(self, indexes: Iterator[int]) -> None:
        for index in indexes:
            await self._response.request.client.catch_up()
            await self._answer_choice(index)
            # Each choice is measured as a prompt and an answer. The first came as the request.
            if index > 0:
                self._backend.load.add_arrivals(1)

    async def _answer_choice(self, index: int) -> None:
        request, scores = self._inference.choice(index), None
        sink: Sink = partial(self._send_chunks, index)
        start = partial(Generation.of, self._backend, self._response)
        if request.scores_prompt:
            scored = await start(scoring_request(request), sink).run() or {}
            scores, request = PromptScores(request, scored), generating_request(request)
            sink = partial(scores.join_chunks, sink)
        generation = start(request, sink)
        try:
            answer = await generation.run()
        finally:
            if (usage := generation.usage).get("prompt_tokens") is not None:
                self._usages[index] = usage
        if scores:
            # The second call hit the cache that scoring had filled.
            take_cache_counts(usage, scored.get("usage") or {})
        if answer:
            if scores:
                scores.join_answer(answer)
            self._choices[index] = packed(answer["choices"][0] | {"index": index})
            if index == 0:
                self._whole = answer | {"choices": None}

    def _send_chunks(self, index: int, chunks: list[Object], _last: bool) -> None:
        renumbered = []
        for chunk in chunks:
            if not self._identity:
                self._identity = {key: chunk[key] for key in ("id", "created") if key in chunk}
            chunk.update(self._identity)
            if chunk.get("choices"):
                chunk["choices"][0]["index"] = index
                renumbered.append(chunk)
            else:
                self._usage_chunk = chunk
        self._response.send_chunks(renumbered, last=False)
