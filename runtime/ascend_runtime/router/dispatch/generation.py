"""Generate one answer: prefill, then decode, and both again if it has to be resubmitted."""

import logging
import secrets
import time
from functools import partial
from typing import Self

import msgspec
import orjson

from ascend_runtime.http.connection import Connection, Consumer
from ascend_runtime.kube import Object
from ascend_runtime.router.dispatch.response import Response, Sink
from ascend_runtime.router.dispatch.retries import Backend, Retries
from ascend_runtime.router.errors import CannotContinueError, EngineRefusalError
from ascend_runtime.router.fleet.balancer import Claim
from ascend_runtime.router.fleet.ranks import Rank
from ascend_runtime.router.protocol.answers import kv_transfer_params_of, parse_answer, parse_whole
from ascend_runtime.router.protocol.inference import ASK_FOR_TRANSFER, Inference
from ascend_runtime.router.protocol.large_answers import parse_for_relay
from ascend_runtime.router.protocol.usage import take_cache_counts
from ascend_runtime.router.streams.continuation import Continuation
from ascend_runtime.router.streams.plain_text import PlainText
from ascend_runtime.router.streams.replay import Replay
from ascend_runtime.router.streams.transcript import Transcript
from ascend_runtime.router.telemetry.load import LoadMeter

log = logging.getLogger(__name__)


