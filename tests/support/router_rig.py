"""A router in this process, in front of scripted engines that speak vLLM's protocol."""

import asyncio
import json
import re
import uuid
from contextlib import AsyncExitStack, suppress

import aiohttp
import orjson
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from ascend_runtime.router.server import serve_until
from ascend_runtime.router.settings import Settings
from tests.support.router_pods import by_uid, free_ports, pod

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
PROMPT_IDS = [1, 2, 3]
MAX_MODEL_LEN = 100
DIES = {"dies": True}


def text_of(count):
    """The scripted model counts upwards from its last prompt token."""
    return "".join(f"<{token}>" for token in range(4, 4 + count))


async def until(condition):
    async with asyncio.timeout(10):
        while not await condition():
            await asyncio.sleep(0.005)


class Gate:
    """Holds an engine at one point of its answer."""

    def __init__(self):
        self.reached, self.opened, self.abandoned = (asyncio.Event() for _ in range(3))

    async def hold(self):
        self.reached.set()
        try:
            await self.opened.wait()
        except asyncio.CancelledError:
            self.abandoned.set()
            raise


class Engine:
    """Each call takes the next of `scripts`: a handler, or keyword arguments of `_generate`."""

    def __init__(self):
        self.bodies, self.headers, self.scripts = [], [], []
        self.half_characters, self.scrapes = (), 0
        self.paths, self.metrics = [], lambda: "vllm:generation_tokens_total 0"
        # vLLM 0.23 ignores the token ids given with a chat.
        self.takes_chat_ids, self.prompt_ids, self.cached_tokens = True, PROMPT_IDS, None

    async def handle(self, request):
        if request.path == "/metrics":
            self.scrapes += 1
            return web.Response(text=self.metrics())
        self.headers.append(request.headers)
        self.paths.append(request.path)
        if request.method == "GET":
            model = {"id": "scripted", "max_model_len": MAX_MODEL_LEN}
            return web.json_response({"object": "list", "data": [model]})
        if request.content_type != "application/json":
            return await self.scripts.pop(0)(request)
        body = json.loads(await request.content.read())
        if request.path == "/detokenize":
            return web.json_response(
                {"prompt": "\ufffd" * (body["tokens"][-1] in self.half_characters)}
            )
        self.bodies.append(body)
        script = self.scripts.pop(0) if self.scripts else {}
        if callable(script):
            return await script(request)
        return await self._generate(request, body, **script)

    async def _generate(self, request, body, gate=None, after=0, end=None, silent=(), group=1):
        """After `after` tokens, wait at `gate`, or finish with `end`, or die if that is `DIES`.

        `silent` ids have no text.
        """
        chat, transfer = request.path == CHAT, body.get("kv_transfer_params", {})
        prompt = (self.takes_chat_ids and transfer.get("prompt_token_ids")) or body.get("prompt")
        if not (isinstance(prompt, list) and isinstance(prompt[0], int)):
            prompt = self.prompt_ids
        count = after if end else body.get("max_completion_tokens") or body.get("max_tokens", 16)
        ids = list(range(prompt[-1] + 1, prompt[-1] + 1 + count))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": count}
        if self.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        head = {"id": uuid.uuid4().hex, "model": "scripted"}
        last = end or {"finish_reason": "length"}

        def choice(tokens, **more):
            text = "".join(f"<{token}>" for token in tokens if token not in silent)
            holder = "delta" if body.get("stream") else "message"
            made = {"index": 0, **({holder: {"content": text}} if chat else {"text": text})}
            ids = {"token_ids": tokens if body.get("return_token_ids") else None}
            return made | {"logprobs": None, "finish_reason": None} | ids | more

        if not body.get("stream"):
            if gate:
                await gate.hold()
            answer = {**head, "choices": [choice(ids, **last)], "usage": usage}
            if body.get("return_token_ids"):
                (answer if chat else answer["choices"][0])["prompt_token_ids"] = prompt
            if transfer.get("do_remote_decode"):
                answer["kv_transfer_params"] = {"do_remote_prefill": True, "remote_port": self.port}
            return web.json_response(answer)

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(*choices, **more):
            await response.write(event({**head, "choices": choices, **more}))

        opening = {"prompt_token_ids": prompt} if body.get("return_token_ids") else {}
        if chat:
            await send({"index": 0, "delta": {"role": "assistant", "content": ""}}, **opening)
            opening = {}
        for start in range(0, count, group):
            if gate and start == after:
                await gate.hold()
            finish = last if not end and start + group >= count else {}
            await send(choice(ids[start : start + group], **opening, **finish))
            opening = {}
        if end and gate:
            await gate.hold()
        if end is DIES:
            request.transport.close()
            return response
        if end and (chat or count):
            await send(choice([], **end))
        if body.get("stream_options"):
            await send(usage=usage)
        await response.write_eof(b"data: [DONE]\n\n")
        return response


