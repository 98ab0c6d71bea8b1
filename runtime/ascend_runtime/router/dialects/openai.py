"""OpenAI's chat and completion APIs, which are also the engines' own."""

from typing import ClassVar

import orjson

from ascend_runtime.http.errors import RequestError
from ascend_runtime.kube import Object


class Dialect:
    """Translates one request and its answer. This one changes nothing; the others extend it."""

    translates: ClassVar[bool] = False

    def request(self, body: Object) -> Object:
        """The body for the engines."""
        return body

    def after_refusal(self, refusal: RequestError) -> Object:
        """The changes to the engines' body with which it is worth sending once more, if any."""
        return {}

    def answer(self, answer: Object) -> Object:
        """The client's form of an unstreamed answer."""
        return answer

    def events(self, chunks: list[Object]) -> bytes:
        """The client's events for a stream's next chunks."""
        if len(chunks) == 1:
            return b"data: %b\n\n" % orjson.dumps(chunks[0])
        return b"".join([b"data: %b\n\n" % orjson.dumps(chunk) for chunk in chunks])

    def end(self) -> bytes:
        """The events that end a complete stream."""
        return b"data: [DONE]\n\n"

    def error(self, error: RequestError) -> Object:
        """The body of a response that reports an error."""
        return error.in_openai_form()

    def reports_in_stream(self, error: RequestError) -> bool:
        """Whether an error before the first event is sent as events, and not as a status."""
        return False

    def error_event(self, error: RequestError) -> bytes:
        """The events that end a stream which failed."""
        return b"data: %b\n\n" % orjson.dumps(self.error(error))