class Generation(msgspec.Struct, eq=False):
    """Gets one complete answer from the engines.

    A stream's chunks go to the sink as they come, or without one straight to the client.
    """

    _retries: Retries
    _load: LoadMeter
    _response: Response
    _inference: Inference
    _sink: Sink | None
    _transcript: Transcript | None = None
    # Of the first prefill: a later one would hit the cache that this one filled.
    _prefill_usage: Object | None = None
    _usage: Object | None = None
    _decoding_since: float = 0
    # Of the current submission.
    _unsent: list[Object] = []
    _awaited: tuple[Claim | None, Claim] | None = None
    _sent_at: float = 0

    @classmethod
    def of(
        cls, backend: Backend, response: Response, inference: Inference, sink: Sink | None = None
    ) -> Self:
        return cls(Retries(backend, response), backend.load, response, inference, sink)

    @property
    def usage(self) -> Object:
        """The answer's token counts, as far as they are known."""
        if self._usage and (not self._transcript or self._transcript.done):
            return self._usage
        counted = self._transcript.counts() if self._transcript else {}
        if self._prefill_usage is None:
            return counted
        return self._prefill_usage | {"completion_tokens": counted.get("completion_tokens", 0)}

    async def run(self) -> Object | None:
        """Returns the answer, unless it was streamed."""
        try:
            return await self._retries.run(self._submit)
        finally:
            if self._decoding_since:
                self._load.answer(self._decoding_since, self.usage)

    async def _submit(self) -> Object | None:
        retries, inference = self._retries, self._inference
        if reason := inference.why_no_transfer:
            prefill = None
            decode = retries.claim_alone(reason, inference.only_computes_prompts, inference.prefix)
        else:
            prefill, decode = retries.claim_path(inference.prefix)
        if prefill:
            if prefill.rank.owes_fingerprint or decode.rank.owes_fingerprint:
                await retries.check_weights(prefill.rank, decode.rank)
            if not decode.rank.is_healthy:
                await retries.check_reachable(decode.rank)
            if inference.fields.get("truncate_prompt_tokens") == -1:
                await self._fix_truncation(prefill.rank, decode.rank)
                inference = self._inference
        if self._transcript and retries.has_output:
            return await self._resume(self._transcript, prefill, decode)
        if inference.streamed:
            continuable = inference.continuable and not reason
            self._transcript = (Continuation if continuable else Replay)(inference)
            inference = self._transcript.request
        return await self._generate(inference, prefill, decode)

    async def _resume(
        self, transcript: Transcript, prefill: Claim | None, decode: Claim
    ) -> Object | None:
        transcript.begin_again()
        if isinstance(transcript, Continuation):
            try:
                rest = await transcript.next_request(
                    partial(self._detokenize, decode.rank),
                    partial(self._fetch_prompt_ids, (prefill or decode).rank),
                )
                return await self._generate(rest, prefill, decode)
            except (CannotContinueError, EngineRefusalError) as error:
                # Prefill refuses a prompt that has outgrown `prefill.maxLength`.
                cause = "an engine refused it" if isinstance(error, EngineRefusalError) else error
                log.info("A stream is replayed, since it cannot be continued: %s", cause)
                self._transcript = transcript = transcript.as_replay()
                transcript.begin_again()
        return await self._generate(transcript.request, prefill, decode)

    async def _generate(
        self, request: Inference, prefill: Claim | None, decode: Claim
    ) -> Object | None:
        retries = self._retries
        self._sent_at = time.time()
        if retries.must_miss_cache:
            request = request.changed({"cache_salt": secrets.token_hex(16)})
        if prefill:
            body = request.for_one_token().body(ASK_FOR_TRANSFER)
            answer = parse_answer(await retries.fetch(prefill.rank, request.path, body))
            transfer = kv_transfer_params_of(answer)
            if self._prefill_usage is None:
                self._prefill_usage = answer.get("usage") or {}
            # It may echo the prompt, and this frame lives as long as the stream.
            del answer
            self._load.prompt(prefill.rank, self._sent_at, prefill.owed)
            prefill.prompt_is_computed()
            self._sent_at = time.time()
            if not self._transcript:
                self._response.leave_queue()
            reply = await retries.call_decode(decode, request.path, request.body(transfer))
        else:
            reply = await retries.call(decode.rank, request.path, request.body())
        try:
            if self._transcript:
                self._unsent, self._awaited = [], (prefill, decode)
                plain = PlainText(self._transcript)
                try:
                    await reply.stream_to(self._relay(reply, self._transcript, plain))
                finally:
                    plain.flush()
                return None
            answer = await self._response.read_answer(reply, parse_for_relay)
        finally:
            reply.close()
        self._decoding_since = self._sent_at
        self._note_usage(answer)
        return answer

    def _relay(self, reply: Connection, transcript: Transcript, plain: PlainText) -> Consumer:
        request = self._response.request
        client = request.client
        write = client.write_chunk if request.takes_chunks else client.write

        def relay(data: bytes) -> bool:
            if transcript.allows_plain_text and (event := plain.take(data)):
                write(event)
            else:
                self._relay_events(transcript, plain, data)
            if client.is_behind and not transcript.done:
                reply.hold()
                client.when_caught_up(reply.resume)
            return transcript.done

        return relay

    def _relay_events(self, transcript: Transcript, plain: PlainText, data: bytes) -> None:
        response = self._response
        if not (self._awaited or self._sink or response.dialect.translates):
            events, data = plain.pass_on(data)
            if events:
                response.request.stream(b"", events, False)
            if not data:
                return
        chunks, send = self._unsent, self._sink or response.send_chunks
        try:
            transcript.feed(data, chunks)
        except Exception:
            # The transcript counts these as sent. Before the first output it is begun anew.
            if chunks and self._retries.has_output:
                send(chunks, False)
            raise
        # A chat's opening event comes even if the KV pull fails, so it waits for a token.
        if not transcript.done and not (chunks and transcript.tokens):
            return
        if transcript.done and chunks:
            self._note_usage(chunks[-1])
        self._unsent, self._retries.has_output = [], True
        send(chunks, transcript.done)
        if self._awaited:
            (prefill, decode), self._awaited = self._awaited, None
            self._decoding_since = self._decoding_since or time.time()
            if decode.rank.pairing is None:
                self._load.prompt(decode.rank, self._sent_at, decode.owed)
            if not transcript.done:
                decode.prompt_is_computed()
                decode.follow(lambda: transcript.tokens)
                if prefill:
                    prefill.release()

    def _note_usage(self, answer: Object) -> None:
        self._usage = answer.get("usage")
        if self._usage and self._prefill_usage is not None:
            take_cache_counts(self._usage, self._prefill_usage)

    async def _fix_truncation(self, prefill: Rank, decode: Rank) -> None:
        """-1 keeps what fits beside `max_tokens`, so prefill would keep more than decode."""
        rooms = []
        for rank, output_tokens in ((prefill, 1), (decode, self._inference.max_tokens or 1)):
            models = parse_answer(await self._retries.fetch(rank, "/v1/models"))
            rooms.append(models["data"][0]["max_model_len"] - output_tokens)
        self._inference = self._inference.changed({"truncate_prompt_tokens": max(min(rooms), 1)})

    async def _detokenize(self, rank: Rank, token_ids: list[int]) -> str:
        body = [orjson.dumps({"tokens": token_ids})]
        text: str = parse_answer(await self._retries.fetch(rank, "/detokenize", body))["prompt"]
        return text

    async def _fetch_prompt_ids(self, rank: Rank) -> list[int]:
        """`/tokenize` takes fewer fields than a chat, so only the real route gives the same ids."""
        request = self._inference.for_one_token().changed({"return_token_ids": True})
        answer = parse_whole(await self._retries.fetch(rank, request.path, request.body()))
        return answer.get("prompt_token_ids") or answer["choices"][0].get("prompt_token_ids") or []
