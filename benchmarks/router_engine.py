"""A scripted prefill and decode engine, cheap enough for a router to be the bottleneck.

python -m benchmarks.router_engine PORT...
"""

import asyncio
import re
import sys
from functools import cache
from typing import Any, cast

import orjson
import uvloop

TOKEN_TEXT = b'"content":" token"'
_HEAD = {"id": "chatcmpl-" + "0" * 32, "created": 1, "model": "scripted"}
_CONTENT_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_IDLE_SECONDS = 5
HAND_OVER = {
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[1, 2, 3, 4]],
    "remote_engine_id": "scripted",
    "remote_host": "127.0.0.1",
    "remote_port": 1,
}


def _http_chunk(payload: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(payload) + 8, payload)


def _event(delta: dict[str, str], choice: dict[str, Any], **more: Any) -> bytes:
    whole = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": None, **choice}
    chunk = {**_HEAD, "object": "chat.completion.chunk", "choices": [whole], **more}
    return _http_chunk(orjson.dumps(chunk))


@cache
def _prompt_ids(count: int) -> orjson.Fragment:
    return orjson.Fragment(orjson.dumps([1000 + at % 100_000 for at in range(count)]))


class Connection(asyncio.Protocol):
    """Besides vLLM's fields, a request may give `step_seconds` and `chunks_a_step`."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._loop = asyncio.get_running_loop()
        self._received = bytearray()
        self._last_used = self._loop.time()
        self._close_if_idle()

    def _close_if_idle(self) -> None:
        """As vLLM does, so that no router keeps connections that it could not keep in earnest."""
        if (left := self._last_used + _IDLE_SECONDS - self._loop.time()) > 0:
            self._loop.call_later(left + 0.001, self._close_if_idle)
        else:
            self._transport.close()

    def data_received(self, data: bytes) -> None:
        self._received += data
        self._last_used = self._loop.time()
        start = self._received.find(b"\r\n\r\n") + 4
        length = _CONTENT_LENGTH.search(self._received, 0, start)
        if start < 4 or (length and len(self._received) - start < int(length[1])):
            return
        body, self._received = self._received[start:], bytearray()
        if not body:
            self._send_whole({})
            return
        request = orjson.loads(body)
        transfer = request.get("kv_transfer_params") or {}
        if not transfer:
            # Else a router that skipped prefill would look fast.
            self._transport.write(b"HTTP/1.1 400 No hand-over\r\nContent-Length: 0\r\n\r\n")
        elif request.get("stream"):
            self._begin_stream(request)
        else:
            message = {"role": "assistant", "content": " token"}
            self._send_whole(
                {
                    **_HEAD,
                    "choices": [{"index": 0, "message": message, "finish_reason": "length"}],
                    "usage": {"prompt_tokens": 256, "completion_tokens": 1, "total_tokens": 257},
                    "kv_transfer_params": HAND_OVER if transfer.get("do_remote_decode") else None,
                }
            )

    def _send_whole(self, answer: dict[str, Any]) -> None:
        body = orjson.dumps(answer)
        head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n"
        self._transport.write(head % len(body) + body)

    def _begin_stream(self, request: dict[str, Any]) -> None:
        with_ids = request.get("return_token_ids")
        ids = {"token_ids": [1234] if with_ids else None}
        self._token = _event({"content": " token"}, ids)
        self._last = _event({"content": " token"}, {**ids, "finish_reason": "length"})
        self._left = request["max_tokens"]
        self._step_seconds = request.get("step_seconds", 0)
        self._chunks_a_step = request.get("chunks_a_step", 1)
        # A word and its space are one token.
        words = len(request["messages"][0]["content"]) // 5
        prompt_ids = _prompt_ids(words) if with_ids else None
        self._transport.write(
            b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
            b"Transfer-Encoding: chunked\r\n\r\n"
            + _event({"role": "assistant", "content": ""}, {}, prompt_token_ids=prompt_ids)
        )
        self._step()

    def _step(self) -> None:
        """One step per turn of the loop, so that streams interleave as in a real batch."""
        if self._transport.is_closing():
            return
        self._last_used = self._loop.time()
        if self._left <= self._chunks_a_step:
            ending = self._last + _http_chunk(b"[DONE]") + b"0\r\n\r\n"
            self._transport.write(self._token * (self._left - 1) + ending)
            return
        self._left -= self._chunks_a_step
        self._transport.write(self._token * self._chunks_a_step)
        self._loop.call_later(self._step_seconds, self._step)


async def serve(ports: list[int]) -> None:
    for port in ports:
        await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", port)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve([int(port) for port in sys.argv[1:]]))
