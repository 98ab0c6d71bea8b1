"""Step 2: KV cache that moves from prefill to decode, and between instances through a pool."""

import base64
import re
import statistics
import struct
import zlib
from collections.abc import AsyncIterator, Sequence

from ascend_operator.api.base import Object
from ascend_operator.qualify import tokens
from ascend_operator.qualify.backend import Backend, GateError, Service
from ascend_operator.qualify.report import Check
from ascend_operator.qualify.workload import Workload

STEP = "transfer"
_POOL = "Pool"
MODES = ("D2D", "D2H", _POOL)
_COLOURS = (b"\xff\0\0", b"\0\xa0\0", b"\0\0\xff")
# Its tokens fill more than one block of the cache.
_SIDE = 336
# Over two blocks of the cache, with any tokenizer.
_LONG_QUESTION = "Count on: " + " ".join(map(str, range(150)))
_SOURCES = "vllm:prompt_tokens_by_source_total"
# The connectors time transfers only in their log. MooncakeConnectorV2 names several requests.
_TO_DEVICE = re.compile(r"KV cache transfer for requests? .+? took ([\d.]+) ms")
_TO_HOST = re.compile(r"\[batch_transfer_sync_read\] elapsed: ([\d.]+) s")


def _png(colour: bytes) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", _SIDE, _SIDE, 8, 2, 0, 0, 0)
    pixels = b"IDAT" + zlib.compress((b"\0" + colour * _SIDE) * _SIDE)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (header, pixels, b"IEND")))


def _question(colour: bytes) -> list[Object]:
    url = f"data:image/png;base64,{base64.b64encode(_png(colour)).decode()}"
    return [
        {"type": "image_url", "image_url": {"url": url}},
        {"type": "text", "text": "Name this colour, and three things that have it."},
    ]


def _milliseconds(mode: str, log: str) -> dict[str, float]:
    hops = {"to_host_ms": [1000 * float(s) for s in _TO_HOST.findall(log)]} if mode == "D2H" else {}
    hops["to_device_ms"] = [float(ms) for ms in _TO_DEVICE.findall(log)]
    if missing := [hop for hop, times in hops.items() if not times]:
        raise GateError(f"Decode's log has no {mode} transfer to take {missing[0]} from.")
    return {hop: round(statistics.median(times), 2) for hop, times in hops.items()}


async def _check(service: Service, mode: str, workload: Workload) -> Check:
    async def answers(role: str) -> list[tokens.Answer]:
        return [
            await tokens.chat(service, _question(c), workload.tokens, role=role) for c in _COLOURS
        ]

    found, alone = await answers("router"), await answers("prefill")
    equal = tokens.compare(found, alone, workload.tie_margin)
    if all(answer.tokens == found[0].tokens for answer in found):
        raise GateError("Different images got the same answer, so the model did not see them.")
    moved = await service.metric("decode", _SOURCES, source="external_kv_transfer")
    computed = await service.metric("decode", _SOURCES, source="local_compute")
    # Decode may compute each prompt's last token again.
    if not moved or computed > len(found):
        raise GateError(f"Decode received {moved:.0f} prompt tokens and computed {computed:.0f}.")
    times = _milliseconds(mode, await service.log("decode"))
    hops = ", ".join(f"{ms:g} ms to the {hop.split('_')[1]}" for hop, ms in times.items())
    detail = f"{equal} to one engine's; {moved:.0f} prompt tokens moved; median transfer {hops}"
    return Check(STEP, mode, "passed", detail, {"tokens_moved": moved, **times})


async def _check_pool(service: Service, workload: Workload) -> Check:
    question, second = [{"type": "text", "text": _LONG_QUESTION}], service.instance(1)
    computed = await tokens.chat(service, question, workload.tokens, role="decode")
    loaded = await tokens.chat(second, question, workload.tokens, role="decode")
    equal = tokens.compare([loaded], [computed], workload.tie_margin)
    if not (hits := await second.metric("decode", _SOURCES, source="external_kv_transfer")):
        raise GateError("The second instance took none of the first one's prefix from the pool.")
    detail = f"{equal} on two instances; {hits:.0f} prompt tokens came from the pool"
    return Check(STEP, _POOL, "passed", detail, {"tokens_moved": hits})


def _spec(mode: str, workload: Workload) -> Object:
    arguments = [*workload.engine_args, "--skip-mm-profiling"]
    if mode == _POOL:
        decode = {"replicas": 2, "args": [*arguments, "--no-enable-prefix-caching"]}
        return {"model": workload.image_model, "decode": decode, "kvPool": {"memoryGiPerDevice": 1}}
    roles = {role: {"args": arguments} for role in ("prefill", "decode")}
    return {"model": workload.image_model, **roles, "kvTransfer": {"mode": mode}}


async def run(backend: Backend, workload: Workload, modes: Sequence[str]) -> AsyncIterator[Check]:
    """Yield one check for each transfer mode."""
    for mode in modes:
        try:
            async with backend.serving(mode, _spec(mode, workload)) as service:
                if mode == _POOL:
                    check = await _check_pool(service, workload)
                else:
                    check = await _check(service, mode, workload)
        except GateError as error:
            check = Check(STEP, mode, "failed", str(error))
        yield check
