"""A scripted engine that runs a fixed number of requests at once, in order of arrival.

python -m benchmarks.gateway_engine PORT SLOTS

Besides vLLM's fields, a request may give `prompt_seconds` and `step_seconds`.
"""

import asyncio
import sys
from typing import Any

import orjson
import uvloop

from ascend_runtime.http.bulk import BulkScheduler
from ascend_runtime.http.server import Request, Server

TOKEN_TEXT = b'"content":" token"'
_HEAD = {"id": "chatcmpl-" + "0" * 32, "created": 1, "model": "scripted"}
_EVENTS = b"Content-Type: text/event-stream\r\n"


def _event(*choices: dict[str, Any], **more: Any) -> bytes:
    chunk = {**_HEAD, "object": "chat.completion.chunk", "choices": choices, **more}
    return b"data: %b\n\n" % orjson.dumps(chunk)


async def _answer(request: Request, asked: dict[str, Any]) -> None:
    tokens = asked["max_tokens"]
    usage = {"prompt_tokens": 256, "completion_tokens": tokens, "total_tokens": 256 + tokens}
    await asyncio.sleep(asked.get("prompt_seconds", 0))
    if not asked.get("stream"):
        message = {"role": "assistant", "content": " token"}
        choice = {"index": 0, "message": message, "finish_reason": "length"}
        answer = {**_HEAD, "object": "chat.completion", "choices": [choice], "usage": usage}
        return request.respond(200, b"Content-Type: application/json\r\n", orjson.dumps(answer))
    piece = {"index": 0, "delta": {"content": " token"}, "logprobs": None, "finish_reason": None}
    piece["token_ids"] = [1234] if asked.get("return_token_ids") else None
    token = _event(piece)
    for _ in range(tokens - 1):
        request.stream(_EVENTS, token, last=False)
        await asyncio.sleep(asked.get("step_seconds", 0))
    ending = _event(piece | {"finish_reason": "length"})
    if asked.get("stream_options"):
        ending += _event(usage=usage)
    request.stream(_EVENTS, ending + b"data: [DONE]\n\n", last=True)


async def serve(port: int, slots: int) -> None:
    running = asyncio.Semaphore(slots)

    async def any_size(_received: int) -> int:
        return sys.maxsize

    async def handle(request: Request) -> None:
        await request.read_body(any_size)
        if not request.body:
            return request.respond(404, b"", b"")
        async with running:
            await _answer(request, orjson.loads(request.body))

    server = Server(handle, BulkScheduler(), 60)
    await asyncio.get_running_loop().create_server(server.accept, "127.0.0.1", port, backlog=4096)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*map(int, sys.argv[1:])))
