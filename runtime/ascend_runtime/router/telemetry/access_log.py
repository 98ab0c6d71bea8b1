"""One JSON line on standard output for each request. It holds no prompt, answer or key."""

import asyncio
import time
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec
import orjson

from ascend_runtime.http.log_output import LogOutput
from ascend_runtime.kube import Object
from ascend_runtime.router.fleet.ranks import Rank

_FLUSH_SECONDS = 0.1
_LONGEST_MODEL = 256


class Record(msgspec.Struct):
    """What happened to one request."""

    route: str | None
    request_id: str
    model: str | None = None
    # Stays so if the client leaves.
    status: int = 499
    error: str | None = None
    # Each rank that was called, in order.
    ranks: dict[Rank, None] = {}
    usage: Object = {}
    # Of a stream of text that has ended well.
    streamed_choices: int = 0
    moves: int = 0
    recomputes: int = 0
    queue_seconds: float = 0
    # On the monotonic clock.
    began: float = msgspec.field(default_factory=time.monotonic)
    first_token: float | None = None
    ended: float = 0
    # Those of the last decode and the last prefill rank. Each is empty if none was called.
    revision: str = ""
    prefill_revision: str = ""

    def note_call(self, rank: Rank) -> None:
        self.ranks[rank] = None
        if rank.role == "prefill":
            self.prefill_revision = rank.revision
        else:
            self.revision = rank.revision


def _line(record: Record, clock_offset: float) -> bytes:
    usage, first_token = record.usage, record.first_token
    entry = {
        "time": datetime.fromtimestamp(record.began + clock_offset, UTC),
        "id": record.request_id,
        "route": record.route,
        "model": record.model and record.model[:_LONGEST_MODEL],
        "status": record.status,
        "error": record.error,
        "prefill": [str(rank) for rank in record.ranks if rank.role == "prefill"],
        "decode": [str(rank) for rank in record.ranks if rank.role != "prefill"],
        "revision": record.revision or None,
        "prefill_revision": record.prefill_revision or None,
        "prompt_tokens": usage.get("prompt_tokens"),
        "cached_tokens": (usage.get("prompt_tokens_details") or {}).get("cached_tokens"),
        "completion_tokens": usage.get("completion_tokens"),
        "moves": record.moves,
        "recomputes": record.recomputes,
        "queue_seconds": round(record.queue_seconds, 4),
        "first_token_seconds": first_token and round(first_token - record.began, 4),
        "seconds": round(record.ended - record.began, 4),
    }
    return orjson.dumps(entry, option=orjson.OPT_APPEND_NEWLINE)


class AccessLog:
    """Counts and writes records in batches, so that no request waits for either."""

    def __init__(self, output: LogOutput, count: Callable[[Record], None]) -> None:
        self._output, self._count = output, count
        self._records: list[Record] = []

    def add(self, record: Record) -> None:
        record.ended = time.monotonic()
        if not self._records:
            asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self.flush)
        self._records.append(record)

    def flush(self) -> None:
        records, self._records = self._records, []
        for record in records:
            self._count(record)
        if records:
            offset = time.time() - time.monotonic()
            self._output.write(b"".join(_line(record, offset) for record in records))
