"""The ways in which an engine that works can still leave a request unanswered."""

import re
from typing import Final

import orjson

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object

# OpenAI's code, on which agents shorten their history.
CONTEXT_LENGTH_EXCEEDED: Final = "context_length_exceeded"
# vLLM has no code for it, and words it in each place that checks a length.
_TOO_LONG = re.compile(r"maximum (context|model) length")


class EngineRefusalError(RequestError):
    """An engine's own verdict on the request, which any other engine would repeat."""

    def __init__(self, status: int, body: bytes) -> None:
        super().__init__(status, "engine_refused", body[:500].decode(errors="replace"))
        try:
            answer = orjson.loads(body)
        except orjson.JSONDecodeError:
            answer = None
        self.report = answer.get("error") if isinstance(answer, dict) else None
        if isinstance(self.report, dict):
            self.message = str(self.report.get("message"))
            if status == 400 and _TOO_LONG.search(self.message):
                self.code = self.report["code"] = CONTEXT_LENGTH_EXCEEDED

    def in_openai_form(self) -> Object:
        return {"error": self.report} if self.report else super().in_openai_form()


class RecomputeRequestedError(Exception):
    """Decode ran out of KV cache and handed the request back, for it to be submitted again."""


class CannotContinueError(Exception):
    """A stream cannot go on from its token ids, so it must be generated again."""