def event(chunk):
    return b"data: %b\n\n" % orjson.dumps(chunk)


def replying(status, body):
    async def handler(_request):
        return web.json_response(body, status=status)

    return handler


def streaming(*parts, gate=None, drop=False):
    """Send these bytes; then, after `gate`, end the stream or `drop` the connection."""

    async def handler(request):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for part in parts:
            await response.write(part)
        if gate:
            await gate.hold()
        if drop:
            request.transport.close()
        return response

    return handler


def events_in(raw):
    payloads = re.findall(r"data: (.*)\n\n", raw.decode())
    return [payload if payload == "[DONE]" else json.loads(payload) for payload in payloads]


def choices_in(events):
    return [choice for chunk in events if chunk != "[DONE]" for choice in chunk.get("choices", ())]


def text_in(events):
    return "".join(
        c.get("text") or c.get("delta", c.get("message", {})).get("content", "")
        for c in choices_in(events)
    )


class Rig(AsyncExitStack):
    async def __aenter__(self):
        self.http = await self.enter_async_context(
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=None))
        )
        return self

    async def serve(self, handler):
        server = web.Server(handler, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner.addresses[0][1]

    async def engine(self):
        engine = Engine()
        engine.port = await self.serve(engine.handle)
        return engine

    async def start(self, gateways=None, **settings):
        self.port, self.admin_port = free_ports(2)
        self.stop, following = asyncio.Event(), asyncio.Event()

        async def follow(on_change):
            self.set_pods = lambda *pods: on_change(by_uid(pods))
            following.set()
            await asyncio.Event().wait()

        settings = {"linger_seconds": 0, "drain_seconds": 0} | settings
        chosen = Settings("test", "127.0.0.1", self.port, self.admin_port, **settings)
        self.router = asyncio.create_task(serve_until(self.stop, chosen, follow, gateways))
        self.push_async_callback(asyncio.wait_for, self.router, 10)
        self.callback(self.stop.set)
        await following.wait()

    async def start_pair(self, **settings):
        prefill, decode = await self.engine(), await self.engine()
        await self.start(**settings)
        self.set_pods(pod("prefill-0", [prefill.port]), pod("decode-0", [decode.port]))
        return prefill, decode

    def url(self, path):
        return f"http://127.0.0.1:{self.port}{path}"

    async def post(self, path=COMPLETIONS, headers=None, **fields):
        chat = {"messages": [{"role": "user", "content": "hi"}]}
        prompts = {CHAT: chat, MESSAGES: chat | {"max_tokens": 16}, RESPONSES: {"input": "hi"}}
        prompt = prompts.get(path, {"prompt": "hi"})
        return await self.http.post(self.url(path), json=prompt | fields, headers=headers)

    async def stream(self, path=COMPLETIONS, **fields):
        response = await self.post(path, stream=True, **fields)
        assert response.status == 200, await response.text()
        return events_in(await response.read())

    async def admin(self, path):
        return await self.http.get(f"http://127.0.0.1:{self.admin_port}{path}")

    async def until_ready(self):
        """Wait for a router that runs as a process."""
        async with asyncio.timeout(120):
            while True:
                with suppress(aiohttp.ClientConnectionError):
                    if (await self.admin("/ready")).status == 200:
                        return
                await asyncio.sleep(0.05)

    async def instance(self, name, epoch="1"):
        answer = await (await self.admin(f"/instances/{name}/{epoch}")).json()
        return answer["routable"], answer["requests"]

    async def metric(self, name, **labels):
        families = text_string_to_metric_families(await (await self.admin("/metrics")).text())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == f"ais_router_{name}" and labels.items() <= sample.labels.items()
        )

    async def until_metric(self, value, name, **labels):
        async def reached():
            return await self.metric(name, **labels) == value

        await until(reached)
