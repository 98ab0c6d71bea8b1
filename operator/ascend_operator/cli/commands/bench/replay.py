"""Have the benchmark's pod replay a trace, with vLLM's `timed_trace` dataset."""

import base64
import json
import lzma
from itertools import pairwise

from ascend_operator.api.base import Object
from ascend_operator.cli import terminal
from ascend_operator.cli.commands.bench.trace import BLOCK_TOKENS, TracedRequest
from ascend_operator.cli.errors import CommandError
from ascend_operator.render import common

_FILE = "/tmp/trace.jsonl"
# The trace travels in the pod's arguments. Linux bounds each of them, and etcd the whole pod.
_LONGEST_ARGUMENT, _MOST_CHARACTERS = 100_000, 800_000
# vLLM keeps every prompt as a list of token ids.
_BYTES_A_TOKEN = 16
_UNPACK = f"""
import base64, itertools, json, lzma, sys
with open("{_FILE}", "w") as file:
    rows = json.loads(lzma.decompress(base64.b64decode("".join(sys.argv[2:]))))
    for at, prompt, answer, steps in rows:
        lengths = {{"input_length": prompt, "output_length": answer}}
        ids = list(itertools.accumulate(steps))
        print(json.dumps({{"timestamp": at, "hash_ids": ids, **lengths}}), file=file)
"""


def fitting(requests: list[TracedRequest], limit: int | None) -> list[TracedRequest]:
    """Leave out the requests that the service would refuse for their length, and say so."""
    kept = [r for r in requests if not limit or r.input_length + r.output_length <= limit]
    if not kept:
        raise CommandError(f"Every request of the trace has over the service's {limit} tokens.")
    if left_out := len(requests) - len(kept):
        terminal.remark(
            f"Left out, as over {limit} tokens: {left_out} of {len(requests)} requests."
        )
    return kept


def flags(requests: list[TracedRequest], speed: float) -> list[str]:
    """The flags of `vllm bench serve` that choose the requests."""
    return [
        "--dataset-name=timed_trace",
        f"--dataset-path={_FILE}",
        f"--timed-trace-chunk-hash-size={BLOCK_TOKENS}",
        f"--timed-trace-sec-multiplier={0.001 / speed}",
        f"--num-prompts={len(requests)}",
    ]


def attach(container: Object, requests: list[TracedRequest], seed: int) -> None:
    """Make the benchmark's container write the trace's file before it begins."""
    rows = [
        # Most ids follow the one before, so their differences pack far better.
        (round(r.timestamp), r.input_length, r.output_length, _steps(r.hash_ids))
        for r in requests
    ]
    packed = base64.b64encode(lzma.compress(json.dumps(rows).encode())).decode()
    if len(packed) > _MOST_CHARACTERS:
        most = len(requests) * _MOST_CHARACTERS // len(packed) * 9 // 10
        raise CommandError(f"The trace is too large for one pod. Add --requests {most}.")
    container["command"][-1] = _UNPACK + container["command"][-1]
    starts = range(0, len(packed), _LONGEST_ARGUMENT)
    container["args"] += [packed[start : start + _LONGEST_ARGUMENT] for start in starts]
    # vLLM draws a block's tokens from Python's hash of its id.
    container["env"] += common.plain({"PYTHONHASHSEED": str(seed)})
    prompt_bytes = _BYTES_A_TOKEN * sum(request.input_length for request in requests)
    container["resources"]["requests"]["memory"] = f"{2048 + prompt_bytes // 2**20}Mi"


def _steps(ids: list[int]) -> list[int]:
    return [after - before for before, after in pairwise([0, *ids])]
