"""Requests that one rank answers by itself: model lists, tokenising, pooling and audio."""

import time
from collections.abc import Sequence
from contextlib import closing

from ascend_runtime.http.client import JSON
from ascend_runtime.http.connection import Connection
from ascend_runtime.http.errors import CallError, RequestError
from ascend_runtime.kube import Object
from ascend_runtime.router.dispatch.response import Response
from ascend_runtime.router.dispatch.retries import Backend, Retries
from ascend_runtime.router.protocol.answers import is_handed_back, parse_answer
from ascend_runtime.router.protocol.usage import usage_of_pooling

# Binary embeddings describe their layout in `metadata`.
_PASSED_HEADERS = (b"content-type", b"metadata")


class OneRankCall:
    """Sends one body to one rank, and passes the answer on."""

    def __init__(
        self,
        backend: Backend,
        response: Response,
        path: str,
        body: Sequence[bytes] = (),
        content_type: bytes = JSON,
    ) -> None:
        self._retries = Retries(backend, response)
        self._response, self._path, self._body, self._content_type = (
            response,
            path,
            body,
            content_type,
        )
        self._load, self._partial = backend.load, b""

    async def run(self, computes: str | None = None, generates: bool = False) -> None:
        """`computes` names the work, if the engine runs its model for it."""

        async def submit() -> None:
            retries = self._retries
            if computes:
                claim = retries.claim_alone(computes, only_prompts=not generates)
            else:
                claim = retries.claim_any()
            sent_at = time.time()
            reply = await retries.call(claim.rank, self._path, self._body, self._content_type)
            with closing(reply):
                await self._pass_on(reply)
            if computes:
                tokens = self._response.record.usage.get("prompt_tokens") or claim.owed
                self._load.prompt(claim.rank, sent_at, tokens)

        await self._retries.run(submit)

    async def _pass_on(self, reply: Connection) -> None:
        response, content_type = self._response, reply.headers.get(b"content-type", b"")
        if content_type.startswith(b"text/event-stream"):
            return await self._pass_stream_on(reply)
        body = await response.read_answer(reply, lambda whole: whole)
        if content_type.startswith(JSON):
            response.record.usage = usage_of_pooling(body)
        if response.dialect.translates:
            return response.send_answer(parse_answer(body))
        passed = [(name, reply.headers[name]) for name in _PASSED_HEADERS if name in reply.headers]
        response.send_body(b"".join(b"%b: %b\r\n" % header for header in passed), memoryview(body))

    async def _pass_stream_on(self, reply: Connection) -> None:
        response, self._partial = self._response, b""

        def take(data: bytes) -> bool:
            chunks, done = self._chunks_in(data)
            if chunks or done:
                response.send_chunks(chunks, done)
            if response.request.client.is_behind and not done:
                reply.hold()
                response.request.client.when_caught_up(reply.resume)
            return done

        try:
            await reply.stream_to(take)
        except CallError:
            if not response.request.started:
                raise
            message = "The engine failed, and a transcription cannot be resumed. Retry."
            raise RequestError(502, "engine_failed", message) from None

    def _chunks_in(self, data: bytes) -> tuple[list[Object], bool]:
        *events, self._partial = (self._partial + data).split(b"\n\n")
        chunks: list[Object] = []
        for payload in (event[5:].strip() for event in events if event.startswith(b"data:")):
            if payload == b"[DONE]":
                return chunks, True
            chunks.append(chunk := parse_answer(payload))
            if any(map(is_handed_back, chunk.get("choices") or ())):
                raise CallError("it ran out of KV cache")
            self._response.record.usage = chunk.get("usage") or self._response.record.usage
        return chunks, False
