"""Prompt logprobs come from prefill, and are joined to an answer that decode generates."""

import orjson
from msgspec.structs import replace

from ascend_runtime.kube import Object
from ascend_runtime.router.dispatch.response import Sink
from ascend_runtime.router.protocol.inference import CHAT, Inference
from ascend_runtime.router.protocol.large_answers import parsed

_PER_TOKEN = ("text_offset", "token_logprobs", "tokens", "top_logprobs")


def scoring_request(inference: Inference) -> Inference:
    """The request for the prompt's part of the answer."""
    request = inference.for_one_token()
    if inference.path != CHAT and inference.fields.get("echo"):
        only_prompt = {"max_tokens": 0, "min_tokens": 0}
        return request.changed(
            only_prompt | {"return_token_ids": bool(inference.fields.get("return_token_ids"))}
        )
    return request


def generating_request(inference: Inference) -> Inference:
    """The request for the rest, which asks nothing of decode about the prompt."""
    rest = inference.changed({}, without=("prompt_logprobs", "echo"))
    return replace(rest, scores_prompt=False)


def _echoed_message(inference: Inference) -> str:
    """A chat echoes its last message, if the answer has the same role."""
    last = orjson.loads(inference.serialised["messages"])[-1]
    if last.get("role") != "assistant" and inference.fields.get("add_generation_prompt", True):
        return ""
    content = last.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part if isinstance(part, str) else part.get("text", "") for part in content)


class PromptScores:
    """The answer to a `scoring_request`, which goes in front of one generated choice."""

    def __init__(self, inference: Inference, scored: Object) -> None:
        self._scored, self._is_chat = scored, inference.path == CHAT
        self._text, self._logprobs = "", None
        if inference.fields.get("echo"):
            choice = scored["choices"][0]
            self._text = _echoed_message(inference) if self._is_chat else choice["text"]
            self._logprobs = None if self._is_chat else choice.get("logprobs")
        self._offset = 0

    def join_answer(self, answer: Object) -> None:
        choice = answer["choices"][0]
        self._join_choice(choice)
        source, target = (
            (self._scored, answer) if self._is_chat else (self._scored["choices"][0], choice)
        )
        target["prompt_logprobs"] = source.get("prompt_logprobs")

    def join_chunks(self, sink: Sink, chunks: list[Object], last: bool) -> None:
        for chunk in chunks:
            for choice in chunk.get("choices") or ():
                self._join_choice(choice)
        sink(chunks, last)

    def _join_choice(self, choice: Object) -> None:
        if self._text and self._is_chat:
            message = choice["message" if "message" in choice else "delta"]
            message["content"] = self._text + (message.get("content") or "")
        elif self._text:
            choice["text"] = self._text + choice["text"]
        if (echoed := parsed(self._logprobs)) and echoed["tokens"]:
            self._offset = echoed["text_offset"][-1] + len(echoed["tokens"][-1])
        if (echoed or self._offset) and (logprobs := parsed(choice.get("logprobs"))):
            logprobs["text_offset"] = [self._offset + at for at in logprobs["text_offset"]]
            for name in _PER_TOKEN if echoed else ():
                logprobs[name] = echoed[name] + logprobs[name]
            choice["logprobs"] = logprobs
        self._text, self._logprobs = "", None
